"""Nodes that only actions have."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .leaves import Leaf
from .lists import Entities
from .node import Column, Node
from .paths import Path


@dataclass(frozen=True, eq=False)
class PerRow(Entities, kind="per_row"):
    """A `ForEach` over the list `target`."""

    target: str = ""


@dataclass(frozen=True, eq=False)
class Reread(Node, kind="reread"):
    """An array that the environment takes as `leaf`, and a policy chooses as `reading`.

    That is a `PerRow` over the array's first axis, or a tuple of its numbers.
    """

    leaf: Leaf
    reading: Node

    def columns(self, path: Path, within: Path | None) -> Iterator[Column]:
        return self.leaf.columns(path, within)

    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        self.leaf.pack(values, out)

    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        return self.leaf.unpack(arrays, count)
