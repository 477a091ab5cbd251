"""From columns to the padded tensors that stock RLlib gives a model."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from rllib_ext.errors import SpaceError
from rllib_ext.ragged import Layout
from rllib_ext.ragged.custom import Converted
from rllib_ext.ragged.leaves import Categories, Leaf
from rllib_ext.ragged.lists import Entities, ListNode
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import ROWS, Key, Path, column_name
from rllib_ext.ragged.records import Record

from .forward_pass import ForwardPass
from .ops import Tensor
from .weights import Weights

#: Makes a list from its padded values, its lengths and the length to which it is padded.
MakeList = Callable[[Any, Tensor, Any], Any]


def branch_starts(leaf: Categories) -> np.ndarray:
    """Where each branch starts in the leaf's one-hot code."""
    return np.asarray(leaf.counts.cumsum() - leaf.counts.ravel())


def _in_own_order(record: Record) -> Iterator[tuple[Key, Node]]:
    fields = record.children()
    keys = [key for key in record.declared if key in fields]
    return ((key, fields[key]) for key in dict.fromkeys([*keys, *fields]))


@dataclass
class Places:
    """Where the rows of one list go among the `count` padded ones, which have the axes `shape`."""

    #: None where there is no padding.
    index: Tensor | None
    count: Any
    shape: tuple[Any, ...]

    def pad(self, ops: Any, x: Tensor, item: tuple[int, ...]) -> Tensor:
        x = x if self.index is None else ops.spread(x, self.index, self.count)
        return ops.reshape(x, (*self.shape, *item))

    def of_rows(self, forward: ForwardPass, path: Path, longest: Any) -> "Places":
        """Those of the list at `path`, which lies within this one."""
        segments = forward.segments(path)
        owner = segments.owner
        owner = owner if self.index is None else forward.ops.gather(self.index, owner)
        return Places(
            owner * longest + segments.position, self.count * longest, (*self.shape, longest)
        )


