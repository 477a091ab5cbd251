"""A trial's recent returns, by policy and for those that it trains."""

from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from rllib_ext.rllib.api_stack import has_fast_sampler
from rllib_ext.rllib.chosen import is_default
from rllib_ext.rllib.goals import TRAINED_RETURN
from rllib_ext.rllib.trainees import trains
from rllib_ext.rollout.records import Score

Game = Mapping[str, Score]
_WINDOW = "metrics_num_episodes_for_smoothing"


class Scores:
    """RLlib's own returns add up all sides, and leave out games in which an agent never acted."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.recent: deque[Game] = deque(maxlen=getattr(config, _WINDOW))

    def take_games(self, algo: Any) -> list[Game]:
        """Those of many agents that ended since the last call."""
        if not (self.config.is_multi_agent and has_fast_sampler(self.config)):
            return []
        games = [game for own in algo.env_runner_group.foreach_env_runner(_take) for game in own]
        if is_default(self.config, _WINDOW):  # As for one agent, it holds a whole iteration.
            self.recent = deque(self.recent, max(getattr(self.config, _WINDOW), len(games)))
        self.recent += games
        return games

    def metrics(self, result: Mapping[str, Any]) -> dict[str, Any]:
        """To add to `result`, as far as episodes have ended."""
        sampled = result.get("env_runners", {})
        if not self.config.is_multi_agent:
            mean = sampled.get("episode_return_mean")
            return {} if mean is None else {TRAINED_RETURN: float(mean)}
        games = list(self.recent)
        if not has_fast_sampler(self.config) and (means := sampled.get("policy_reward_mean")):
            games = [{name: Score(mean, 1) for name, mean in means.items()}]
        is_trained = trains(self.config)
        trained = [
            sum(own)
            for game in games
            if (own := [s.total for n, s in game.items() if is_trained(n)])
        ]
        by_policy = {
            name: fmean(game[name].total for game in games if name in game)
            for name in sorted({name for game in games for name in game})
        }
        return {"policy_returns": by_policy} | ({TRAINED_RETURN: fmean(trained)} if trained else {})


def _take(worker: Any) -> list[Game]:
    games = list(worker.collector.scores) if worker.collector else []
    if games:
        worker.collector.scores.clear()
    return games
