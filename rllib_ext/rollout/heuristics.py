"""Hand-written policies."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from rllib_ext.actions import Choices
from rllib_ext.deciders import Decider
from rllib_ext.errors import ActionError, InputError, SettingError
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.node import BadValue, brief, is_list
from rllib_ext.ragged.paths import subscripts

from .records import EnvActions, Waiting
from .samplers import PolicySampler


@dataclass
class Agent:
    """An agent that is known by its id alone."""

    agent_id: Hashable
    state: Any = None

    def __str__(self) -> str:
        return f"agent {self.agent_id!r}"


class HeuristicPolicy(Decider):
    """What `rllib_ext.HeuristicPolicy` does without RLlib."""

    def __init__(self, function: Callable[..., Any], *, batched: bool = False) -> None:
        if not callable(function):
            raise SettingError(f"A heuristic must be a function or a class, not {brief(function)}.")
        if batched and inspect.isclass(function):
            raise SettingError("A batched heuristic keeps no state by agent. Pass an instance.")
        super().__init__()
        self.function, self.batched = function, batched
        self._agents: dict[Hashable, Agent] = {}
        self.name = getattr(function, "__name__", type(function).__name__)

    def _request(self, agent_id: Hashable, observation: Any, action_mask: Any) -> Any:
        return deepcopy(observation), deepcopy(action_mask)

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
                if _allows(mask, action):
                    self._actions[agent.agent_id] = action
                else:
                    reason = f"{brief(action)} for {agent}, which its mask does not allow"
                    hint = " A mask for several choices is nested as they are." * is_list(action)
                    faults.append(ActionError(f"The heuristic {self.name!r} gave {reason}.{hint}"))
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


def _allows(mask: Any, action: Any) -> bool:
    """With no action space to go by, a mask is read by the action's own nesting."""
    if mask is None:
        return True
    if isinstance(mask, Mapping):
        return isinstance(action, Mapping) and all(
            key in action and _allows(own, action[key]) for key, own in mask.items()
        )
    if not is_list(mask) or isinstance(action, Mapping):
        return False
    if not is_list(action):
        choices = np.ravel(mask)
        is_index = np.asarray(action).dtype.kind in "iu"
        return is_index and action in (np.flatnonzero(choices > 0) if choices.any() else [0])
    if len(mask) != len(action):
        return len(action) == 1 and _allows(mask, action[0])
    return all(
        _allows(own, part)
        if own is None or is_list(own) or isinstance(own, Mapping)
        else own in (part, 2)  # A flag of a MultiBinary.
        for own, part in zip(mask, action, strict=True)
    )


def checked_actions(
    choices: Choices, batch: RaggedBatch, actions: Sequence[Any], agents: Sequence[Any], name: str
) -> list[Any]:
    """An array for each part of `actions`, if all are in their space and allowed."""
    with blaming(name, agents):
        arrays = choices.actions.stack(actions)
        choices.require_allowed(batch, arrays)
    return arrays


@contextmanager
def blaming(name: str, agents: Any) -> Iterator[None]:
    """Around the checks of a heuristic's actions."""
    try:
        yield
    except BadValue as fault:
        raise ActionError(
            f"The heuristic {name!r} gave a bad action for {agents[fault.index]}. "
            f"action{subscripts(fault.keys)}: {fault.reason}"
        ) from None


@dataclass
class HeuristicSampler(PolicySampler):
    """Observations are packed as for any policy, which checks them, and no step is kept."""

    heuristic: HeuristicPolicy
    name: str

    def _decide(self, waiting: Waiting, record: bool) -> EnvActions:
        raw = self.layout.unpack(waiting.observations) if waiting.raw is None else waiting.raw
        agent_episodes = waiting.agent_episodes.tolist()
        for agent_episode in waiting.agent_episodes[waiting.fresh]:
            agent_episode.state = None
        if (idle := self.choices.idle(waiting.observations)) is None:
            actions = self.heuristic.choose(raw, agent_episodes, self.name)
        else:  # Those with nothing to choose are not asked.
            firsts = self.actions.to_env(
                self.choices.first_choices(len(agent_episodes)), False, False
            )
            actions, asked = self.actions.split(firsts), np.flatnonzero(~idle).tolist()
            if asked:
                chosen = self.heuristic.choose(
                    [raw[i] for i in asked], [agent_episodes[i] for i in asked], self.name
                )
                for index, action in zip(asked, chosen, strict=True):
                    actions[index] = action
        arrays = checked_actions(
            self.choices, waiting.observations, actions, agent_episodes, self.name
        )
        if record:
            for agent_episode, action in zip(agent_episodes, actions, strict=True):
                agent_episode.decision = action, {}
        return EnvActions(waiting, arrays)
