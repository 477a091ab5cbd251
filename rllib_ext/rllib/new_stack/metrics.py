"""A rollout's metrics, under the keys that RLlib's own runners use."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from math import ceil
from typing import Any

from ray.rllib.core import DEFAULT_AGENT_ID
from ray.rllib.utils import metrics as keys

from rllib_ext.rollout.collector import Rollout
from rllib_ext.rollout.records import Episode, Life


def log_rollout(logger: Any, config: Any, rollout: Rollout, counted: dict[Life, int]) -> None:
    """`counted` keeps how many steps of each living agent earlier rollouts reported."""
    ended = [episode for episode in rollout.ended if episode.outcome != "failed"]
    _count(logger, keys.NUM_ENV_STEPS_SAMPLED, None, rollout.env_steps, with_throughput=True)
    _count(logger, keys.NUM_EPISODES, None, len(ended))
    if failures := len(rollout.ended) - len(ended):
        logger.log_value("num_env_step_failures", failures, reduce="lifetime_sum")
    by_agent: Counter[str] = Counter()
    by_module = Counter(dict.fromkeys(config.policies, 0))
    for span in rollout.spans:
        for life in span.episode.lives:
            steps = life.steps - counted.pop(life, 0)
            by_agent[_name(life)] += steps
            by_module[life.policy_id] += steps
            if not span.episode.outcome:
                counted[life] = life.steps
    # RLlib sums these for every agent that it has heard of, and takes a missing count for NaN.
    known = logger.stats.get(keys.NUM_AGENT_STEPS_SAMPLED, {})
    for name in {*known, *by_agent} or {DEFAULT_AGENT_ID}:
        _count(logger, keys.NUM_AGENT_STEPS_SAMPLED, name, by_agent[name])
    for name, steps in by_module.items():
        _count(logger, keys.NUM_MODULE_STEPS_SAMPLED, name, steps)
    window = max(1, ceil(config.metrics_num_episodes_for_smoothing / (config.num_env_runners or 1)))
    # Earlier ones would only fall out of the window.
    _log_episodes(
        logger, ended if config.is_multi_agent else ended[-window:], window, config.is_multi_agent
    )


def _count(logger: Any, key: str, name: str | None, value: int, **lifetime: bool) -> None:
    logger.log_value((key, name) if name else key, value, reduce="sum")
    key += "_lifetime"
    logger.log_value((key, name) if name else key, value, reduce="lifetime_sum", **lifetime)


def _name(life: Life) -> str:
    return DEFAULT_AGENT_ID if life.agent_id is None else str(life.agent_id)


def _log_episodes(logger: Any, episodes: Iterable[Episode], window: int, by_agent: bool) -> None:
    series: dict[tuple[Any, str], list[float]] = defaultdict(list)
    for episode in episodes:
        values: dict[Any, float] = defaultdict(int)
        for life in episode.lives:
            values[keys.EPISODE_AGENT_RETURN_MEAN, _name(life)] += life.total_reward
            values[keys.EPISODE_MODULE_RETURN_MEAN, life.policy_id] += life.total_reward
            if by_agent:
                values[keys.EPISODE_AGENT_STEPS, _name(life)] += life.steps
        values[keys.EPISODE_DURATION_SEC_MEAN] = episode.ended_at - episode.started_at
        for key, value in values.items():
            series[key, "mean"].append(value)
        total = episode.total_reward
        for reduction in ("mean", "min", "max"):
            series[f"episode_len_{reduction}", reduction].append(episode.length)
            series[f"episode_return_{reduction}", reduction].append(total)
    for (key, reduction), (first, *rest) in series.items():
        logger.log_value(key, first, reduce=reduction, window=window)
        logger._get_key(key).values.extend(rest[-window:])  # Pushing each is far slower.