class Padding:
    """Lays out the columns of `layout` as RLlib's preprocessors and models have them."""

    def __init__(self, layout: Layout, weights: Weights) -> None:
        self.layout, self._weights = layout, weights
        #: The first field that has no flat form, if any.
        self.unbounded: Path | None = None
        #: Where each column starts in a flat row of its list, and the size of each list's rows.
        self._offsets: dict[Path, int] = {}
        self._row_sizes: dict[Path, int] = {}
        self._leaves: dict[Path, Leaf] = {}
        #: For each column of categories, the names of two constants.
        self._branches: dict[Path, str] = {}
        self._starts: dict[Path, str] = {}
        #: Of one flat observation.
        self.size = self._measure(layout.root, (), 0)

    def _measure(self, node: Node, path: Path, offset: int) -> int:
        """Note where `node` lies if it starts at `offset`, and return where it ends."""
        self._offsets[path] = offset
        if isinstance(node, Leaf):
            self._leaves[path] = node
            if not isinstance(node, Categories):
                return offset + node.size
            self._branches[path] = self._weights.constant("branches", branch_starts(node), "int64")
            if node.starts.any():
                self._starts[path] = self._weights.constant("starts", node.starts, "int64")
            return offset + int(node.counts.sum())
        if isinstance(node, Entities) and node.limit is not None:
            self._row_sizes[path] = self._measure(node.row, (*path, ROWS), 0)
            return offset + 1 + node.limit * self._row_sizes[path]
        if self.unbounded is None and not isinstance(node, Record | Converted):
            self.unbounded = path
        for key, field in (
            _in_own_order(node) if isinstance(node, Record) else node.children().items()
        ):
            offset = self._measure(field, (*path, key), offset)
        return offset

    def flat(self, forward: ForwardPass) -> Tensor:
        """(batch, `size`) in float32, which ModelV2 calls `obs_flat`."""
        if self.unbounded is not None:
            raise SpaceError(
                f"There is no obs_flat, as {column_name(self.unbounded)} has no fixed size. Read "
                'input_dict["obs"], use an EntityEncoder, or declare the list as Repeated.'
            )
        ops: Any = forward.ops
        count, cells, values = forward.count(None), [], []
        row_starts: dict[Path | None, Tensor] = {None: ops.arange(count) * self.size}
        for column, array in zip(self.layout.columns, forward.arrays, strict=True):
            path, starts = column.path, row_starts[column.within] + self._offsets[column.path]
            if column.holds_lengths:
                segments = forward.segments(path)
                firsts = ops.gather(starts, segments.owner) + 1
                row_starts[path] = firsts + segments.position * self._row_sizes[path]
            if not column.size:
                continue
            if path in self._branches:
                within = self._codes(forward, path)
                array = within * 0 + 1
            else:
                within = ops.arange(column.size)
            cells.append(ops.reshape(ops.reshape(starts, (-1, 1)) + within, (-1,)))
            values.append(ops.cast(ops.reshape(array, (-1,)), "float32"))
        flat = ops.histogram(ops.concat(cells, 0), count * self.size, ops.concat(values, 0))
        return ops.reshape(flat, (-1, self.size))

    def _codes(self, forward: ForwardPass, path: Path) -> Tensor:
        """(rows, branches): where each category stands in the leaf's one-hot code."""
        ops = forward.ops
        categories = ops.reshape(forward.column(path), (-1, self._leaves[path].size))
        return ops.cast(categories, "int64") + ops.weight(self._branches[path])

    def nested(
        self, forward: ForwardPass, leading: tuple[Any, ...], one_hot: bool, make_list: MakeList
    ) -> Any:
        """Nested as the space is, under the axes `leading`.

        With `one_hot`, all is float32, as ModelV2 has it. Without, fields keep their own types.
        """
        ops: Any = forward.ops

        def build(node: Node, path: Path, places: Places) -> Any:
            if isinstance(node, Leaf):
                rows, shape = self._leaf(forward, path, one_hot)
                is_flat = one_hot and path[-1:] == (ROWS,)  # RLlib restores only a field's shape.
                return places.pad(ops, rows, (prod(shape),) if is_flat else shape)
            if isinstance(node, ListNode):
                lengths = forward.segments(path).lengths
                longest = getattr(node, "limit", None) or ops.longest(lengths)
                rows = build(node.row_node, (*path, ROWS), places.of_rows(forward, path, longest))
                lengths = ops.cast(lengths, "float32") if one_hot else lengths
                return make_list(rows, places.pad(ops, lengths, ()), longest)
            fields = {key: build(own, (*path, key), places) for key, own in node.children().items()}
            if isinstance(node, Converted):
                return fields["value"]
            if not isinstance(node, Record):
                return fields
            if node.form == "tuple":
                return (list if one_hot else tuple)(fields.values())
            pairs = [(node.own_keys.get(key, key), fields[key]) for key, _ in _in_own_order(node)]
            return (OrderedDict if one_hot else dict)(pairs)

        return build(self.layout.root, (), Places(None, forward.count(None), leading))

    def _leaf(self, forward: ForwardPass, path: Path, one_hot: bool) -> tuple[Tensor, Any]:
        """Its rows, and the shape of each."""
        ops, leaf, column = forward.ops, self._leaves[path], forward.column(path)
        if not isinstance(leaf, Categories):
            # RLlib leaves a lone Box its type, and torch takes float64 for float32.
            is_float = (
                one_hot and (path or leaf.kind == "flags")
            ) or leaf.stored_dtype == np.float64
            if not is_float and leaf.stored_dtype.kind == "u" and leaf.stored_dtype.itemsize > 1:
                column = ops.cast(column, "int64")  # torch can do little with such a type.
            return ops.cast(column, "float32") if is_float else column, leaf.shape
        if not one_hot:
            column = ops.cast(column, "int64")
            starts = self._starts.get(path)
            return column + ops.weight(starts) if starts else column, leaf.shape
        size, rows = int(leaf.counts.sum()), ops.count(column)
        cells = ops.reshape(ops.arange(rows) * size, (-1, 1)) + self._codes(forward, path)
        return ops.reshape(ops.histogram(ops.reshape(cells, (-1,)), rows * size), (-1, size)), (
            size,
        )
