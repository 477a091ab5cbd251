"""From padded tensors back to columns."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

from rllib_ext.errors import ObservationError, SpaceError
from rllib_ext.ragged import Layout
from rllib_ext.ragged.custom import Converted
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Categories, Leaf
from rllib_ext.ragged.lists import ListNode
from rllib_ext.ragged.node import Node, brief
from rllib_ext.ragged.paths import ROWS, Key, Path, column_name
from rllib_ext.ragged.records import Record
from rllib_ext.ragged.tables import SLOTS, Table

from .forward_pass import ForwardPass
from .ops import Tensor, TensorOps
from .padding import branch_starts


def unpad(ops: TensorOps, layout: Layout, value: Any) -> tuple[ForwardPass, tuple[Any, ...]]:
    """The columns of what `Padding.nested` or RLlib gives, and the axes before each observation."""
    leading: list[tuple[Any, ...]] = []

    def columns(node: Node, path: Path, value: Any, rows: Tensor | None) -> Iterator[Tensor]:
        """`rows` are those that are present among the padded."""

        def present(given: Any, shape: tuple[int, ...]) -> Tensor:
            tensor = ops.tensor(given)
            axes = len(tensor.shape) - len(shape)
            is_flat = path[-1:] == (ROWS,) and tensor.shape[-1] == prod(shape)
            if not is_flat and (axes < 1 or tuple(tensor.shape[axes:]) != shape):
                raise ObservationError(
                    f"{column_name(path)}: expected a batch of the shape {shape}, got "
                    f"{tuple(tensor.shape)}."
                )
            leading.append(tuple(tensor.shape[:axes]))
            tensor = ops.reshape(tensor, (-1, *shape)) if 0 not in shape else tensor
            return tensor if rows is None or 0 in shape else ops.gather(tensor, rows)

        if isinstance(node, ListNode):
            if not hasattr(value, "lengths"):
                raise ObservationError(
                    f"{column_name(path)}: expected RepeatedValues, got {brief(value)}."
                )
            lengths = ops.cast(present(value.lengths, ()), "int64")
            yield lengths
            segments = ops.segments(lengths, None)
            owners = segments.owner if rows is None else ops.gather(rows, segments.owner)
            inner = owners * value.max_len + segments.position
            yield from columns(node.row_node, (*path, ROWS), value.values, inner)
        elif isinstance(node, Categories) and ops.is_float(ops.tensor(value)):
            codes = present(value, (int(node.counts.sum()),))
            branches = zip(branch_starts(node).tolist(), node.counts.ravel().tolist(), strict=True)
            indices = [ops.argmax(ops.columns(codes, start, start + n)) for start, n in branches]
            yield ops.reshape(ops.concat(indices), (-1, *node.shape))
        elif isinstance(node, Categories) and node.starts.any():
            yield ops.cast(present(value, node.shape), "int64") - ops.tensor(node.starts)
        elif isinstance(node, Leaf):
            yield present(value, node.shape)
        else:
            for key, field in node.children().items():
                yield from columns(field, (*path, key), _member(node, path, value, key), rows)

    arrays = list(columns(layout.root, (), value, None))
    return ForwardPass(ops, layout, arrays), leading[0]


def _member(node: Node, path: Path, value: Any, key: Key) -> Any:
    if isinstance(node, Converted):
        return value
    own = node.own_keys[key] if isinstance(node, Record) else key
    is_there = own in value if isinstance(value, Mapping) else isinstance(value, list | tuple)
    if not is_there:
        raise ObservationError(
            f"{column_name(path)}: expected the field {key!r} in {brief(value)}."
        )
    return value[own]


def as_layout(source: ForwardPass, layout: Layout, ops: TensorOps) -> ForwardPass:
    """A new pass for `layout`, which may ignore more fields, or read more arrays as tables."""
    forward = ForwardPass(ops, layout, _arrays(source, layout, ops), source.forbidden)
    forward.decided = source.decided
    if source.layout.columns == layout.columns:
        forward.first_layer, forward.pooled = source.first_layer, source.pooled
    if source.past:
        forward.past = source.past[0], as_layout(source.past[1], layout, ops)
    return forward


def _arrays(source: ForwardPass, layout: Layout, ops: TensorOps) -> Sequence[Tensor]:
    if source.layout.columns == layout.columns:
        return source.arrays
    arrays: dict[Path, Tensor] = {}
    for path, node in walk(layout.root):
        if isinstance(node, Table) and (*path, SLOTS) not in source.layout.index:
            arrays |= _table(source, path, node, ops)
    for column in layout.columns:
        if column.path not in arrays:
            arrays[column.path] = _column(source, column.path, column.shape)
    return [arrays[column.path] for column in layout.columns]


def _column(source: ForwardPass, path: Path, shape: tuple[int, ...]) -> Tensor:
    index = source.layout.index.get(path)
    if index is None or source.layout.columns[index].shape != shape:
        raise SpaceError(
            f"The encoder reads {column_name(path)} of the shape {shape}, which these observations "
            "lack. Give it their space, and the options 'ignore' and 'tables' that configure has."
        )
    return source.arrays[index]


def _table(source: ForwardPass, path: Path, table: Table, ops: TensorOps) -> dict[Path, Tensor]:
    paths = [(*path[:-1], key) for key in table.keys] or [path]
    whole = [
        _column(source, own, leaf.shape) for own, leaf in zip(paths, table.arrays, strict=True)
    ]
    rows = [
        ops.reshape(array, (-1, *leaf.shape[1:]))
        for array, leaf in zip(whole, table.arrays, strict=True)
    ]
    if table.present_in is None:
        places = ops.arange(ops.count(rows[0]))
    else:
        marks = rows[table.present_in]
        marks = marks if table.present_column is None else marks[:, table.present_column]
        places = ops.nonzero(ops.reshape(marks, (-1,)))
    lengths = ops.histogram(places // table.capacity, ops.count(whole[0]))
    columns = {path: ops.cast(lengths, "int64"), (*path, SLOTS): places % table.capacity}
    for index, (array, leaf) in enumerate(zip(rows, table.arrays, strict=True)):
        values = ops.gather(array, places)
        if isinstance(leaf, Categories) and leaf.starts.any():  # Rows count from the lowest start.
            shifts = ops.tensor(leaf.starts - leaf.row().starts)
            values = ops.cast(values, "int64") + ops.gather(shifts, columns[(*path, SLOTS)])
        columns[(*path, ROWS, *table.keys[index : index + 1])] = values
    return columns
