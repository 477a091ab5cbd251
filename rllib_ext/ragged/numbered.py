"""Rows that only refer to observations: each is a source, and a number for its `take`.

RLlib slices and shuffles them as it does packed rows, while the columns stay whole.
"""

from typing import Any

import numpy as np

from rllib_ext.errors import ObservationError


def numbered_rows(source: Any, numbers: np.ndarray) -> np.ndarray:
    rows = np.empty((*numbers.shape, 2), object)
    rows[..., 0].fill(source)
    rows[..., 1] = numbers
    return rows


def are_numbered(rows: np.ndarray) -> bool:
    return rows.size > 0 and hasattr(rows.flat[0], "columns")


def read_numbered(rows: np.ndarray) -> tuple[Any, np.ndarray]:
    sources, numbers = rows.reshape(-1, 2).T
    if sources.tolist().count(sources[0]) < len(sources):
        raise ObservationError("Observations of different train batches cannot be joined.")
    return sources[0], numbers.astype(np.int64)
