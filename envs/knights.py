"""A scripted knight for PettingZoo's Knights, Archers and Zombies, with `vector-sequence`."""

from math import atan2

import numpy as np

FORWARD, TURN_LEFT, TURN_RIGHT, ATTACK, WAIT = 0, 2, 3, 4, 5
#: Columns of an entity's row. Offsets are shares of the screen's width and height.
_IS_ZOMBIE, _IS_SELF, _OFFSET, _HEADING = 0, 5, slice(7, 9), slice(9, 11)
_SCREEN = np.array([1280, 720])
_GUARDED, _SWORD = 260, 110


def knight_heuristic(entities: np.ndarray) -> int:
    """Wait until a zombie comes near, then face it, close in and swing."""
    offsets = entities[entities[:, _IS_ZOMBIE] > 0, _OFFSET] * _SCREEN
    distances = np.hypot(*offsets.T)
    if not len(distances) or distances.min() > _GUARDED:
        return WAIT
    x, y = offsets[distances.argmin()]
    ahead_x, ahead_y = entities[entities[:, _IS_SELF].argmax(), _HEADING]
    bearing = atan2(ahead_x * y - ahead_y * x, ahead_x * x + ahead_y * y)
    if distances.min() < _SWORD and abs(bearing) < 1:
        return ATTACK
    return FORWARD if abs(bearing) < 0.3 else TURN_RIGHT if bearing > 0 else TURN_LEFT
