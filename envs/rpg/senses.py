"""What a player sees: itself first, then every other player still standing."""

from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.utils.spaces.repeated import Repeated

from rllib_ext.ragged import Columns, Layout, RaggedBatch

from .rules import EDGE, MAX_ITEMS, MAX_PLAYERS, MOVES, REACH, Games, Item

#: Units of `location` in one step. Others are located from the observer, and it from the centre.
LOCATION_SCALE = 100 / (2 * EDGE)


class Status(IntEnum):
    IS_SELF = 0
    IS_ALLY = 1
    IS_FOE = 2
    HEALTH = 3
    #: 1 beside the observer, falling towards 0 with distance.
    NEARNESS = 4
    IN_REACH = 5
    WAS_HIT = 6
    STRUCK = 7
    HEADING_X = 8
    HEADING_Y = 9


class ComparableRepeated(Repeated):
    """RLlib's own `Repeated` equals no other and does not seed its rows."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Repeated) and repr(self) == repr(other)

    def seed(self, seed: int | None = None) -> Any:
        self.child_space.seed(seed)
        return super().seed(seed)


def observation_space() -> Any:
    player: dict[str, Any] = {
        "items": ComparableRepeated(Discrete(len(Item)), MAX_ITEMS),
        "location": Box(-100, 100, (2,)),
        "status": Box(-1, 1, (len(Status),)),
    }
    return ComparableRepeated(Dict(player), MAX_PLAYERS)


def action_space() -> Any:
    return Discrete(len(MOVES))


def look(games: Games, game: np.ndarray, observer: np.ndarray) -> Columns:
    """One observation for each pair of a game and a player in it."""
    order = (observer[:, None] + np.arange(MAX_PLAYERS)) % MAX_PLAYERS
    visible = games.health[game[:, None], order] > 0
    visible[:, 0] = True
    viewer, place = visible.nonzero()
    seen, own = (game[viewer], order[viewer, place]), (game[viewer], observer[viewer])
    is_self, allied = place == 0, games.team[seen] == games.team[own]
    offset = games.position[seen] - games.position[own]
    distance = np.hypot(offset[:, 0], offset[:, 1])
    offset[is_self] = games.position[game, observer]

    status = np.empty((len(place), len(Status)), np.float32)
    status[:, Status.IS_SELF] = is_self
    status[:, Status.IS_ALLY] = allied & ~is_self
    status[:, Status.IS_FOE] = ~allied
    status[:, Status.HEALTH] = games.health[seen]
    status[:, Status.NEARNESS] = REACH / (REACH + distance)
    status[:, Status.IN_REACH] = distance <= REACH
    status[:, Status.WAS_HIT] = games.was_hit[seen]
    status[:, Status.STRUCK] = games.struck[seen]
    status[:, Status.HEADING_X :] = games.heading[seen]
    carried = games.items[seen]
    return Columns(
        {
            "obs": visible.sum(axis=1),
            "obs[].items": carried.sum(axis=1),
            "obs[].items[]": (np.arange(carried.size) % len(Item)).repeat(carried.ravel()),
            "obs[].location": (offset * LOCATION_SCALE).astype(np.float32),
            "obs[].status": status,
        }
    )


def as_lists(columns: Columns) -> list[Any]:
    """The same observations as plain lists of dicts."""
    layout = _layout()
    arrays = [columns[name] for name in layout.names]
    return layout.unpack(RaggedBatch(layout.columns, arrays, len(columns["obs"])))


@cache
def _layout() -> Layout:
    return Layout(observation_space())
