"""What all groups of environments have in common."""

import copy
import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rllib_ext.errors import InputError, ObservationError, SettingError, suggestion
from rllib_ext.ragged.node import brief

from .episode_table import FAILED, EpisodeTable
from .records import AgentEpisode, AgentID, EnvActions, Episode, PolicyID, StepResults
from .samplers import PolicySampler
from .states import STATE, state_of

logger = logging.getLogger(__name__)

#: How often one environment is replaced with no whole episode, nor `_HEADWAY` steps, in between.
MAX_RESTARTS, _HEADWAY = 10, 1000


class Step(NamedTuple):
    """One environment's step, by agent. An environment of one agent has the key None."""

    observations: Mapping[AgentID, Any]
    rewards: Mapping[AgentID, float]
    terminateds: Mapping[AgentID, bool]
    truncateds: Mapping[AgentID, bool]
    infos: Mapping[AgentID, Any]


class Observer:
    """Called only if it `watches_steps`. With many agents, `created` always is."""

    watches_steps = False

    def created(self, episode: Episode) -> None:
        pass

    def started(self, episode: Episode, observations: Mapping[AgentID, Any], infos: Any) -> None:
        pass

    def stepped(self, episode: Episode, step: Step) -> None:
        pass

    def ended(self, episode: Episode) -> None:
        pass

    def policy_for(self, episode: Episode, agent_id: AgentID) -> PolicyID:
        return "default_policy"


@dataclass
class EnvSettings:
    #: True for the sign, or a limit.
    clip_rewards: bool | float | None = None
    #: Makes a new environment for an index. Without it, an environment's error is raised.
    restart: Callable[[int], Any] | None = None
    #: Called with a new environment's index, and a group of it alone.
    on_replaced: Callable[[int, Any], None] | None = None
    #: Whether an episode ends once all its agents are done, though "__all__" does not say so.
    ends_with_last_agent: bool = False
    #: How much of each agent's reward is replaced by the mean of its team's.
    team_reward: float = 0.0
    #: If given, an agent that dies is credited with its team's later rewards, at this discount.
    fallen_discount: float | None = None
    #: From the last infos and the returns, both by agent, to who has won.
    winner: Callable[[Any, Any], Any] | None = None
    #: Whether each episode has a seed of its own, so that it does not depend on earlier play.
    seeds_each_episode: bool = False


@dataclass
class Errors:
    """Exceptions that were survived."""

    count: int = 0
    first_traceback: str = ""

    def note(self, error: BaseException) -> None:
        self.count += 1
        self.first_traceback = self.first_traceback or "".join(traceback.format_exception(error))


