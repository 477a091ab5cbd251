"""Observations as RLlib carries them: an object array, with one row for each step.

A packed row has a cell of bytes for each column. A numbered row only refers to a batch, so the
columns stay whole while RLlib slices and shuffles the rows.
"""

from itertools import groupby
from typing import Any, TypeGuard

import numpy as np

from rllib_ext.errors import ObservationError

type Rows = np.ndarray


def are_rows(value: object) -> TypeGuard[Rows]:
    """RLlib keeps no subclass of an array, so rows are known by their cells."""
    if not isinstance(value, np.ndarray) or value.dtype != object or value.ndim < 2:
        return False
    return value.size > 0 and (isinstance(value.flat[0], bytes) or are_numbered(value))


def numbered_rows(source: Any, numbers: np.ndarray) -> Rows:
    rows = np.empty((*numbers.shape, 2), object)
    rows[..., 0].fill(source)
    rows[..., 1] = numbers
    return rows


def are_numbered(rows: Rows) -> bool:
    return rows.size > 0 and hasattr(rows.flat[0], "columns")


def read_numbered(rows: Rows) -> tuple[Any, np.ndarray]:
    sources, numbers = rows.reshape(-1, 2).T
    if sources.tolist().count(sources[0]) < len(sources):
        raise ObservationError("Observations of different train batches cannot be joined.")
    return sources[0], numbers.astype(np.int64)


def runs_of_numbered(rows: Rows) -> list[tuple[Any, np.ndarray]]:
    """As `read_numbered`, for each stretch of rows that refer to one batch."""
    sources, numbers = rows.reshape(-1, 2).T
    numbers, found, start = numbers.astype(np.int64), [], 0
    for source, stretch in groupby(sources.tolist()):
        found.append((source, numbers[start : (start := start + len(list(stretch)))]))
    return found
