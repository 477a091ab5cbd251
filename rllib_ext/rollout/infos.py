"""Copies of infos, since an environment may refill the ones that it returned."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from .records import objects

_SCALARS = frozenset(
    {bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64}
)
#: Deeper values stay shared, so that one that holds itself ends.
_MAX_DEPTH = 32


def copied_infos(infos: Sequence[Any]) -> np.ndarray:
    return objects([copied(info) if info else {} for info in infos])


def copied_info(info: Any) -> Any:
    return copied(info) if info else {}


def copied(value: Any, depth: int = 0) -> Any:
    """Of containers, arrays and plain records. Other objects, such as a simulator, are shared."""
    if type(value) in _SCALARS or depth > _MAX_DEPTH:
        return value
    depth += 1
    if type(value) is dict:
        return {k: v if type(v) in _SCALARS else copied(v, depth) for k, v in value.items()}
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)(copied(item, depth) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(copied(item, depth) for item in value)
    if isinstance(value, set | bytearray):
        return value.copy()
    own: Any
    if isinstance(value, dict | list | deque | np.ndarray):
        own = copy.copy(value)
        places = np.ndindex(own.shape) if isinstance(own, np.ndarray) else range(len(own))
        for key in value if isinstance(value, dict) else places:
            own[key] = copied(own[key], depth)
        return own
    if isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        own = copy.copy(value)
        for name in getattr(value, "__dataclass_fields__", None) or vars(value):
            object.__setattr__(own, name, copied(getattr(value, name), depth))
        return own
    return value
