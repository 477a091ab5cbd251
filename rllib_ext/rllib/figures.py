"""What `evaluate` says of the episodes that were played."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from rllib_ext.rollout.collector import Rollout
from rllib_ext.rollout.episode_table import completed, joined_tallies
from rllib_ext.rollout.records import Episode, Score
from rllib_ext.rollout.wins import leads

Games = Sequence[Mapping[str, Score]]
#: What an interval leaves out on each side.
_TAIL = 0.025


def finished_episodes(*rollouts: Rollout) -> list[Episode]:
    """Those of several agents."""
    episodes = [
        rollout.records[id_]
        for rollout in rollouts
        for id_ in completed(rollout.episodes)["id"].tolist()
        if rollout.records
    ]
    return [episode for episode in episodes if None not in episode.agents]


def summary(*rollouts: Rollout) -> dict[str, Any]:
    tallies = completed(joined_tallies([rollout.episodes for rollout in rollouts]))
    games = [episode.scores() for episode in finished_episodes(*rollouts)]
    returns = tallies["total_reward"]
    if games:
        returns = np.array([sum(score.total for score in game.values()) for game in games])
    figures: dict[str, Any] = {
        "episodes": len(tallies),
        **{
            f"episode_return_{name}": float(getattr(returns, name)())
            for name in ("mean", "std", "min", "max")
        },
        "episode_return_stderr": _stderr(returns),
        "episode_len_mean": float(tallies["length"].mean()),
    }
    if games:
        names = sorted({name for game in games for name in game})
        figures["policies"] = {name: standing(name, games) for name in names}
    return figures


def standing(name: str, games: Games, among: Games = ()) -> dict[str, Any]:
    """Intervals are of 95%. Whether returns oppose each other is judged `among` more games too."""
    totals = np.array([game[name].total for game in games if name in game])
    count, mean = len(totals), float(totals.mean())
    reach = float(special.stdtrit(max(count - 1, 1), 1 - _TAIL)) * _stderr(totals)
    figures = {
        "episodes": count,
        "return_mean": mean,
        "return_interval": [mean - reach, mean + reach],
    }
    own, more = (
        [
            [game[name], *(score for key, score in game.items() if key != name)]
            for game in some
            if name in game and len(game) > 1
        ]
        for some in (games, among)
    )
    if own and (found := leads(own + more)):
        ahead = np.array(found[: len(own)])
        for key, hits in (("win", int((ahead > 0).sum())), ("loss", int((ahead < 0).sum()))):
            figures |= {
                f"{key}_rate": hits / len(own),
                f"{key}_interval": _interval(hits, len(own)),
            }
    return figures


def _stderr(values: np.ndarray) -> float:
    return float(values.std() / np.sqrt(max(len(values) - 1, 1)))


def _interval(hits: int, count: int) -> list[float]:
    """Clopper and Pearson's."""
    low = special.betaincinv(hits, count - hits + 1, _TAIL) if hits else 0.0
    high = special.betaincinv(hits + 1, count - hits, 1 - _TAIL) if hits < count else 1.0
    return [float(low), float(high)]
