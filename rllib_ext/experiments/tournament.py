"""Every player against every other."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import optimize, special

from rllib_ext.errors import SettingError

from .evaluation import is_script, lineup_of, loaded, player_of
from .experiment import Experiment
from .pages import page, table

if TYPE_CHECKING:
    from .evaluation import Who

_ELO_POINTS = 400 / np.log(10)


def tournament(
    players: Sequence["Who"],
    env: str | Callable[..., Any] | Experiment | None = None,
    *,
    episodes: int = 100,
    env_config: Mapping[str, Any] | None = None,
    seed: int = 0,
    deterministic: bool = False,
    sides: Sequence[str] | None = None,
    winner: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Play all pairs, in each seat and on the same seeds, and rate the players.

    Args:
        players: Two or more of what `evaluate` takes as an opponent.
        env: The environment. By default, the one that the first run among them was trained on.
        episodes: How many each pair plays.
        env_config: The environment's settings.
        seed: The seed of the environments, and of the actions that are sampled.
        deterministic: Whether to always take the likeliest action.
        sides: A pattern of agents' ids for each side, as for `evaluate`.
        winner: A function that says who has won a game, as for `evaluate`.

    Returns:
        The names of the `players`, best first. `results[a][b]` is how `a` did against `b`, as
        `evaluate` gives a policy's. If sides can win, `ratings` has each one's Elo.

    Example:
        >>> from rllib_ext.envs import TeamRPG, rpg_heuristic
        >>> tournament(["random", rpg_heuristic], TeamRPG, episodes=6)["players"]
        ['rpg_heuristic', 'random']
    """
    if isinstance(players, str) or len(players) < 2:
        raise SettingError("A tournament needs at least two players.")
    host = next((who for who in map(loaded, players) if not is_script(who)), loaded(players[0]))
    lineup = lineup_of(host, env, env_config, winner)
    lineup.explore = not deterministic

    from rllib_ext.rllib.matches import Seats, match, seatings

    entrants, seats = [player_of(who, lineup) for who in players], Seats.find(lineup.config, sides)
    results: dict[str, dict[str, Any]] = {}
    for number, player in enumerate(entrants, 1):
        player.name += f" ({number})" * (player.name in results)
        results[player.name] = {}
    for first, second in combinations(entrants, 2):
        if seatings(seats, first, second):  # Two that can play only the same side do not meet.
            found = match(lineup, first, second, episodes, seed, seats)["policies"]
            for own, other in ((first.name, second.name), (second.name, first.name)):
                results[own][other] = found[own]
    pairs = [own for row in results.values() for own in row.values()]
    if not pairs:
        raise SettingError("All players were trained for the same side, so none can meet.")
    if all("win_rate" in own for own in pairs):
        ratings = _ratings(results)
        order = sorted(results, key=lambda name: -ratings[name])
        return {"players": order, "results": results, "ratings": ratings}
    earned = {name: [own["return_mean"] for own in row.values()] for name, row in results.items()}
    return {
        "players": sorted(results, key=lambda n: -np.mean(earned[n] or -np.inf)),
        "results": results,
    }


def _ratings(results: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    """The likeliest under Elo's model, around 1000. A draw more in each pair keeps them finite."""
    names = list(results)
    points = np.zeros((len(names), len(names)))
    for name, row in results.items():
        for other, own in row.items():
            share = (1 + own["win_rate"] - own["loss_rate"]) / 2
            points[names.index(name), names.index(other)] = share * own["episodes"] + 0.5

    def surprise(strengths: np.ndarray) -> float:
        return float(-(points * special.log_expit(strengths[:, None] - strengths)).sum())

    strengths = optimize.minimize(surprise, np.zeros(len(names))).x
    elo = 1000 + _ELO_POINTS * (strengths - strengths.mean())
    return dict(zip(names, elo.round(1).tolist(), strict=True))


def cross_table(figures: Mapping[str, Any]) -> tuple[str, list[list[str]]]:
    """A caption, and rows of which the first is the header."""
    names, ratings = figures["players"], figures.get("ratings")

    def cell(own: Mapping[str, Any] | None) -> str:
        if own is None:
            return ""
        if ratings:
            return f"{own['win_rate']:.0%} to {own['loss_rate']:.0%}"
        return f"{own['return_mean']:.3g} +- {own['return_interval'][1] - own['return_mean']:.2g}"

    rows = [["", "Player", *["Elo"] * bool(ratings), *map(str, range(1, len(names) + 1))]]
    for place, name in enumerate(names, 1):
        elo = [f"{ratings[name]:.0f}"] if ratings else []
        rows.append(
            [str(place), name, *elo, *(cell(figures["results"][name].get(n)) for n in names)]
        )
    what = "wins to losses" if ratings else "return, as no side can be said to win,"
    return f"Each row's {what} against each column's player.", rows


def as_page(figures: Mapping[str, Any]) -> str:
    caption, (header, *rows) = cross_table(figures)
    return page("Tournament", [f"<p>{caption}</p>", table(header, rows)])
