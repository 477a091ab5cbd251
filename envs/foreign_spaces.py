"""Gymnasium's spaces from those of other libraries."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces


def gymnasium_space(space: Any) -> Space[Any]:
    """From one of Gym, gymnax or JaxMARL, which have the same attributes."""
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if (counts := getattr(space, "nvec", getattr(space, "num_categories", None))) is not None:
        return spaces.MultiDiscrete(np.asarray(counts))
    if not hasattr(space, "spaces"):
        shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
        return array_space(shape, space.dtype, space.low, space.high)
    if isinstance(space.spaces, dict):
        return spaces.Dict({key: gymnasium_space(value) for key, value in space.spaces.items()})
    return spaces.Tuple(map(gymnasium_space, space.spaces))


def array_space(
    shape: tuple[int, ...], dtype: Any, low: Any = None, high: Any = None
) -> Space[Any]:
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return spaces.MultiBinary(list(shape)) if shape else spaces.Box(0, 1, (), np.int8)
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = (
        np.broadcast_to(np.asarray(limit if bound is None else bound), shape).astype(dtype)
        for bound, limit in zip((low, high), limits, strict=True)
    )
    return spaces.Box(low, high, shape, dtype.type)
