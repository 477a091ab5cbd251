"""Batches that arrive already batched, from a vector environment."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rllib_ext.errors import ObservationError, suggestion

from .batch import RaggedBatch
from .composites import Alternatives, Network
from .layout import Layout, observation_error, walk
from .leaves import Categories, Leaf
from .lists import Characters, Entities
from .node import LENGTH_DTYPE, MAX_LIST_LENGTH, BadValue, Column, Node
from .paths import ROWS, Path, column_name
from .tables import SLOTS, Table


class Columns(dict[str, Any]):
    """The observations of all copies of a vector environment, as a dict of arrays.

    Its keys are the `Layout.names` of one copy's space. A list's own array holds its lengths, and
    those under it hold all its rows, joined. Categories count from 0 whatever their `start` is.

    Example:
        >>> three_copies = Columns({"obs": [2, 0, 1], "obs[]": [[1, 2], [3, 4], [5, 6]]})
    """


def pack_columns(
    layout: Layout,
    columns: Mapping[str, Any],
    count: int,
    source: Callable[[int], str] | None = None,
) -> RaggedBatch:
    """Check and copy the `Columns` of `count` observations."""
    nodes = dict(walk(layout.root))
    arrays: dict[Path, np.ndarray] = {}
    path: Path = ()
    nodes |= {(*at, SLOTS): node.slots for at, node in nodes.items() if isinstance(node, Table)}
    try:
        for column, name in zip(layout.columns, layout.names, strict=True):
            if name not in columns:
                raise ObservationError(f"The column {name} is missing. {suggestion(name, columns)}")
            path = column.path
            items = count if column.within is None else int(arrays[column.within].sum())
            arrays[path] = _checked(nodes.get(path), column, np.array(columns[name]), items)
        for path, node in nodes.items():
            if isinstance(node, Network):
                parts = (("nodes",), ("edges",), ("edges", ROWS, "edge_links"))
                node.check_links(*(arrays[(*path, *part)] for part in parts))
            elif isinstance(node, Alternatives):
                node.check_chosen([arrays[(*path, option)] for option in node.children()])
            elif isinstance(node, Table):
                node.check_slots(arrays[path], arrays[(*path, SLOTS)])
    except BadValue as fault:
        located = fault
        for depth in reversed(range(len(path))):
            key = path[depth]
            located = (
                located.in_lists(arrays[path[:depth]])
                if key in (ROWS, SLOTS)
                else located.under(key)
            )
        raise observation_error(located, source) from None
    return RaggedBatch(layout.columns, list(arrays.values()), count)


def _checked(node: Node | None, column: Column, array: np.ndarray, items: int) -> np.ndarray:
    shape = (items, *column.shape)
    if array.shape != shape or array.dtype.kind not in ("iu" if column.holds_lengths else "biuf"):
        raise ObservationError(
            f"The column {column_name(column.path)} must be {column.dtype} of shape {shape}, "
            f"not {array.dtype} of shape {array.shape}."
        )
    if isinstance(node, Leaf):
        return node.narrow(array + node.starts if isinstance(node, Categories) else array)
    impossible = np.flatnonzero((array < 0) | (array > MAX_LIST_LENGTH))
    if impossible.size:
        raise BadValue(impossible[0], f"{array[impossible[0]]} cannot be the length of a list")
    if isinstance(node, Entities | Characters):
        node.check_lengths(array)
    return array.astype(LENGTH_DTYPE if column.holds_lengths else column.dtype)


def pack_stacked(layout: Layout, stacked: Any, count: int) -> RaggedBatch | None:
    """Check and copy observations in Gymnasium's batched form. None if they do not fit."""
    arrays: list[np.ndarray] = []
    try:
        fits = layout.root.pack_stacks([stacked], arrays)[0] == count
    except BadValue:
        return None
    return RaggedBatch(layout.columns, arrays, count) if fits else None
