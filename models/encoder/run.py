"""The state of one forward pass."""

from collections.abc import Sequence
from typing import Any, Protocol

from rllib_ext.ragged import Layout
from rllib_ext.ragged.paths import Path
from rllib_ext.ragged.tables import SLOTS

from .ops import Ops, Segments, Tensor


class Run:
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

    def __call__(self, run: Run) -> Tensor: ...
