"""Who has won a game of several sides."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from rllib_ext.errors import SettingError

from .records import AgentID, Episode, Score

#: The sides' returns oppose each other where their sum has at most this share of their variance.
_OPPOSED = 0.1
_WORDS = {"win": 1.0, "draw": 0.5, "loss": 0.0}


def judge(episode: Episode, shared: Mapping[Any, Any], winner: Callable[..., Any] | None) -> None:
    """Note what the user's function, or else the last infos, say of each agent's result."""
    agents = episode.agents
    infos = {
        **shared,
        **{key: shared.get(key) or own.last_info or {} for key, own in agents.items()},
    }
    if winner:
        named = winner(infos, {key: own.reward + own.uncredited for key, own in agents.items()})
        if (results := _of_winner(episode, named)) is None:
            raise SettingError(f"The winner function gave {named!r}, which names no agent.")
    else:
        results = {key: _of_info(infos[key]) for key in agents}
        for info in (*map(infos.get, agents), shared, shared.get("__common__")):
            if info and "winner" in info:
                results = _of_winner(episode, info["winner"]) or results
                break
    for key, own in agents.items():
        own.result = results[key]


def _of_info(info: Any) -> float | None:
    word = info.get("outcome", info.get("won")) if info else None
    if isinstance(word, str):
        return _WORDS.get(word.lower())
    return float(word) if isinstance(word, Real | np.bool_) else None


def _of_winner(episode: Episode, named: Any) -> dict[AgentID, float | None] | None:
    """An agent, several, their common prefix such as "blue", or None for a draw."""
    names = list(named) if isinstance(named, list | set) else [] if named is None else [named]
    won = [
        key
        for key in episode.agents
        if any(key == name or str(key).startswith(f"{name}_") for name in names)
    ]
    return {key: float(key in won) for key in episode.agents} if won or not names else None


def leads(games: Sequence[Sequence[Score]]) -> list[float] | None:
    """By how much the first side of each game is ahead of the best other. None if none wins."""
    if not games:
        return None
    if any(own.result is not None for game in games for own in game):
        ranks = [
            [_WORDS["draw"] if own.result is None else own.result for own in game] for game in games
        ]
    elif _are_opposed(games):
        ranks = [[own.mean for own in game] for game in games]
    else:
        return None
    return [0.0 if own == max(others) else own - max(others) for own, *others in ranks]


def _are_opposed(games: Sequence[Sequence[Score]]) -> bool:
    for name in ("mean", "total"):
        pairs = np.array([[getattr(game[0], name), 0.0] for game in games])
        pairs[:, 1] = [sum(getattr(own, name) for own in game[1:]) for game in games]
        variance = pairs.var(axis=0).sum()
        if variance < 1e-12:  # All games ended alike.
            return bool(pairs[0, 0] != pairs[0, 1] or not pairs.any())
        if pairs.sum(axis=1).var() <= _OPPOSED * variance:
            return True
    return False
