"""Plays episodes outside training, with no Ray started."""

import copy
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ext.errors import SettingError
from rllib_ext.rllib.environments import env_factory, make_group, policy_spaces
from rllib_ext.rllib.heuristics import RANDOM, Script, scripted_lane, scripts
from rllib_ext.rllib.self_play import Matchmaker
from rllib_ext.rllib.trained import Trained
from rllib_ext.rollout.collector import Collector, Rollout
from rllib_ext.rollout.groups import Observer
from rllib_ext.rollout.lanes import Lane
from rllib_ext.rollout.ledger import completed, joined_tallies
from rllib_ext.rollout.records import AgentID, Episode, PolicyID

_MOST_COPIES = 32


class _EpisodeView(MultiAgentEpisode):
    """Has room for the attributes of the old API stack's episodes too."""


class Mapper(Observer):
    """Calls a config's `policy_mapping_fn` as its stack would."""

    def __init__(self, config: Any, seed: int) -> None:
        self.config, self.rng = config, np.random.default_rng(seed)

    def new_view(self) -> Any:
        number = int(self.rng.integers(2**60))
        view = _EpisodeView(f"{number:x}")
        view.episode_id, view.user_data, view.policies = number, {}, {}
        return view

    def map(self, agent_id: AgentID, view: Any) -> PolicyID:
        more = {} if self.config.enable_env_runner_and_connector_v2 else {"worker": None}
        if agent_id not in view.policies:
            view.policies[agent_id] = self.config.policy_mapping_fn(agent_id, view, **more)
        return str(view.policies[agent_id])

    def policy_for(self, episode: Episode, agent_id: AgentID) -> PolicyID:
        if episode.view is None:
            episode.view = self.new_view()
        return self.map(agent_id, episode.view)


@dataclass
class Lineup:
    """Who plays. A `stand_in` takes the place of each policy that is trained."""

    config: Any
    trained: Trained | None = None
    stand_in: Script | None = None
    explore: bool = True
    #: After self-play, the one opponent to meet.
    opponent: str | None = None

    def learners(self) -> list[str]:
        trained = self.config.policies_to_train
        learned = [key for key in self.config.policies if key not in scripts(self.config)]
        return learned if trained is None or callable(trained) else list(trained)

    def collector(
        self, copies: int, seed: int, observer: Callable[[Any, int], Mapper] = Mapper
    ) -> Collector:
        config = self.config.copy(copy_frozen=False)
        config.num_envs_per_env_runner, config.clip_rewards = min(copies, _MOST_COPIES), None
        fixed = scripts(config)
        if self.opponent:
            matchmaker = config.policy_mapping_fn
            if not isinstance(matchmaker, Matchmaker) or self.opponent not in (
                *matchmaker.opponents,
                RANDOM,
            ):
                known = getattr(matchmaker, "opponents", "none, as the run is not of self-play")
                raise SettingError(f"--opponent cannot be {self.opponent!r}. The pool: {known}.")
            config.policies = {*self.learners(), self.opponent}
            config.policy_mapping_fn = Matchmaker(matchmaker.sides, [self.opponent])
            fixed.setdefault(RANDOM, RANDOM)
        factory, context = env_factory(config), EnvContext(config.env_config, 0, num_workers=0)

        def make(index: int) -> Any:
            return factory(copy.deepcopy(context.copy_with_overrides(vector_index=index)))

        first, mapper = make(0), observer(config, seed)
        spaces = policy_spaces(first, config, lambda agent: mapper.map(agent, mapper.new_view()))
        lanes: dict[str, Lane] = {}
        for number, (key, own) in enumerate(sorted(spaces.items())):
            script = self.stand_in if self.stand_in and key in self.learners() else fixed.get(key)
            if script is None and self.trained:
                lanes[key] = self.trained.lane(
                    self.trained.policy(key, own), self.explore, [seed, number]
                )
            else:
                lanes[key] = scripted_lane(key, script or RANDOM, own, config, [seed, number])
                if isinstance(script, bytes) and key in self.learners():
                    lanes[key].actor.explore = self.explore  # type: ignore[attr-defined]
        return Collector(make_group(first, make, config), lanes, mapper, seed)

    def play(self, episodes: int, seed: int = 0) -> dict[str, Any]:
        collector = self.collector(episodes, seed)
        try:
            return summary(collector.collect_episodes(episodes))
        finally:
            collector.envs.close()

    def play_briefly(self, episodes: int, seconds: float) -> dict[str, Any] | None:
        """As `play`, with fewer episodes where they are long, and None where not one ends."""
        collector = self.collector(1, seed=0)
        rollouts, ended, deadline = [], 0, time.monotonic() + seconds
        try:
            while ended < episodes and time.monotonic() < deadline:
                rollouts.append(collector.collect_steps(20))
                ended += len(rollouts[-1].ended)
        finally:
            collector.envs.close()
        return summary(*rollouts) if ended else None


def summary(*rollouts: Rollout) -> dict[str, Any]:
    tallies = completed(joined_tallies([rollout.episodes for rollout in rollouts]))
    records = {id_: own for rollout in rollouts for id_, own in rollout.records.items()}
    episodes = [records[id_] for id_ in tallies["id"].tolist() if records]
    returns = tallies["total_reward"]
    figures: dict[str, Any] = {
        "episodes": len(tallies),
        **{
            f"episode_return_{name}": float(getattr(returns, name)())
            for name in ("mean", "std", "min", "max")
        },
        "episode_return_stderr": float(returns.std() / np.sqrt(max(len(returns) - 1, 1))),
        "episode_len_mean": float(tallies["length"].mean()),
    }
    if episodes and episodes[0].lives and episodes[0].lives[0].agent_id is not None:
        names = sorted({life.policy_id for episode in episodes for life in episode.lives})
        figures["policies"] = {name: _standing(name, episodes) for name in names}
    return figures


def _standing(name: str, episodes: list[Episode]) -> dict[str, float]:
    """A policy wins where its average agent earns more than that of every other."""
    totals, leads = [], []
    for episode in episodes:
        means: Mapping[str, float] = episode.mean_returns()
        if name in means:
            totals.append(
                sum(life.total_reward for life in episode.lives if life.policy_id == name)
            )
            leads.append(
                means[name]
                - max((mean for key, mean in means.items() if key != name), default=means[name])
            )
    return {
        "episodes": len(totals),
        "return_mean": float(np.mean(totals)),
        "win_rate": float(np.mean(np.greater(leads, 0))),
        "loss_rate": float(np.mean(np.less(leads, 0))),
    }
