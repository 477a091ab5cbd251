"""A rollout's metrics, under the keys that RLlib's own runners use."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from math import ceil
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_AGENT_ID, DEFAULT_MODULE_ID
from ray.rllib.utils import metrics as keys

from rllib_ext.rollout.collector import Rollout
from rllib_ext.rollout.episode_table import completed
from rllib_ext.rollout.records import AgentID, Episode

from ..chosen import choices_of, is_default

#: How many agents beyond `possible_agents` get metrics of their own. The rest share `_OTHERS`.
_MOST_NAMES, _OTHERS = 32, "other_agents"


class AgentNames:
    """Ids may come from a counter, and each key of the metrics costs time in every iteration."""

    def __init__(self, possible_agents: Iterable[AgentID]) -> None:
        self._names = {None: DEFAULT_AGENT_ID} | {agent: str(agent) for agent in possible_agents}
        self._most = len(self._names) + _MOST_NAMES

    def __getitem__(self, agent_id: AgentID) -> str:
        if agent_id not in self._names and len(self._names) < self._most:
            self._names[agent_id] = str(agent_id)
        return self._names.get(agent_id, _OTHERS)


class RecentEpisodes:
    """The figures of the latest episodes.

    RLlib's own windows start empty in each iteration, so the short ones of `default_config` would
    report a single episode, or NaN.
    """

    def __init__(self, possible_agents: Iterable[AgentID]) -> None:
        self.names = AgentNames(possible_agents)
        #: By key and reduction.
        self.series: dict[tuple[Any, str], list[float]] = defaultdict(list)

    def log(
        self, logger: Any, new: dict[tuple[Any, str], list[float]], window: int, least: bool
    ) -> None:
        """With `least`, the window grows to hold all that is `new`."""
        for key in {*self.series, *new}:
            added = new.get(key, [])
            size = max(window, len(added) * least)
            self.series[key] = values = (self.series[key] + added)[-size:]
            if not logger._key_in_stats(key[0]):
                logger.log_value(key[0], values[0], reduce=key[1], window=window)
            logger._get_key(key[0]).values = deque(values, size)


def log_rollout(logger: Any, config: Any, rollout: Rollout, recent: RecentEpisodes) -> None:
    names = recent.names
    ended, env_steps = completed(rollout.episodes), rollout.env_steps
    _count(logger, keys.NUM_ENV_STEPS_SAMPLED, None, env_steps, with_throughput=True)
    _count(logger, keys.NUM_EPISODES, None, len(ended))
    by_agent: Counter[str] = Counter()
    by_module = Counter(dict.fromkeys(config.policies, 0))
    if not rollout.records:
        by_agent[DEFAULT_AGENT_ID] = by_module[DEFAULT_MODULE_ID] = env_steps
    for agent_episodes in rollout.agent_episodes.values():
        for agent_episode in agent_episodes.values():
            steps, agent_episode.reported = (
                agent_episode.steps - agent_episode.reported,
                agent_episode.steps,
            )
            by_agent[names[agent_episode.agent_id]] += steps
            by_module[agent_episode.policy_id] += steps
    # RLlib sums these for every agent that it has heard of, and takes a missing count for NaN.
    known = logger.stats.get(keys.NUM_AGENT_STEPS_SAMPLED, {})
    for name in {*known, *by_agent} or {DEFAULT_AGENT_ID}:
        _count(logger, keys.NUM_AGENT_STEPS_SAMPLED, name, by_agent[name])
    for name, steps in by_module.items():
        _count(logger, keys.NUM_MODULE_STEPS_SAMPLED, name, steps)
    window = max(1, ceil(config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1)))
    grows = is_default(config, "metrics_num_episodes_for_smoothing")
    if not (config.is_multi_agent or grows):
        ended = ended[-window:]  # Earlier ones would only fall out of the window.
    records = rollout.records if config.is_multi_agent else {}
    new = _figures(ended, records, names) if len(ended) else {}
    if choices_of(config) and not config.in_evaluation:
        recent.log(logger, new, window, grows)
        return
    for (key, reduction), (first, *rest) in new.items():
        logger.log_value(key, first, reduce=reduction, window=window)
        logger._get_key(key).values.extend(rest[-window:])  # Pushing each is far slower.


def _count(logger: Any, key: str, name: str | None, value: int, **lifetime: bool) -> None:
    logger.log_value((key, name) if name else key, value, reduce="sum")
    key += "_lifetime"
    logger.log_value((key, name) if name else key, value, reduce="lifetime_sum", **lifetime)


def _figures(
    tallies: np.ndarray, records: dict[int, Episode], names: AgentNames
) -> dict[tuple[Any, str], list[float]]:
    """`records` is empty for one agent."""
    lengths, totals = tallies["length"].tolist(), tallies["total_reward"].tolist()
    series: dict[tuple[Any, str], list[float]] = defaultdict(list)
    series[keys.EPISODE_DURATION_SEC_MEAN, "mean"] = (
        tallies["ended_at"] - tallies["started_at"]
    ).tolist()
    for reduction in ("mean", "min", "max"):
        series[f"episode_len_{reduction}", reduction] = lengths
        series[f"episode_return_{reduction}", reduction] = totals
    if not records:
        # RLlib spells these with "return" for one agent, and with "returns" for many.
        series[("agent_episode_return_mean", DEFAULT_AGENT_ID), "mean"] = totals
        series[("module_episode_return_mean", DEFAULT_MODULE_ID), "mean"] = totals
    for id_ in tallies["id"].tolist() if records else ():
        by_module: dict[str, float] = defaultdict(float)
        for agent_id, own in records[id_].agents.items():
            if own.agent_episodes:
                by_module[own.policy_id] += own.reward
                series[(keys.EPISODE_AGENT_RETURN_MEAN, names[agent_id]), "mean"].append(own.reward)
                series[(keys.EPISODE_AGENT_STEPS, names[agent_id]), "mean"].append(own.steps)
        for module_id, total in by_module.items():
            series[(keys.EPISODE_MODULE_RETURN_MEAN, module_id), "mean"].append(total)
    return series
