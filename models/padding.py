"""RLlib's padded form of an observation, which its own sampler gives to ModelV2 models."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rllib_ext.errors import SpaceError
from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.ragged.leaves import Categories, Leaf, Numbers
from rllib_ext.ragged.lists import Entities
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import ROWS, Path, column_name
from rllib_ext.ragged.records import Record

from .encoder import Tensor


class Padder:
    """Writes what RLlib's preprocessors would, from a checked batch."""

    def __init__(self, space: Any) -> None:
        self.layout = Layout(space)
        #: Where each column starts in a row of its list, and the size of each list's rows.
        self._offsets: dict[Path, int] = {}
        self._row_sizes: dict[Path, int] = {}
        self._leaves: dict[Path, Leaf] = {}
        self.size = self._measure(self.layout.root, space, (), 0)

    def _measure(self, node: Node, space: Any, path: Path, offset: int) -> int:
        """Note where `node` lies if it starts at `offset`, and return where it ends."""
        self._offsets[path] = offset
        if isinstance(node, Record):
            for key in space.keys() if node.form == "dict" else node.keys:
                offset = self._measure(node.children()[key], space[key], (*path, key), offset)
            return offset
        if isinstance(node, Entities) and node.limit is not None:
            self._row_sizes[path] = self._measure(node.row, space.child_space, (*path, ROWS), 0)
            return offset + 1 + node.limit * self._row_sizes[path]
        if not isinstance(node, Leaf) or node.shape == (210, 160, 3) or (path and _too_fine(node)):
            raise SpaceError(
                f"RLlib's own sampler would damage {column_name(path)}, a {space}. "
                "Leave custom_model unset and call rllib_ext.configure."
            )
        self._leaves[path] = node
        return offset + (int(node.counts.sum()) if isinstance(node, Categories) else node.size)

    def pad(self, batch: RaggedBatch) -> np.ndarray:
        """One flat vector for each observation; a lone Box or MultiBinary stays as it is."""
        if () in self._leaves and not isinstance(self._leaves[()], Categories):
            return batch.arrays[0]
        flat = np.zeros(len(batch) * self.size, np.float32)
        row_starts: dict[Path | None, np.ndarray] = {None: np.arange(len(batch)) * self.size}
        for column, array in zip(batch.columns, batch.arrays, strict=True):
            starts = row_starts[column.within] + self._offsets[column.path]
            leaf = self._leaves.get(column.path)
            if leaf is None:
                flat[starts] = array
                places = np.arange(array.sum()) - np.repeat(array.cumsum() - array, array)
                row_size = self._row_sizes[column.path]
                row_starts[column.path] = np.repeat(starts + 1, array) + places * row_size
                continue
            values = array.reshape(len(array), leaf.size)
            if isinstance(leaf, Categories):
                flat[starts[:, None] + _branch_starts(leaf) + values] = 1.0
            else:
                flat[starts[:, None] + np.arange(leaf.size)] = values
        return flat.reshape(len(batch), self.size)


def _too_fine(leaf: Leaf) -> bool:
    """Whether float32 cannot tell apart the values within a Box's bounds."""
    if not isinstance(leaf, Numbers) or np.can_cast(leaf.stored_dtype, np.float32):
        return False
    low, high = (bound[leaf.bounded].astype(np.float64) for bound in (leaf.low, leaf.high))
    return bool(((high > low) & (np.maximum(-low, high) > 2**16 * (high - low))).any())


def _branch_starts(leaf: Categories) -> np.ndarray:
    return np.asarray(leaf.counts.cumsum() - leaf.counts.ravel())


def unpad(ops: Any, node: Node, value: Any, rows: Tensor | None = None) -> Iterator[Tensor]:
    """A layout's columns, from `input_dict["obs"]`. `rows` are those present among the padded."""

    def present(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        tensor = ops.reshape(tensor, (-1, *shape))
        return tensor if rows is None else ops.gather(tensor, rows)

    if isinstance(node, Record):
        for key, field in node.children().items():
            yield from unpad(ops, field, value[key], rows)
    elif isinstance(node, Entities):
        lengths = ops.cast(present(value.lengths, ()), "int64")
        yield lengths
        segments = ops.segments(lengths, None)
        owners = segments.owner if rows is None else ops.gather(rows, segments.owner)
        yield from unpad(ops, node.row, value.values, owners * value.max_len + segments.position)
    elif isinstance(node, Categories):
        codes = present(value, (int(node.counts.sum()),))
        branches = zip(_branch_starts(node).tolist(), node.counts.ravel().tolist(), strict=True)
        indices = [ops.argmax(ops.columns(codes, start, start + n)) for start, n in branches]
        yield ops.reshape(ops.concat(indices), (-1, *node.shape))
    else:
        assert isinstance(node, Leaf)
        yield present(value, node.shape) if node.size else value
