"""Nodes that fill one column: numbers, categories and flags."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from .node import MAX_LIST_LENGTH, BadValue, Column, Node, brief, list_lengths, split
from .paths import Path

_NUMERIC_KINDS = "biuf"
#: A range this wide is some integer or float type's limit, not a fact about the values.
_NOMINAL_SPAN = 2**31 - 1
_FEW = 16


def _stacked(values: Sequence[Any]) -> np.ndarray:
    """`np.array(values)`, which takes twice as long for many small arrays."""
    first = values[0]
    if len(values) > _FEW and type(first) is np.ndarray and first.ndim:
        with suppress(ValueError, TypeError):
            if len(set(map(len, values))) == 1:
                return np.asarray(np.concatenate(values)).reshape(len(values), *first.shape)
    return np.array(values)


class Leaf(Node):
    """An array of a fixed shape."""

    shape: tuple[int, ...]

    @property
    @abstractmethod
    def stored_dtype(self) -> np.dtype[Any]: ...

    @abstractmethod
    def narrow(self, array: np.ndarray) -> np.ndarray:
        """Check the values of `array`, shaped (n, *shape), and convert them to the column."""

    @abstractmethod
    def row(self) -> "Leaf":
        """The leaf that any one slice along the first axis fits."""

    def widen(self, column: np.ndarray) -> np.ndarray:
        """The values that `column` was made from, in a new array."""
        return column.copy()

    @property
    def size(self) -> int:
        return prod(self.shape)

    def columns(self, path: Path, within: Path | None) -> Iterator[Column]:
        yield Column(path, self.stored_dtype, self.shape, within)

    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        out.append(self.narrow(self.stack(values)))

    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        values = self.widen(next(arrays))
        return [values[index, ...] for index in range(count)]

    def stack(self, values: Sequence[Any]) -> np.ndarray:
        """`values` in one new numeric array, shaped (n, *shape)."""
        if not len(values):
            return np.zeros((0, *self.shape), self.stored_dtype)
        with suppress(ValueError, TypeError):
            array = _stacked(values)
            if array.shape[1:] == self.shape and array.dtype.kind in _NUMERIC_KINDS:
                return array
        return np.stack([self._one_array(index, value) for index, value in enumerate(values)])

    def _one_array(self, index: int, value: Any) -> np.ndarray:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):
            array = np.asarray(None)
        if array.dtype.kind not in _NUMERIC_KINDS:
            raise BadValue(index, f"expected numbers for {self}, got {brief(value)}")
        if array.shape != self.shape and {array.shape, self.shape} != {(), (1,)}:
            raise BadValue(index, f"expected shape {self.shape} for {self}, got {array.shape}")
        return array.reshape(self.shape)

    def pack_lists(self, lists: Sequence[Any], out: list[np.ndarray]) -> np.ndarray:
        rows = self._join_arrays(lists)
        if rows is None:
            return super().pack_lists(lists, out)
        lengths = list_lengths(lists, checked=True)
        try:
            out.append(self.narrow(rows))
        except BadValue as fault:
            raise fault.in_lists(lengths) from None
        return lengths

    def _join_arrays(self, lists: Sequence[Any]) -> np.ndarray | None:
        """Join lists that come as arrays, with no work for each row. None if they do not."""
        if len(lists) and hasattr(lists[0], "__dlpack__") and len(set(map(type, lists))) == 1:
            with suppress(ValueError, TypeError):
                # An empty list often has the wrong shape and dtype: `np.array([])`.
                rows = np.concatenate([rows for rows in lists if len(rows)])
                if rows.shape[1:] == self.shape and rows.dtype.kind in _NUMERIC_KINDS:
                    return rows
        return None

    def unpack_stacks(self, arrays: Iterator[np.ndarray], lengths: np.ndarray) -> list[Any]:
        return split(self.widen(next(arrays)), lengths)

    def require(self, good: np.ndarray, array: np.ndarray) -> None:
        """Raise for the first value of `array` that is not `good`."""
        if not good.all():
            index, *place = np.argwhere(~good)[0].tolist()
            raise BadValue(index, f"{array[(index, *place)]} is not in {self}", place)


@dataclass(frozen=True, eq=False)
class Numbers(Leaf, kind="numbers"):
    """A `Box`. Values outside its bounds pass, as real environments give them."""

    shape: tuple[int, ...]
    dtype: str
    low: np.ndarray
    high: np.ndarray

    def __str__(self) -> str:
        low, high = (self.low.min(), self.high.max()) if self.size else (0, 0)
        return f"Box({low}, {high}, {self.shape}, {self.dtype})"

    @cached_property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @cached_property
    def bounded(self) -> np.ndarray:
        """Where the bounds say something: they are neither infinite nor only a dtype's limits."""
        low, high = self.low.astype(np.float64), self.high.astype(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            bounded = high - low < _NOMINAL_SPAN
        dtype = self.stored_dtype
        if dtype.itemsize > 1:
            most = float(np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(dtype).max)
            bounded &= (high < most) & (low > -most)
        return np.asarray(bounded)

    @cached_property
    def effective_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """In float64. Where the bounds say nothing, both are the allowed value nearest to 0."""
        low, high = self.low.astype(np.float64), self.high.astype(np.float64)
        nearest_zero = np.clip(0.0, low, high)
        return np.where(self.bounded, low, nearest_zero), np.where(self.bounded, high, nearest_zero)

    def narrow(self, array: np.ndarray) -> np.ndarray:
        column = array
        if array.dtype != self.stored_dtype:
            with np.errstate(over="ignore", invalid="ignore"):
                column = array.astype(self.stored_dtype)
            if column.dtype.kind != "f":
                self.require(column == array, array)
        if column.dtype.kind == "f" and not np.isfinite(column).all():
            is_bound = (column == self.low) | (column == self.high)
            self.require(np.isfinite(column) | (is_bound & np.isinf(array)), array)
        return column

    def row(self) -> "Numbers":
        low, high = np.asarray(self.low.min(axis=0)), np.asarray(self.high.max(axis=0))
        return Numbers(self.shape[1:], self.dtype, low, high)


@dataclass(frozen=True, eq=False)
class Categories(Leaf, kind="categories"):
    """A `Discrete` or a `MultiDiscrete`. Its column counts from 0, whatever `starts` is."""

    shape: tuple[int, ...]
    dtype: str
    counts: np.ndarray
    starts: np.ndarray

    def __str__(self) -> str:
        name = "MultiDiscrete" if self.shape else "Discrete"
        start = f", start={brief(self.starts.tolist())}" if self.starts.any() else ""
        return f"{name}({brief(self.counts.tolist())}{start})"

    @cached_property
    def stored_dtype(self) -> np.dtype[Any]:
        most = self.counts.max(initial=1) - 1
        return next(np.dtype(t) for t in (np.uint8, np.int32, np.int64) if most <= np.iinfo(t).max)

    @cached_property
    def valid_bytes(self) -> bytes | None:
        """Every valid value, if each is one byte that the column holds unchanged."""
        fits = not self.shape and self.starts == 0 and self.counts <= 256
        return bytes(range(int(self.counts))) if fits else None

    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        if self.valid_bytes and isinstance(values, list):
            # Several times quicker than numpy, and as strict: it takes integers only.
            with suppress(ValueError, TypeError):
                packed = bytearray(values)
                if not packed.translate(None, self.valid_bytes):
                    out.append(np.frombuffer(packed, np.uint8))
                    return
        super().pack(values, out)

    def narrow(self, array: np.ndarray) -> np.ndarray:
        good = (array >= self.starts) & (array < self.starts + self.counts)
        if array.dtype.kind == "f":
            good &= array == np.floor(array)
        self.require(good, array)
        return np.asarray(array.astype(np.int64) - self.starts, self.stored_dtype)

    def widen(self, column: np.ndarray) -> np.ndarray:
        return np.asarray(column + self.starts, self.dtype)

    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        if self.shape:
            return super().unpack(arrays, count)
        return list(self.widen(next(arrays)).tolist())

    def row(self) -> "Categories":
        starts = np.asarray(self.starts.min(axis=0))
        counts = np.asarray((self.starts + self.counts).max(axis=0) - starts)
        return Categories(self.shape[1:], self.dtype, counts, starts)


@dataclass(frozen=True, eq=False)
class Selection(Categories, kind="selection"):
    """A `Select`."""

    #: The name of its list, or those of several.
    target: str | tuple[str, ...]

    @property
    def is_bounded(self) -> bool:
        """Whether it has an `n`."""
        return bool(self.counts < MAX_LIST_LENGTH)

    def __str__(self) -> str:
        return super().__str__() if self.is_bounded else "Select"


@dataclass(frozen=True, eq=False)
class Flags(Leaf, kind="flags"):
    """A `MultiBinary`."""

    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"MultiBinary({list(self.shape)})"

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int8)

    def narrow(self, array: np.ndarray) -> np.ndarray:
        if array.dtype != bool:
            self.require((array == 0) | (array == 1), array)
        return array.astype(np.int8, copy=False)

    def row(self) -> "Flags":
        return Flags(self.shape[1:])
