"""Plays episodes outside training, with no Ray started."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import VectorEnv
from ray.rllib.env.env_context import EnvContext

from rllib_ext.console import say
from rllib_ext.rollout.collector import MAX_EPISODE_STEPS, Collector, Rollout
from rllib_ext.rollout.episode_table import completed
from rllib_ext.rollout.info_numbers import InfoNumbers, means
from rllib_ext.rollout.samplers import PolicySampler

from .chosen import choices_of
from .collecting import Environments
from .figures import summary
from .heuristics import RANDOM, Script, scripted_sampler, scripts
from .mapper import Mapper
from .trained import Trained
from .trainees import trained_ids

_MOST_COPIES = 32
_SECONDS_TO_NOTICE = 10


class _Notices:
    """Says what a long wait is for."""

    def __init__(self, collector: Collector) -> None:
        self.collector, self.due_at = collector, time.monotonic() + _SECONDS_TO_NOTICE

    def __call__(self) -> None:
        if time.monotonic() > self.due_at:
            self.due_at, collector = time.monotonic() + _SECONDS_TO_NOTICE, self.collector
            say(
                f"Waiting for episodes to end: {sum(map(len, collector.episode_table.ended)):,} "
                f"have, and the longest under way has {collector.longest_running:,} steps.",
                to_stderr=True,
            )


@dataclass
class Lineup:
    """Who plays. A `stand_in` takes the place of each policy that is trained."""

    config: Any
    trained: Trained | None = None
    stand_in: Script | None = None
    explore: bool = True
    #: In a match, it maps the agents and makes their samplers.
    seating: Any = None
    max_episode_steps: int = MAX_EPISODE_STEPS

    def learners(self) -> list[str]:
        return trained_ids(self.config)

    def collector(
        self, copies: int, seed: int, observer: Callable[[Any, int], Mapper] = Mapper
    ) -> Collector:
        config = self.config.copy(copy_frozen=False)
        most = choices_of(config).get("probe", {}).get("most_copies") or _MOST_COPIES
        config.num_envs_per_env_runner, config.clip_rewards = min(copies, most, _MOST_COPIES), None
        if self.seating:
            config.policy_mapping_fn = self.seating
        envs = Environments(config, EnvContext(config.env_config, 0, num_workers=0))
        if isinstance(envs.first, VectorEnv):  # It may have a number of copies of its own.
            config.num_envs_per_env_runner = envs.first.num_envs
        mapper = observer(config, seed)
        if self.seating:
            samplers = self.seating.samplers(config, self.explore, seed)
        else:
            spaces = envs.spaces(lambda agent: mapper.map(agent, mapper.new_view()))
            samplers = {
                key: self._sampler(key, own, config, [seed, number])
                for number, (key, own) in enumerate(sorted(spaces.items()))
            }
        collector = envs.collector(samplers, mapper, seed)
        collector.envs.settings.seeds_each_episode = bool(self.seating)
        collector.max_episode_steps, collector.heartbeat = (
            self.max_episode_steps,
            _Notices(collector),
        )
        return collector

    def _sampler(self, key: str, spaces: Any, config: Any, seed: Any) -> PolicySampler:
        is_learner = key in self.learners()
        script = self.stand_in if self.stand_in and is_learner else scripts(config).get(key)
        if script is None and self.trained:
            return self.trained.sampler(self.trained.policy(key, spaces), self.explore, seed)
        explore = self.explore or not is_learner
        return scripted_sampler(key, script or RANDOM, spaces, config, seed, explore)

    def play(self, episodes: int, seed: int = 0) -> dict[str, Any]:
        rollout, more = played(self, episodes, seed)
        return summary(rollout) | more

    def play_briefly(self, is_enough: Callable[[int, float], bool]) -> dict[str, Any] | None:
        """As `play`, until `is_enough(episodes, seconds)`. It gives None where not one ends."""
        collector = self.collector(1, seed=0)
        rollouts, ended, started = [], 0, time.monotonic()
        try:
            while not is_enough(ended, time.monotonic() - started):
                rollouts.append(collector.collect_steps(20))
                ended += len(rollouts[-1].ended)
        finally:
            collector.envs.close()
        return summary(*rollouts) if ended else None


def played(lineup: Lineup, episodes: int, seed: int) -> tuple[Rollout, dict[str, Any]]:
    return play_out(lineup.collector(episodes, seed), episodes)


def play_out(collector: Collector, episodes: int) -> tuple[Rollout, dict[str, Any]]:
    """So many episodes, and the figures of their infos. The environments are then closed."""
    collector.info_numbers = numbers = InfoNumbers(exact=True)
    try:
        rollout = collector.collect_episodes(episodes)
    finally:
        collector.envs.close()
    infos = means(numbers.take(set(completed(rollout.episodes)["id"].tolist())))
    return rollout, {"info": infos} if infos else {}
