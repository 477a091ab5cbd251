"""The RPG for one commander, who gives each member of a squad an order."""

from itertools import chain, compress
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from rllib_ext.ragged import Chain, Columns, ForEach, Select

from .batched import BatchedRPG
from .rules import (
    EDGE,
    MAX_ITEMS,
    MAX_TURNS,
    MOVES,
    POTION_HEALING,
    REACH,
    Item,
    damage,
)
from .teams import WINNING_BONUS

#: The seats of the commander's squad, and of its foes.
_SIDES = slice(0, None, 2), slice(1, None, 2)


class SquadRPG(BatchedRPG):
    """Two mirrored squads of two to four fight, and `squad_commander` leads the other.

    A member either `attacks`, which is to close in on its `foe` and strike it, or makes its `move`
    and strikes nobody. The squad with more health left wins, as the last info's `won` says.
    """

    _hero = None

    def _spaces(self) -> tuple[Any, Any]:
        player = Dict(
            health=Box(0, 1, ()),
            items=Box(0, MAX_ITEMS, (len(Item),)),
            location=Box(-EDGE, EDGE, (2,)),
            # The way to the nearest player of the other side, and its length.
            nearest=Box(-3 * EDGE, 3 * EDGE, (3,)),
        )
        players = Sequence(player, stack=True)
        order = Chain(attacks=Discrete(2), foe=Select("foes"), move=Discrete(len(MOVES)))
        return Dict(foes=players, squad=players, turn=Box(0, MAX_TURNS, ())), ForEach(
            "squad", order
        )

    def _deal(self, games: np.ndarray) -> None:
        self.games.deal_battles(games, self.np_random)

    def step(self, actions: Any) -> tuple[Columns, Any, Any, Any, dict[str, Any]]:
        games, before, over = self.games, self._lead(), self._over
        games.play(*self._orders(actions))
        lead = self._lead().round(9)
        ends = (games.turn >= MAX_TURNS) | (games.team_health(0) * games.team_health(1) == 0)
        self._over = ends & ~over
        rewards = (lead - before + WINNING_BONUS * np.sign(lead) * ends) * ~over
        self._deal(np.flatnonzero(over))
        infos = {"won": lead > 0, "_won": self._over} if self._over.any() else {}
        return self._observe(), rewards, self._over, np.zeros_like(over), infos

    def _orders(self, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each player's move, and the seat of the foe that it attacks, or -1."""
        games, (blue, red) = self.games, _SIDES
        moves, foes = np.zeros((2, *games.health.shape), np.int64)
        game, place = ((games.health[:, blue] > 0) & ~self._over[:, None]).nonzero()
        orders = chain.from_iterable(compress(actions, ~self._over))
        given = np.array([(own["attacks"], own["foe"], own["move"]) for own in orders], np.int64)
        attacks, chosen, moves[game, 2 * place] = given.reshape(len(game), 3).T
        standing = (games.health[:, red] == 0).argsort(axis=1, kind="stable")
        foes[game, 2 * place] = np.where(attacks, 2 * standing[game, chosen] + 1, -1)
        foes[:, red] = 2 * _soonest_felled(self._side(red), self._side(blue))
        x, y = (np.take_along_axis(games.position, foes[..., None], 1) - games.position).T
        headings = 1 + np.round(np.arctan2(y, x) / (np.pi / 4)).astype(np.int64) % 8
        return np.where(foes < 0, moves, (headings * (np.hypot(x, y) > 0.8 * REACH)).T), foes

    def _lead(self) -> np.ndarray:
        return np.asarray(self.games.team_health(0) - self.games.team_health(1))

    def _side(self, seats: slice) -> dict[str, np.ndarray]:
        games = self.games
        fields = {"health": games.health, "items": games.items, "location": games.position}
        return {name: values[:, seats] for name, values in fields.items()}

    def _observe(self) -> Columns:
        blue, red = map(self._side, _SIDES)
        columns: dict[str, np.ndarray] = {"obs.turn": self.games.turn.astype(np.float32)}
        for name, own, others in (("squad", blue, red), ("foes", red, blue)):
            stands = own["health"] > 0
            game, place = stands.nonzero()
            gaps = others["location"][game] - own["location"][game, place, None]
            ways = np.dstack([gaps, np.hypot(gaps[..., 0], gaps[..., 1])])
            nearest = np.where(others["health"][game] > 0, ways[..., 2], np.inf).argmin(axis=1)
            rows = {key: values[stands] for key, values in own.items()}
            rows["nearest"] = ways[np.arange(len(game)), nearest]
            columns[f"obs.{name}"] = stands.sum(axis=1)
            columns |= {f"obs.{name}[].{key}": own.astype(np.float32) for key, own in rows.items()}
        return Columns(columns)


def squad_commander(observation: dict[str, Any]) -> list[dict[str, int]]:
    """Each attacks the foe that it can fell soonest, walk included, which makes them gang up."""
    chosen = _soonest_felled(observation["squad"], observation["foes"])
    return [{"attacks": 1, "foe": foe, "move": 0} for foe in chosen.tolist()]


def _soonest_felled(squad: dict[str, np.ndarray], foes: dict[str, np.ndarray]) -> np.ndarray:
    """For one game, or with a leading axis for many."""
    gaps = foes["location"][..., None, :, :] - squad["location"][..., None, :]
    walks = (np.hypot(gaps[..., 0], gaps[..., 1]) - REACH).clip(min=0)
    health, items = foes["health"][..., None, :], foes["items"][..., None, :, :]
    stamina = health + POTION_HEALING * items[..., Item.POTION]
    blows = damage(squad["items"][..., Item.SWORD, None], items[..., Item.SHIELD])
    return np.asarray(np.where(health > 0, walks + stamina / blows, np.inf).argmin(axis=-1))
