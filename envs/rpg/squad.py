"""The RPG for one commander, who gives each member of a squad an order."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from rllib_ext.ragged import ForEach, Select

from .picture import draw
from .rules import (
    EDGE,
    MAX_ITEMS,
    MAX_PLAYERS,
    MAX_TURNS,
    MOVES,
    POTION_HEALING,
    REACH,
    Games,
    Item,
    damage,
)
from .single import METADATA, render_mode_of
from .teams import WINNING_BONUS

#: The order to close in on a foe and strike it. The other orders are moves, which strike nobody.
ATTACK = len(MOVES)
_BLUE, _RED = 0, 1


class SquadRPG(gym.Env[Any, Any]):
    """Two mirrored squads of two to four fight, and `squad_commander` leads the other.

    The one with more health left wins. The last info says whether the game was `won`.
    """

    metadata = METADATA

    def __init__(
        self, config: Mapping[str, Any] | None = None, render_mode: str | None = None
    ) -> None:
        self.render_mode = render_mode_of(config, render_mode)
        player = Dict(
            location=Box(-EDGE, EDGE, (2,)),
            health=Box(0, 1, ()),
            items=Box(0, MAX_ITEMS, (len(Item),)),
            #: From it to the nearest player of the other side.
            nearest=Box(-2 * EDGE, 2 * EDGE, (2,)),
        )
        players = Sequence(player, stack=True)
        self.observation_space = Dict(squad=players, foes=players, turn=Box(0, MAX_TURNS, ()))
        self.action_space = ForEach("squad", Dict(order=Discrete(ATTACK + 1), foe=Select("foes")))
        self.games = Games(1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.games.deal_battles(np.zeros(1, np.int64), self.np_random)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        games, before = self.games, self._lead()
        moves, foes = np.zeros(MAX_PLAYERS, np.int64), np.full(MAX_PLAYERS, -1)
        mirrored = {"squad": self._seen["foes"], "foes": self._seen["squad"]}
        for side, orders in ((_BLUE, action), (_RED, squad_commander(mirrored))):
            for player, own in zip(self._sides[side], orders, strict=True):
                if own["order"] == ATTACK:
                    foes[player] = self._sides[1 - side][own["foe"]]
                else:
                    moves[player] = own["order"]
        x, y = (games.position[0, foes] - games.position[0]).T
        walks = (foes >= 0) & (np.hypot(x, y) > 0.8 * REACH)
        moves[walks] = 1 + np.round(np.arctan2(y, x) / (np.pi / 4))[walks] % 8
        games.play(moves[None], foes[None])
        observation, lead = self._observe(), self._lead()
        if games.turn[0] < MAX_TURNS and all(map(len, self._sides)):
            return observation, lead - before, False, False, {}
        result = float(np.sign(round(lead, 9)))
        return observation, lead - before + WINNING_BONUS * result, True, False, {"won": result > 0}

    def render(self) -> Any:
        return draw(self.games, 0) if self.render_mode else None

    def _lead(self) -> float:
        return float(self.games.health[0, _BLUE::2].sum() - self.games.health[0, _RED::2].sum())

    def _observe(self) -> dict[str, Any]:
        games = self.games
        self._sides = [side + 2 * games.health[0, side::2].nonzero()[0] for side in (_BLUE, _RED)]
        self._seen = {
            "squad": self._players(*self._sides),
            "foes": self._players(*self._sides[::-1]),
            "turn": np.asarray(games.turn[0], np.float32),
        }
        return self._seen

    def _players(self, own: np.ndarray, others: np.ndarray) -> dict[str, np.ndarray]:
        games = self.games
        places = games.position[0].astype(np.float32)
        gaps = places[others if len(others) else own] - places[own, None]
        nearest = np.square(gaps).sum(axis=2).argmin(axis=1) if len(own) else own
        return {
            "location": places[own],
            "health": games.health[0, own].astype(np.float32),
            "items": games.items[0, own].astype(np.float32),
            "nearest": gaps[np.arange(len(own)), nearest],
        }


def squad_commander(observation: dict[str, Any]) -> list[dict[str, int]]:
    """Each attacks the foe that it can fell soonest, walk included, which makes them gang up."""
    squad, foes = observation["squad"], observation["foes"]
    gaps = foes["location"] - squad["location"][:, None]
    walks = (np.hypot(gaps[..., 0], gaps[..., 1]) - REACH).clip(min=0)
    stamina = foes["health"] + POTION_HEALING * foes["items"][:, Item.POTION]
    blows = damage(squad["items"][:, Item.SWORD, None], foes["items"][:, Item.SHIELD])
    chosen = (walks + stamina / blows).argmin(axis=1)
    return [{"order": ATTACK, "foe": foe} for foe in chosen.tolist()]
