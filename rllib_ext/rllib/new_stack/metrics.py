"""A rollout's metrics, under the keys that RLlib's own runners use."""

from collections import Counter, defaultdict
from math import ceil
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_AGENT_ID, DEFAULT_MODULE_ID
from ray.rllib.utils import metrics as keys

from rllib_ext.rollout.collector import Rollout
from rllib_ext.rollout.ledger import completed
from rllib_ext.rollout.records import Episode, Life


def log_rollout(logger: Any, config: Any, rollout: Rollout) -> None:
    ended, env_steps = completed(rollout.episodes), rollout.env_steps
    _count(logger, keys.NUM_ENV_STEPS_SAMPLED, None, env_steps, with_throughput=True)
    _count(logger, keys.NUM_EPISODES, None, len(ended))
    if failures := len(rollout.ended) - len(ended):
        logger.log_value("num_env_step_failures", failures, reduce="lifetime_sum")
    by_agent: Counter[str] = Counter()
    by_module = Counter(dict.fromkeys(config.policies, 0))
    if not rollout.records:
        by_agent[DEFAULT_AGENT_ID] = by_module[DEFAULT_MODULE_ID] = env_steps
    for episode in rollout.records.values():
        for life in episode.lives:
            steps, life.reported = life.steps - life.reported, life.steps
            by_agent[_name(life)] += steps
            by_module[life.policy_id] += steps
    # RLlib sums these for every agent that it has heard of, and takes a missing count for NaN.
    known = logger.stats.get(keys.NUM_AGENT_STEPS_SAMPLED, {})
    for name in {*known, *by_agent} or {DEFAULT_AGENT_ID}:
        _count(logger, keys.NUM_AGENT_STEPS_SAMPLED, name, by_agent[name])
    for name, steps in by_module.items():
        _count(logger, keys.NUM_MODULE_STEPS_SAMPLED, name, steps)
    window = max(1, ceil(config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1)))
    if not config.is_multi_agent:
        ended = ended[-window:]  # Earlier ones would only fall out of the window.
    if len(ended):
        _log_episodes(logger, ended, rollout.records if config.is_multi_agent else {}, window)


def _count(logger: Any, key: str, name: str | None, value: int, **lifetime: bool) -> None:
    logger.log_value((key, name) if name else key, value, reduce="sum")
    key += "_lifetime"
    logger.log_value((key, name) if name else key, value, reduce="lifetime_sum", **lifetime)


def _name(life: Life) -> str:
    return DEFAULT_AGENT_ID if life.agent_id is None else str(life.agent_id)


def _log_episodes(
    logger: Any, tallies: np.ndarray, records: dict[int, Episode], window: int
) -> None:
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
        series[(keys.EPISODE_AGENT_RETURN_MEAN, DEFAULT_AGENT_ID), "mean"] = totals
        series[(keys.EPISODE_MODULE_RETURN_MEAN, DEFAULT_MODULE_ID), "mean"] = totals
    for id_ in tallies["id"].tolist() if records else ():
        values: dict[Any, float] = defaultdict(int)
        for life in records[id_].lives:
            values[keys.EPISODE_AGENT_RETURN_MEAN, _name(life)] += life.total_reward
            values[keys.EPISODE_MODULE_RETURN_MEAN, life.policy_id] += life.total_reward
            values[keys.EPISODE_AGENT_STEPS, _name(life)] += life.steps
        for key, value in values.items():
            series[key, "mean"].append(value)
    for (key, reduction), (first, *rest) in series.items():
        logger.log_value(key, first, reduce=reduction, window=window)
        logger._get_key(key).values.extend(rest[-window:])  # Pushing each is far slower.
