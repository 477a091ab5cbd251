"""From the columns of a node to one nested Arrow array, under the fields' own names."""

from collections.abc import Iterator
from functools import singledispatch

import numpy as np
import pyarrow as pa

from rllib_ext.ragged.action_nodes import Reread
from rllib_ext.ragged.composites import Alternatives, Network
from rllib_ext.ragged.custom import Converted
from rllib_ext.ragged.leaves import Leaf
from rllib_ext.ragged.lists import Characters, Entities
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import Key
from rllib_ext.ragged.records import Record
from rllib_ext.ragged.tables import Table

from .arrays import Array, lists, nested_lists, offsets, open_struct, spread, struct


@singledispatch
def to_arrow(node: Node, columns: Iterator[np.ndarray], count: int) -> Array:
    """Take the node's columns from `columns`, as `Node.unpack` does, and make `count` values."""
    raise NotImplementedError(node.kind)


@to_arrow.register(Leaf)
def _leaf(node: Leaf, columns: Iterator[np.ndarray], count: int) -> Array:
    return nested_lists(node.widen(next(columns)))


@to_arrow.register(Converted)
def _converted(node: Converted, columns: Iterator[np.ndarray], count: int) -> Array:
    return to_arrow(node.standard, columns, count)


@to_arrow.register(Reread)
def _reread(node: Reread, columns: Iterator[np.ndarray], count: int) -> Array:
    return to_arrow(node.leaf, columns, count)


@to_arrow.register(Record)
def _record(node: Record, columns: Iterator[np.ndarray], count: int) -> Array:
    fields: dict[Key, Array] = {}
    for name, field in node.children().items():
        if isinstance(field, Table) and field.keys:
            padded = map(nested_lists, field.unpack_arrays(columns, count))
            fields.update(zip(field.keys, padded, strict=True))
        else:
            fields[name] = to_arrow(field, columns, count)
    return struct({key: fields[key] for key in node.keys if key in fields}, count)


@to_arrow.register(Table)
def _table(node: Table, columns: Iterator[np.ndarray], count: int) -> Array:
    """Padded as in the environment, so that a policy with other options can read it."""
    return nested_lists(node.unpack_arrays(columns, count)[0])


@to_arrow.register(Entities)
def _entities(node: Entities, columns: Iterator[np.ndarray], count: int) -> Array:
    lengths = next(columns)
    return lists(lengths, to_arrow(node.row, columns, int(lengths.sum())))


@to_arrow.register(Characters)
def _characters(node: Characters, columns: Iterator[np.ndarray], count: int) -> Array:
    lengths = next(columns)
    data = np.frombuffer(node.joined(next(columns)).encode(), np.uint8)
    # In UTF-8, only the bytes that go on a character start with the bits 10.
    starts = np.append(np.flatnonzero(data >> 6 != 2), len(data))
    edges = offsets(np.diff(starts[offsets(lengths).to_numpy()]))
    return pa.StringArray.from_buffers(count, edges.buffers()[1], pa.py_buffer(data))


@to_arrow.register(Network)
def _network(node: Network, columns: Iterator[np.ndarray], count: int) -> Array:
    """With the fields of a `GraphInstance`."""
    nodes, edges = (to_arrow(own, columns, count) for own in node.children().values())
    parts = open_struct(edges.values).items()
    of_edges = {name: pa.ListArray.from_arrays(edges.offsets, own) for name, own in parts}
    return struct({"nodes": nodes, **of_edges}, count)


@to_arrow.register(Alternatives)
def _alternatives(node: Alternatives, columns: Iterator[np.ndarray], count: int) -> Array:
    """A field for each option, which is null unless it is chosen."""
    fields = {}
    for number, option in enumerate(node.options):
        is_chosen = next(columns) > 0
        fields[number] = spread(to_arrow(option, columns, int(is_chosen.sum())), is_chosen)
    return struct(fields, count)
