"""Binds `Ops` by a graph in which every list is padded, for runtimes that lack ragged operators.

The graph has no loop, no scatter, no float64, and no shape that depends on values. Each agent has
equally many rows of every list. A row of padding is computed like any other, and then left out
wherever rows are combined: its `owner` is -1, and its `position` lies beyond every list.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from ..encoder import Segments
from .onnx_ops import OnnxOps, Read, Value

#: No row has this number. Sums with it still fit the 32 bits in which Unity holds integers.
NOWHERE = 2**30


@dataclass(frozen=True, eq=False)
class _Cells(Value):
    """The size of a table that has `each` cells for each of its `rows`."""

    rows: Value
    each: int


class _Count(Value):
    """Callers size a histogram as a count times a number, which tells how to split its work."""

    def __mul__(self, other: Any) -> Value:
        product = super().__mul__(other)
        if isinstance(other, Value):
            return product
        return _Cells(self.graph, product.name, product.dtype, self, int(other))


@dataclass(frozen=True, eq=False)
class _Stack(Value):
    """The rows of several tensors, which so are no longer in the order of the agents."""

    parts: Sequence[Value]


class PaddedOps(OnnxOps):
    """`batch` names any input, and `widest` is the most rows of a list that is given no size."""

    opset = 15

    def __init__(
        self,
        weights: Mapping[str, Read],
        constants: Mapping[str, np.ndarray],
        batch: str,
        widest: int,
    ) -> None:
        super().__init__(weights, constants, one_thread=False)
        self.agents, self._widest = self.count(Value(self, batch, "float32")), widest

    def lift(self, value: Any, dtype: str = "int64") -> Value:
        return super().lift(value, _narrow(dtype))

    def cast(self, x: Value, dtype: str) -> Value:
        return super().cast(x, _narrow(dtype))

    def count(self, x: Value) -> Value:
        return self.as_count(super().count(x))

    def as_count(self, number: Value) -> Value:
        """A scalar, as `count` would have given it."""
        return _Count(self, number.name, number.dtype)

    def concat(self, parts: Sequence[Value], axis: int = 1) -> Value:
        if len(parts) == 1:
            return parts[0]
        joined = super().concat(parts, axis)
        return joined if axis else _Stack(self, joined.name, joined.dtype, parts)

    def clip(self, x: Value, low: Any, high: Any) -> Value:
        for operator, bound in (("Max", low), ("Min", high)):
            x = x if bound is None else self.node(operator, x, self.lift(bound, x.dtype))
        return x

    def gather(self, x: Value, index: Value) -> Value:
        """Padding reads some row that exists."""
        return super().gather(x, self.clip(index, 0, self.count(x) - 1))

    def linear(
        self, x: Value, weight: Value, bias: Value | None = None, transposed: bool = False
    ) -> Value:
        product = self.node("MatMul", x, self.transpose(weight, (1, 0)) if transposed else weight)
        return product if bias is None else product + bias

    def layer_norm(self, x: Value, gain: Value, bias: Value, epsilon: float = 1e-5) -> Value:
        centred = x - self.node("ReduceMean", x, axes=[1])
        variance = self.node("ReduceMean", centred * centred, axes=[1])
        return centred / self.node("Sqrt", variance + epsilon) * gain + bias

    def segments(self, lengths: Value, rows: Any) -> Segments:
        lists = self.count(lengths)
        most = self.lift(self._widest) if rows is None else rows / lists
        numbers, places = self.arange(lists), self.arange(most)
        present = places < self.reshape(lengths, (-1, 1))
        owner = self.where(present, self.reshape(numbers, (-1, 1)), -1)
        position = self.where(present, places, NOWHERE)
        owner, position = (self.reshape(own, (-1,)) for own in (owner, position))
        cache = {"shape": (lists, most), "present": present}
        return Segments(lengths, numbers * most, owner, position, cache)

    def histogram(self, index: Value, size: Any, values: Value | None = None) -> Value:
        assert isinstance(size, _Cells), "A histogram's size must be a count times a number."
        cells = self.reshape(self.arange(size), (-1, 1, size.each))
        hits = self.node("Equal", self.reshape(index, (size.rows, -1, 1)), cells, dtype="bool")
        added = self.reshape(values, (size.rows, -1, 1)) if values else self.lift(1.0, "float32")
        return self.reshape(self.row_sum(self.where(hits, added, 0.0)), (-1,))

    def segment_sum(self, x: Value, owner: Value, count: Any) -> Value:
        if isinstance(x, _Stack) and isinstance(owner, _Stack):
            pairs = zip(x.parts, owner.parts, strict=True)
            return reduce(add, [self.segment_sum(*pair, count) for pair in pairs])
        targets = self.reshape(self.arange(count), (self.agents, -1, 1))
        hits = self.node("Equal", targets, self.reshape(owner, (self.agents, 1, -1)), dtype="bool")
        rows = self.reshape(x, (self.agents, self.count(x) / self.agents, -1))
        return self.reshape(self.node("MatMul", self.cast(hits, "float32"), rows), (count, -1))

    def _by_list(self, x: Value, segments: Segments) -> Value:
        """(lists, most, width), with zeros for padding."""
        shape, present = segments.cache["shape"], segments.cache["present"]
        return self.where(self.reshape(present, (*shape, 1)), self.reshape(x, (*shape, -1)), 0.0)

    def pool(self, x: Value, segments: Segments) -> tuple[Value, Value]:
        rows = self._by_list(x, segments)
        maximum = self.node("ReduceMax", rows, axes=[1], keepdims=0)
        return maximum, self.node("ReduceSum", rows, self.lift([1]), keepdims=0)

    def attend(self, qkv: Value, segments: Segments, heads: int, width: int) -> Value:
        rows = self.reshape(self._by_list(qkv, segments), (-1, 3 * width))
        most, present = segments.cache["shape"][1], segments.cache["present"]
        return self._attend_padded(rows, present, most, heads, width)


def _narrow(dtype: str) -> str:
    return "float32" if dtype == "float64" else dtype
