"""The state of one forward pass."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Protocol

from rllib_ext.ragged import Layout
from rllib_ext.ragged.paths import Path
from rllib_ext.ragged.steps import StepLayout
from rllib_ext.ragged.tables import SLOTS

from .ops import Ops, Segments, Tensor


class ForwardPass:
    """A batch's columns as tensors, and what has been worked out from them so far."""

    def __init__(
        self, ops: Ops, layout: Layout, arrays: Sequence[Tensor], forbidden: Tensor | None = None
    ) -> None:
        self.ops, self.layout, self.arrays = ops, layout, arrays
        #: As in a `RaggedBatch`.
        self.forbidden = forbidden
        #: The encoded rows of each list.
        self.rows: dict[Path, Tensor] = {}
        self._segments: dict[Path, Segments] = {}
        #: With a history: how many earlier observations each has, and the pass of all those.
        self.past: tuple[Tensor, ForwardPass] | None = None
        #: The parts of the last action and then the last reward, where the model sees them.
        self.previous: Sequence[Tensor] = ()

    @staticmethod
    def of_steps(
        ops: Ops, steps: StepLayout, arrays: Sequence[Tensor], forbidden: Tensor | None = None
    ) -> "ForwardPass":
        """From a tensor for each column of `steps`."""
        newest, past, previous = steps.split(arrays)
        forward = ForwardPass(ops, steps.newest, newest, forbidden)
        forward.past = (past[0], ForwardPass(ops, steps.newest, past[1:])) if past else None
        forward.previous = previous
        return forward

    def with_ops(self, ops: Ops) -> "ForwardPass":
        """The same pass, for a part of the model that holds other weights."""
        other = copy(self)
        other.ops = ops
        return other

    def column(self, path: Path) -> Tensor:
        return self.arrays[self.layout.index[path]]

    def count(self, within: Path | None) -> Any:
        """The number of rows in the lists at `within`, or for None, of observations."""
        for column, array in zip(self.layout.columns, self.arrays, strict=True):
            if column.within == within:
                return self.ops.count(array)
        return None

    def segments(self, path: Path) -> Segments:
        if path not in self._segments:
            lengths = self.ops.cast(self.column(path), "int64")
            self._segments[path] = self.ops.segments(lengths, self.count(path))
        return self._segments[path]

    def slots(self, path: Path) -> Tensor:
        """The number by which the environment knows each row of a list."""
        if (*path, SLOTS) in self.layout.index:
            return self.ops.cast(self.column((*path, SLOTS)), "int64")
        return self.segments(path).position


class Field(Protocol):
    """Encodes one part of the space as `width` numbers for each row of the enclosing list."""

    width: int

    def __call__(self, forward: ForwardPass) -> Tensor: ...
