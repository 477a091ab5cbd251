"""From a nested Arrow array to the columns of a node, as strictly as `Node.pack` checks values."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import singledispatch

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rllib_ext.errors import suggestion
from rllib_ext.ragged.action_nodes import Reread
from rllib_ext.ragged.composites import Alternatives, Network
from rllib_ext.ragged.custom import Converted
from rllib_ext.ragged.leaves import Leaf
from rllib_ext.ragged.lists import Characters, Entities
from rllib_ext.ragged.node import LENGTH_DTYPE, BadValue, Node, lengths_column
from rllib_ext.ragged.paths import Key
from rllib_ext.ragged.records import Record
from rllib_ext.ragged.tables import Table

from .arrays import (
    Array,
    holds_lists,
    misfit,
    numbers,
    open_lists,
    open_struct,
    plain,
    require_values,
    struct,
)


def from_arrow(node: Node, array: Array) -> list[np.ndarray]:
    """Raises `BadValue`. Fields that `node` does not read are passed over."""
    if not len(array):  # Lists that are all empty have rows of no type.
        return no_rows(node)
    require_values(array := plain(array))
    return _read(node, array)


def no_rows(node: Node) -> list[np.ndarray]:
    return [np.zeros((0, *own.shape), own.dtype) for own in node.columns((), None)]


@contextmanager
def _under(key: Key) -> Iterator[None]:
    try:
        yield
    except BadValue as fault:
        raise fault.under(key) from None


def _field(fields: Mapping[str, Array], key: Key) -> Array:
    if str(key) not in fields:
        raise BadValue(0, f"is missing. {suggestion(key, fields)}")
    return fields[str(key)]


@singledispatch
def _read(node: Node, array: Array) -> list[np.ndarray]:
    raise NotImplementedError(node.kind)


@_read.register(Leaf)
def _leaf(node: Leaf, array: Array) -> list[np.ndarray]:
    return [node.narrow(numbers(array, node.shape))]


@_read.register(Converted)
def _converted(node: Converted, array: Array) -> list[np.ndarray]:
    return _read(node.standard, array)


@_read.register(Reread)
def _reread(node: Reread, array: Array) -> list[np.ndarray]:
    return _read(node.leaf, array)


@_read.register(Record)
def _record(node: Record, array: Array) -> list[np.ndarray]:
    is_list = node.form == "tuple" and holds_lists(array)
    fields = _by_place(array, len(node.keys)) if is_list else {}
    if node.fields and not is_list:
        fields = open_struct(array)
    columns: list[np.ndarray] = []
    for name, field in node.children().items():
        if isinstance(field, Table) and field.keys:
            padded = []
            for key, leaf in zip(field.keys, field.arrays, strict=True):
                with _under(key):
                    padded.append(_padded(leaf, _field(fields, key)))
            field.pack_arrays(padded, columns)
            continue
        with _under(name):
            columns += from_arrow(field, _field(fields, name))
    return columns


def _by_place(array: Array, size: int) -> dict[str, Array]:
    """pandas writes a tuple as a list."""
    lengths, rows = open_lists(array)
    for index in np.flatnonzero(lengths != size)[:1]:
        raise BadValue(index, f"expected a tuple of {size}, got {lengths[index]} values")
    return {str(place): rows.take(np.arange(place, len(rows), size)) for place in range(size)}


def _padded(leaf: Leaf, array: Array) -> np.ndarray:
    # Padding may be NaN, which pandas writes as null. In a row that is present, it is refused.
    return numbers(array, leaf.shape, nulls_as_nan=True)


@_read.register(Table)
def _table(node: Table, array: Array) -> list[np.ndarray]:
    columns: list[np.ndarray] = []
    node.pack_arrays([_padded(node.arrays[0], array)], columns)
    return columns


@_read.register(Entities)
def _entities(node: Entities, array: Array) -> list[np.ndarray]:
    lengths, rows = _open_stacks(array) if node.form == "stack" else open_lists(array)
    node.check_lengths(lengths)
    try:
        return [lengths, *from_arrow(node.row, rows)]
    except BadValue as fault:
        raise fault.in_lists(lengths) from None


def _open_stacks(array: Array) -> tuple[np.ndarray, Array]:
    """A stacked `Sequence` may also be as its environment gives it: a list for each field."""
    if not pa.types.is_struct(array.type):
        return open_lists(array)
    require_values(array)
    lengths, rows = {}, {}
    for name, field in open_struct(array).items():
        with _under(name):
            lengths[name], rows[name] = _open_stacks(field)
            first, shared = next(iter(lengths.items()))
            for index in np.flatnonzero(lengths[name] != shared)[:1]:
                reason = f"{lengths[name][index]} rows, but {first!r} has {shared[index]}"
                raise BadValue(index, reason)
    return shared, struct(rows, int(shared.sum()))


@_read.register(Characters)
def _characters(node: Characters, array: Array) -> list[np.ndarray]:
    if array.type not in (pa.string(), pa.large_string(), pa.string_view()):
        raise misfit(array, "a str")
    array, columns = array.cast(pa.string()), list[np.ndarray]()
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(array)], array), "")[0].as_py()
    node.pack_joined(text, lengths_column(pc.utf8_length(array).to_numpy()), columns)
    return columns


@_read.register(Network)
def _network(node: Network, array: Array) -> list[np.ndarray]:
    fields, (nodes, edges) = open_struct(array), node.children().values()
    with _under("nodes"):
        of_nodes = from_arrow(nodes, _field(fields, "nodes"))
    parts = {}
    for name in ("edge_links", "edges") if node.edge else ("edge_links",):
        with _under(name):
            own = _field(fields, name)
        # A GraphInstance with no edges has None for both.
        own = own.cast(pa.list_(pa.int64())) if pa.types.is_null(own.type) else own
        is_gappy = own.null_count and holds_lists(own)
        parts[name] = own.fill_null(pa.scalar([], own.type)) if is_gappy else own
    of_edges = from_arrow(edges, struct(parts, len(array)))
    node.check_links(of_nodes[0], *of_edges[:2])
    return of_nodes + of_edges


@_read.register(Alternatives)
def _alternatives(node: Alternatives, array: Array) -> list[np.ndarray]:
    fields, columns, chosen = open_struct(array), [], []
    for number, option in enumerate(node.options):
        own = fields.get(str(number), pa.nulls(len(array)))
        is_chosen = own.is_valid().to_numpy(zero_copy_only=False)
        chosen.append(is_chosen.astype(LENGTH_DTYPE))
        try:
            columns += [chosen[-1], *from_arrow(option, own.drop_null())]
        except BadValue as fault:
            index = np.flatnonzero(is_chosen)[fault.index]
            raise BadValue(index, fault.reason, (str(number), *fault.keys)) from None
    node.check_chosen(chosen)
    return columns
