"""A simple player of Connect Four, for `rllib-ext train benchmarks/connect_four.yaml`."""

from typing import Any

import numpy as np

_ROWS, _COLUMNS = 6, 7
#: Every line of four, as flat cells.
_LINES = np.array(
    [
        [(row + n * down) * _COLUMNS + column + n * right for n in range(4)]
        for down, right in ((0, 1), (1, 0), (1, 1), (1, -1))
        for row in range(_ROWS - 3 * down)
        for column in range(3 * (right < 0), _COLUMNS - 3 * (right > 0))
    ]
)
_RNG = np.random.default_rng(0)


def win_or_block(observation: dict[str, Any]) -> int:
    """Wins if it can, else blocks a win, and else plays at random."""
    own, other = np.moveaxis(observation["observation"], 2, 0).astype(bool)
    columns = observation["action_mask"].nonzero()[0]
    landings = (_ROWS - 1 - (own | other).sum(axis=0)[columns]) * _COLUMNS + columns
    for stones in (own, other):
        threes = _LINES[stones.ravel()[_LINES].sum(axis=1) == 3]
        if len(found := columns[np.isin(landings, threes)]):
            return int(found[0])
    return int(_RNG.choice(columns))
