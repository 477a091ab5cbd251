"""A batch's columns as the tensors of any framework."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .layout import Layout
from .paths import Path
from .tables import SLOTS

#: A framework's tensor. It supports + - * / with its kind and with Python numbers, and > and <.
type Tensor = Any


@dataclass
class Segments:
    """Which rows belong to which list. All tensors are int64."""

    #: (lists,)
    lengths: Tensor
    #: (lists,): the number of each list's first row.
    starts: Tensor
    #: (rows,): each row's list, ascending.
    owner: Tensor
    #: (rows,): each row's place in its list.
    position: Tensor
    #: For a binding's own use.
    cache: dict[str, Any] = field(default_factory=dict)


class TensorColumns:
    """`ops` are those of the framework that `arrays` belong to."""

    def __init__(
        self, ops: Any, layout: Layout, arrays: Sequence[Tensor], forbidden: Tensor | None = None
    ) -> None:
        self.ops, self.layout, self.arrays = ops, layout, arrays
        #: As in a `RaggedBatch`.
        self.forbidden = forbidden
        self._segments: dict[Path, Segments] = {}

    def column(self, path: Path) -> Tensor:
        return self.arrays[self.layout.index[path]]

    def count(self, within: Path | None) -> Any:
        """The number of rows in the lists at `within`, or for None, of observations."""
        for number, column in enumerate(self.layout.columns):
            if column.within == within:
                return self.ops.count(self.arrays[number])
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
