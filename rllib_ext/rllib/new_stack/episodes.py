"""Fragments as RLlib's episodes, filled straight from columns."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from rllib_ext.rollout.collector import Rollout
from rllib_ext.rollout.log import Fragment, Trajectory
from rllib_ext.rollout.records import Episode, Life

from .actor import ModuleActor
from .chunks import OUTPUTS, Chunk


def episode_id(episode: Episode) -> str:
    return f"{episode.id:x}"


def single_agent_episodes(rollout: Rollout, actors: Mapping[str, ModuleActor]) -> list[Any]:
    """Those that are done first, as RLlib's own runner has them."""
    made = {}
    for policy_id, fragment in rollout.fragments.items():
        shared = _shared(fragment, actors[policy_id])
        for trajectory in fragment.trajectories:
            episode = trajectory.life.episode
            chunk = made[episode] = _chunk(shared, fragment, trajectory, episode_id(episode))
            if episode.view is not None:  # A callback may have changed these.
                chunk._custom_data = dict(episode.view.custom_data)
                rewards = episode.view.rewards.data[chunk.t_started : chunk.t]
                chunk.rewards.data[chunk.rewards.lookback :] = rewards
    return [made[span.episode] for span in rollout.spans if span.episode in made]


def _shared(fragment: Fragment, actor: ModuleActor) -> dict[str, Any]:
    decisions = fragment.decisions
    return {
        "observations": fragment.rows,
        "infos": fragment.infos,
        "actions": actor.actions.nest([decisions[i] for i in range(len(actor.actions.parts))]),
        "rewards": fragment.rewards[1:],
        OUTPUTS: actor.nested(decisions),
    }


def _chunk(shared: dict[str, Any], fragment: Fragment, trajectory: Trajectory, id_: str) -> Chunk:
    _, start, first, last, steps_before = trajectory
    return Chunk(
        shared,
        (start, first, last),
        id_=id_,
        t_started=steps_before,
        t=steps_before + last - first,
        is_terminated=fragment.terminated.item(last),
        is_truncated=fragment.truncated.item(last),
    )


class AgentsEpisode(MultiAgentEpisode):
    """The steps of an episode's learning agents. Each belongs where its next observation came."""

    def __init__(self, id_: str, start: int, stop: int) -> None:
        super().__init__(id_)
        self.env_t_started, self.env_t = start, stop
        #: For each agent, the episode's length at each of its observations.
        self.times: dict[Any, np.ndarray] = {}

    def add_agent(
        self, key: Any, module_id: str, chunk: SingleAgentEpisode, times: np.ndarray
    ) -> None:
        chunk.agent_id, chunk.module_id, chunk.multi_agent_episode_id = key, module_id, self.id_
        self.agent_episodes[key], self.times[key] = chunk, times
        self._agent_to_module_mapping[key], self.agent_t_started[key] = module_id, chunk.t_started
        agent_steps = np.full(len(self) + 1, self.SKIP_ENV_TS_TAG, object)
        inside = np.flatnonzero(times >= self.env_t_started)
        agent_steps[times[inside] - self.env_t_started] = (chunk.t_started + inside).tolist()
        self.env_t_to_agent_t[key] = InfiniteLookbackBuffer(agent_steps.tolist())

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


def multi_agent_episodes(rollout: Rollout, actors: Mapping[str, ModuleActor]) -> list[Any]:
    made = {}
    for episode, start, stop in rollout.spans:
        chunk = made[episode] = AgentsEpisode(episode_id(episode), start, stop)
        chunk.is_terminated = episode.outcome == "terminated"
        chunk.is_truncated = episode.outcome in ("truncated", "failed")
        chunk._custom_data = dict(episode.view.custom_data)
    keys = {life: key for episode in made for life, key in _agent_keys(episode).items()}
    for policy_id, fragment in rollout.fragments.items():
        shared = _shared(fragment, actors[policy_id])
        for trajectory in fragment.trajectories:
            life = trajectory.life
            id_ = f"{episode_id(life.episode)}-{life.episode.lives.index(life)}"
            made[life.episode].add_agent(
                keys[life],
                policy_id,
                _chunk(shared, fragment, trajectory, id_),
                fragment.times[trajectory.first : trajectory.last + 1],
            )
    return list(made.values())


def _agent_keys(episode: Episode) -> dict[Life, Any]:
    """An agent's id, or for its second life `id#2`, since an episode holds each id once."""
    seen: dict[Any, int] = defaultdict(int)
    keys = {}
    for life in episode.lives:
        seen[life.agent_id] += 1
        number = seen[life.agent_id]
        keys[life] = life.agent_id if number == 1 else f"{life.agent_id}#{number}"
    return keys
