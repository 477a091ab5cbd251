"""The operations that choosing an action is written in, for the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .tensors import Segments


class NumpyOps:
    """`models.encoder.Ops` explains each."""

    count, arange, constant = staticmethod(len), staticmethod(np.arange), staticmethod(np.asarray)
    exp, log1p, cumsum = np.exp, np.log1p, staticmethod(np.cumsum)
    reshape, clip, where = staticmethod(np.reshape), staticmethod(np.clip), staticmethod(np.where)

    def cast(self, x: np.ndarray, dtype: str) -> np.ndarray:
        return x.astype(dtype, copy=False)

    def concat(self, parts: Sequence[np.ndarray], axis: int = 1) -> np.ndarray:
        return np.concatenate(parts, axis)

    def columns(self, x: np.ndarray, start: int, stop: int) -> np.ndarray:
        return x[:, start:stop]

    def gather(self, x: np.ndarray, index: np.ndarray) -> np.ndarray:
        return x.take(index, axis=0)

    def row_sum(self, x: np.ndarray) -> Any:
        return x.sum(axis=1, keepdims=True)

    def segments(self, lengths: np.ndarray, rows: Any = None) -> Segments:
        starts, owner = lengths.cumsum() - lengths, np.arange(len(lengths)).repeat(lengths)
        return Segments(lengths, starts, owner, np.arange(len(owner)) - starts[owner])

    def histogram(self, index: np.ndarray, size: int, values: Any = None) -> np.ndarray:
        return np.bincount(index, values, size).astype(np.float32)

    def greatest(self, x: np.ndarray, index: np.ndarray, size: int) -> np.ndarray:
        found = np.full(size, -np.inf, x.dtype)
        np.maximum.at(found, index, x)
        return found


NUMPY = NumpyOps()
