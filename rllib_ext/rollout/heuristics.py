"""Hand-written policies."""

import inspect
from collections.abc import Callable, Hashable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from numbers import Integral
from typing import Any

import numpy as np

from rllib_ext.deciders import Decider
from rllib_ext.errors import ActionError, InputError, SettingError
from rllib_ext.ragged import Choices, RaggedBatch
from rllib_ext.ragged.node import BadValue, brief, is_list
from rllib_ext.ragged.paths import subscripts

from .lanes import Lane
from .records import Orders, Waiting


@dataclass
class Agent:
    """An agent that is known by its id alone."""

    agent_id: Hashable
    state: Any = None

    def __str__(self) -> str:
        return f"agent {self.agent_id!r}"


class HeuristicPolicy(Decider):
    """A hand-written policy: raw observation in, action out.

    `function` takes one observation. If it is a class, each agent gets an instance of its own,
    for one episode, which is called in its place. With `batched=True`, it takes the observations
    of all waiting agents and returns their actions.
    """

    def __init__(self, function: Callable[..., Any], *, batched: bool = False) -> None:
        if not callable(function):
            raise SettingError(f"A heuristic must be a function or a class, not {brief(function)}.")
        if batched and inspect.isclass(function):
            raise SettingError("A batched heuristic keeps no state by agent. Pass an instance.")
        super().__init__()
        self.function, self.batched = function, batched
        self._agents: dict[Hashable, Agent] = {}
        self.name = getattr(function, "__name__", type(function).__name__)

    def policy_spec(self, observation_space: Any = None, action_space: Any = None) -> Any:
        """A `PolicySpec` for `config.multi_agent(policies=...)`, with or without `configure`."""
        adapter = import_module("rllib_ext.rllib.heuristics")  # Only now does it need Ray.
        return adapter.policy_spec(self, observation_space, action_space)

    def _request(self, agent_id: Hashable, observation: Any, action_mask: Any) -> Any:
        return deepcopy(observation), None if action_mask is None else np.array(action_mask).ravel()

    def _decide(self, requests: dict[Hashable, Any]) -> list[InputError]:
        faults: list[InputError] = []
        for group in [list(requests)] if self.batched else [[agent_id] for agent_id in requests]:
            agents = [self._agents.setdefault(agent_id, Agent(agent_id)) for agent_id in group]
            try:
                actions = self.choose(
                    [requests[agent_id][0] for agent_id in group], agents, self.name
                )
            except ActionError as fault:
                faults.append(fault)
                continue
            for agent, action in zip(agents, actions, strict=True):
                mask = requests[agent.agent_id][1]
                if mask is None or (isinstance(action, Integral) and action in mask.nonzero()[0]):
                    self._actions[agent.agent_id] = action
                else:
                    reason = f"{brief(action)} for {agent}, which is no index that its mask allows"
                    faults.append(ActionError(f"The heuristic {self.name!r} gave {reason}."))
        return faults

    def _forget(self, agent_id: Hashable) -> None:
        self._agents.pop(agent_id, None)

    def choose(self, observations: Sequence[Any], agents: Sequence[Any], name: str) -> list[Any]:
        """An action for each agent, whose attribute `state` keeps its instance of a class."""
        if self.batched:
            return self._choose_batched(observations, agents, name)
        function, keeps_state = self.function, inspect.isclass(self.function)
        actions: list[Any] = []
        try:
            for observation, agent in zip(observations, agents, strict=True):
                if keeps_state and agent.state is None:
                    agent.state = function()
                actions.append((agent.state if keeps_state else function)(observation))
        except Exception as error:
            message = f"The heuristic {name!r} raised {error!r} for {agents[len(actions)]}."
            raise ActionError(message) from error
        return actions

    def _choose_batched(
        self, observations: Sequence[Any], agents: Sequence[Any], name: str
    ) -> list[Any]:
        def whom() -> str:
            return ", ".join(map(str, agents[:3])) + (" and others" if len(agents) > 3 else "")

        try:
            actions = self.function(list(observations))
        except Exception as error:
            raise ActionError(f"The heuristic {name!r} raised {error!r} for {whom()}.") from error
        if not is_list(actions) or len(actions) != len(agents):
            raise ActionError(
                f"The heuristic {name!r} must give {len(agents)} actions, for {whom()}, "
                f"not {brief(actions)}."
            )
        return list(actions)


def checked_actions(
    choices: Choices, batch: RaggedBatch, actions: Sequence[Any], agents: Sequence[Any], name: str
) -> list[Any]:
    """An array for each part of `actions`, if all are in their space and allowed."""
    try:
        arrays = choices.actions.stack(actions)
        choices.require_allowed(batch, arrays)
    except BadValue as fault:
        raise ActionError(
            f"The heuristic {name!r} gave a bad action for {agents[fault.index]}. "
            f"action{subscripts(fault.keys)}: {fault.reason}"
        ) from None
    return arrays


@dataclass
class HeuristicLane(Lane):
    """Observations are packed as for any policy, which checks them, and no step is kept."""

    heuristic: HeuristicPolicy
    name: str

    def _decide(self, waiting: Waiting, record: bool) -> Orders:
        raw = self.layout.unpack(waiting.observations) if waiting.raw is None else waiting.raw
        lives = waiting.lives.tolist()
        for life in waiting.lives[waiting.fresh]:
            life.state = None
        actions = self.heuristic.choose(raw, lives, self.name)
        arrays = checked_actions(self.choices, waiting.observations, actions, lives, self.name)
        if record:
            for life, action in zip(lives, actions, strict=True):
                life.decision = action, {}
        return Orders(waiting, arrays)
