"""Fragments as RLlib's episodes, filled straight from columns."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from rllib_ext.rollout.collector import Rollout
from rllib_ext.rollout.episode_table import TERMINATED, TRUNCATED
from rllib_ext.rollout.groups import clipped
from rllib_ext.rollout.records import AgentEpisode
from rllib_ext.rollout.step_buffer import Fragment, Trajectories

from .actor import ModuleActor
from .chunks import OUTPUTS, Chunk, LazyRows, Shared, episode_id


def single_agent_episodes(
    rollout: Rollout, actors: Mapping[str, ModuleActor], clip: Any
) -> list[Any]:
    """In the rollout's order: those that are done first, as RLlib's own runner has them."""
    if not rollout.fragments:
        return []
    ((policy_id, fragment),) = rollout.fragments.items()
    ids, trajectories = rollout.episodes["id"], fragment.trajectories
    by_id = ids.argsort()
    places = by_id[ids[by_id].searchsorted(trajectories.episode_ids)]
    trajectories = trajectories.take(places.argsort())
    chunks = _chunks(fragment, trajectories, actors[policy_id])
    if rollout.records:
        for chunk in chunks:
            view = rollout.records[chunk.number].view
            chunk._custom_data = dict(view.custom_data)
            _take_rewards(chunk, view)
    fragment.rewards[:] = clipped(fragment.rewards, clip)
    return chunks


def _take_rewards(chunk: Chunk, view: SingleAgentEpisode) -> None:
    """A callback may have changed those of the episode that it was shown."""
    first = chunk.shared.trajectories.firsts[chunk.index]
    chunk.shared.columns["rewards"][first : first + len(chunk)] = view.rewards.data[
        chunk.t_started : chunk.t
    ]


def _chunks(fragment: Fragment, trajectories: Trajectories, actor: ModuleActor) -> list[Chunk]:
    decisions, lasts = fragment.decisions, trajectories.lasts
    columns = {
        "observations": LazyRows(fragment.observations, fragment.places),
        "infos": fragment.infos,
        "actions": actor.actions.nest([decisions[i] for i in range(len(actor.actions.parts))]),
        "rewards": fragment.rewards[1:],
        OUTPUTS: actor.nested(decisions),
    }
    shared = Shared(columns, trajectories, fragment.terminated[lasts], fragment.truncated[lasts])
    before = trajectories.steps_before
    times = before.tolist(), (before + trajectories.lengths).tolist()
    return list(map(Chunk, repeat(shared), range(len(lasts)), *times))


class AgentsEpisode(MultiAgentEpisode):
    """The steps of an episode's unscripted agents, each where its next observation came."""

    def __init__(self, id_: str, start: int, stop: int) -> None:
        super().__init__(id_)
        del self.env_t_to_agent_t
        self.env_t_started, self.env_t = start, stop
        #: For each agent, the episode's length at each of its observations.
        self.times: dict[Any, np.ndarray] = {}

    def add_agent(
        self, key: Any, module_id: str, chunk: SingleAgentEpisode, times: np.ndarray
    ) -> None:
        chunk.agent_id, chunk.module_id, chunk.multi_agent_episode_id = key, module_id, self.id_
        self.agent_episodes[key], self.times[key] = chunk, times
        self._agent_to_module_mapping[key], self.agent_t_started[key] = module_id, chunk.t_started

    @cached_property
    def env_t_to_agent_t(self) -> dict[Any, Any]:
        """Made only if it is asked for, which the fast learner never does."""
        found: dict[Any, Any] = defaultdict(InfiniteLookbackBuffer)
        for key, times in self.times.items():
            agent_steps = np.full(len(self) + 1, self.SKIP_ENV_TS_TAG, object)
            inside = np.flatnonzero(times >= self.env_t_started)
            own = self.agent_t_started[key] + inside
            agent_steps[times[inside] - self.env_t_started] = own.tolist()
            found[key] = InfiniteLookbackBuffer(agent_steps.tolist())
        return found

    def slice(self, slice_: Any, *, len_lookback_buffer: int | None = None) -> "AgentsEpisode":
        """RLlib's own loses steps of agents that take turns. It is how learners share a batch."""
        start, stop = (self.env_t_started + bound for bound in slice_.indices(len(self))[:2])
        part = AgentsEpisode(self.id_, start, stop)
        if stop == self.env_t:
            part.is_terminated, part.is_truncated = self.is_terminated, self.is_truncated
        for key, chunk in self.agent_episodes.items():
            first, last = np.searchsorted(self.times[key][1:], [start, stop], side="right").tolist()
            if last > first:
                own = chunk.slice(slice(first, last), len_lookback_buffer=len_lookback_buffer)
                part.add_agent(key, chunk.module_id, own, self.times[key][first : last + 1])
        return part


def multi_agent_episodes(
    rollout: Rollout, actors: Mapping[str, ModuleActor], clip: Any
) -> list[Any]:
    made = {}
    for id_, start, stop, outcome in rollout.episodes[
        ["id", "handed_over", "length", "outcome"]
    ].tolist():
        if stop > start:
            episode = made[id_] = AgentsEpisode(episode_id(id_), start, stop)
            episode.is_terminated = outcome == TERMINATED
            episode.is_truncated = outcome == TRUNCATED
            episode._custom_data = dict(rollout.records[id_].view.custom_data)
    for policy_id, fragment in rollout.fragments.items():
        trajectories = fragment.trajectories
        chunks = _chunks(fragment, trajectories, actors[policy_id])
        rows = zip(*(column.tolist() for column in trajectories), strict=True)
        for chunk, (_, first, last, _, id_, rank) in zip(chunks, rows, strict=True):
            chunk.id_ = f"{episode_id(id_)}-{rank}"
            agent_episode = rollout.agent_episodes[id_][rank]
            made[id_].add_agent(
                _agent_key(agent_episode), policy_id, chunk, fragment.times[first : last + 1]
            )
            if agent_episode.view is not None:
                _take_rewards(chunk, agent_episode.view)
        fragment.rewards[:] = clipped(fragment.rewards + fragment.bonus, clip)
    return list(made.values())


def _agent_key(agent_episode: AgentEpisode) -> Any:
    """An agent's id, or once it has come back `id#2`, since an episode holds each id once."""
    return (
        agent_episode.agent_id
        if agent_episode.number == 1
        else f"{agent_episode.agent_id}#{agent_episode.number}"
    )