class EnvGroup(ABC):
    """Environments that are stepped together. `attach` comes before `reset`."""

    samplers: Mapping[PolicyID, PolicySampler]
    observer: Observer

    def __init__(self, envs: list[Any], settings: EnvSettings, num_envs: int | None = None) -> None:
        self.envs, self.settings = envs, settings
        self.num_envs = num_envs or len(envs)
        self.episode_table = EpisodeTable(self.num_envs)
        self.errors = Errors()
        #: How often an environment has been called, by which a watchdog sees that none hangs.
        self.calls = 0
        self._failures: dict[int, int] = {}

    @property
    def unwrapped(self) -> "EnvGroup":
        return self

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """As Gymnasium's `SyncVectorEnv.call`, and likewise `get_attr` and `set_attr`."""
        found = (_wrapper_attr(env, name) for env in self.envs)
        return tuple(value(*args, **kwargs) if callable(value) else value for value in found)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InputError(f"set_attr got {len(values)} values for {self.num_envs} environments.")
        for env, value in zip(self.envs, values, strict=True):
            getattr(env, "set_wrapper_attr", env.__setattr__)(name, value)

    def attach(self, samplers: Mapping[PolicyID, PolicySampler], observer: Observer) -> None:
        self.samplers, self.observer = samplers, observer

    @abstractmethod
    def reset(self, seed: int | None) -> list[StepResults]:
        """Start an episode in every environment, seeded with `seed` plus its index."""

    @abstractmethod
    def step(self, env_actions: Mapping[PolicyID, EnvActions]) -> tuple[list[StepResults], int]:
        """Step and, where an episode ends, reset. Also returns the number of steps made."""

    def update_records(self) -> None:  # noqa: B027
        """Bring the objects of running episodes up to date, if they are not kept so."""

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _record(self, index: int, id_: int) -> Episode:
        episode = self.episode_table.records[id_] = Episode(index, id_)
        self.observer.created(episode)
        return episode

    def _policy_for(self, episode: Episode, agent_id: AgentID) -> PolicyID:
        policy_id = self.observer.policy_for(episode, agent_id)
        if policy_id not in self.samplers:
            raise SettingError(
                f"policy_mapping_fn gave {policy_id!r} for the agent {agent_id!r}, which is no "
                f"policy. {suggestion(policy_id, self.samplers)}"
            )
        return policy_id

    def _end(self, indices: np.ndarray, outcomes: Any) -> None:
        self.episode_table.end(indices, outcomes)
        if self._failures or self.observer.watches_steps:
            tallies = self.episode_table.ended[-1][["id", "outcome"]].tolist()
            for index, (id_, outcome) in zip(indices.tolist(), tallies, strict=True):
                if outcome != FAILED:
                    self._failures.pop(index, None)
                    if self.observer.watches_steps:
                        self.observer.ended(self.episode_table.records[id_])

    def _actions(self, policy_id: PolicyID, env_actions: EnvActions) -> list[Any]:
        return self.samplers[policy_id].actions.split(env_actions.arrays)

    def _add_states(self, results: StepResults, indices: np.ndarray, shared: Any = None) -> None:
        """`indices` are the agents' environments. `shared` has each one's infos as a whole."""
        layout = self.samplers[results.policy_id].state_layout
        if layout is None or results.observations is None or results.infos is None:
            return
        envs, firsts, numbers = np.unique(indices, return_index=True, return_inverse=True)
        states = [
            state_of(self.envs[env], results.infos[first], shared[env] if shared else {})
            for env, first in zip(envs.tolist(), firsts.tolist(), strict=True)
        ]
        for info in results.infos:  # They are copies, and would hold it once for each agent.
            info.pop(STATE, None)
        try:
            batch = layout.pack(states, lambda index: f"environment {envs[index]}")
        except ObservationError as error:
            raise ObservationError(f"state{str(error).removeprefix('obs')}") from None
        results.states = numbers, list(batch.arrays)

    def _reset_one(self, index: int, seed: int | None) -> tuple[Any, Any]:
        while True:
            self.calls += 1
            try:
                result = self.envs[index].reset(seed=seed, options=None)
                break
            except Exception as error:
                self._replace(index, error)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], dict):
            raise InputError(f"reset() must return (observation, info), not {brief(result)}.")
        return result

    def _replace(self, index: int, error: Exception) -> None:
        if self.settings.restart is None or isinstance(error, InputError):
            raise error
        self.errors.note(error)
        made_headway = self.episode_table.current["length"][index] >= _HEADWAY
        self._failures[index] = 1 if made_headway else self._failures.get(index, 0) + 1
        if self._failures[index] > MAX_RESTARTS:
            trace = "".join(traceback.format_exception(error, limit=-2)).rstrip()
            raise InputError(
                f"Environment {index} keeps failing, however often it is replaced.\n{trace}"
            ) from error
        logger.warning("Environment %d failed, and is replaced: %r", index, error)
        with suppress(Exception):
            self.envs[index].close()
        self.calls += 1
        self.envs[index] = self.settings.restart(index)
        if self.settings.on_replaced:
            # Alone, since what was done to the others once must not be done twice.
            alone = copy.copy(self)
            alone.envs, alone.num_envs = [self.envs[index]], self.num_envs // len(self.envs)
            self.settings.on_replaced(index, alone)
            self.envs[index] = alone.envs[0]

    def _rewards(
        self, values: Any, agent_episodes: Sequence[AgentEpisode] | np.ndarray
    ) -> np.ndarray:
        """One finite, clipped float for each agent."""
        with suppress(TypeError, ValueError):
            rewards = np.array(values, np.float64).reshape(len(agent_episodes))
            if np.isfinite(rewards).all():
                return np.asarray(clipped(rewards, self.settings.clip_rewards))
        rewards = np.zeros(len(agent_episodes))
        for index, (value, agent_episode) in enumerate(zip(values, agent_episodes, strict=True)):
            rewards[index] = self._reward(value, agent_episode)
        return np.asarray(clipped(rewards, self.settings.clip_rewards))

    def _reward(self, value: Any, agent_episode: AgentEpisode | str) -> float:
        with suppress(TypeError, ValueError):
            reward = float(value.item() if hasattr(value, "item") else value)
            if reward - reward == 0:  # Neither infinite nor NaN.
                return reward
        raise InputError(
            f"The reward must be a finite number, not {brief(value)} ({agent_episode})."
        )


def clipped(rewards: Any, limit: bool | float | None) -> Any:
    """As RLlib's setting `clip_rewards` says."""
    if not limit:
        return rewards
    return np.sign(rewards) if limit is True else np.clip(rewards, -abs(limit), abs(limit))


def _wrapper_attr(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def require_step_result(result: Any) -> None:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise InputError(
            "step() must return (observation, reward, terminated, truncated, info), "
            f"not {brief(result)}."
        )
