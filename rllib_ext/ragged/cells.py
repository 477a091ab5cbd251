"""Copies one observation at a time, for callers that may change it before the batch is full.

`Layout.pack` spreads its fixed costs over a batch. This makes the same bytes, as one row of
`RaggedBatch.to_rows`, from observations in their plainest form, and leaves all else to `pack`.
"""

from array import array
from collections.abc import Callable
from functools import singledispatch
from typing import Any

import numpy as np

from .layout import Layout
from .leaves import Categories, Numbers
from .lists import Entities
from .node import MAX_LIST_LENGTH, BadValue, Node
from .records import Record

Writer = Callable[[list[Any], list[bytes]], None]


class _NotPlain(Exception):
    pass


class RowWriter:
    """Checks everything but that floats are finite, which is far cheaper for a whole batch."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self._write = layout, _writer(layout.root)

    def row(self, observation: Any, agent_id: Any) -> list[bytes]:
        cells: list[bytes] = []
        try:
            self._write([observation], cells)
        except (_NotPlain, BadValue, AttributeError, KeyError, TypeError, ValueError):
            batch = self.layout.pack([observation], lambda _: f"agent {agent_id!r}")
            return [column.tobytes() for column in batch.arrays]
        return cells


@singledispatch
def _writer(node: Node) -> Writer:
    def write(values: list[Any], cells: list[bytes]) -> None:
        columns: list[np.ndarray] = []
        node.pack(values, columns)
        cells += [column.tobytes() for column in columns]

    return write


_by_packing = _writer.dispatch(Node)


@_writer.register
def _numbers(node: Numbers) -> Writer:
    if len(node.shape) != 1:
        return _by_packing(node)
    dtype, (size,), otherwise = node.stored_dtype, node.shape, _by_packing(node)

    def write(values: list[Any], cells: list[bytes]) -> None:
        for value in values:
            if (
                type(value) is not np.ndarray
                or value.dtype is not dtype
                or len(value) != size
                or value.ndim != 1
            ):
                return otherwise(values, cells)
        return cells.append(b"".join(values))

    return write


@_writer.register
def _categories(node: Categories) -> Writer:
    if not (valid := node.valid_bytes):
        return _by_packing(node)

    def write(values: list[Any], cells: list[bytes]) -> None:
        cells.append(data := bytes(values))
        if data.translate(None, valid):
            raise _NotPlain

    return write


@_writer.register
def _entities(node: Entities) -> Writer:
    if node.form == "stack":
        return _by_packing(node)
    limit, write_rows = MAX_LIST_LENGTH if node.limit is None else node.limit, _writer(node.row)

    def write(values: list[Any], cells: list[bytes]) -> None:
        rows: list[Any] = []
        lengths = array("i")
        for value in values:
            if (type(value) is not list and type(value) is not tuple) or len(value) > limit:
                raise _NotPlain
            rows += value
            lengths.append(len(value))
        cells.append(lengths.tobytes())
        write_rows(rows, cells)

    return write


@_writer.register
def _record(node: Record) -> Writer:
    if node.form != "dict" or node.names != node.keys or node.spelled:
        return _by_packing(node)
    fields = [(key, _writer(field)) for key, field in node.children().items()]
    size = len(fields)

    def write(values: list[Any], cells: list[bytes]) -> None:
        for value in values:
            if type(value) is not dict or len(value) != size:
                raise _NotPlain
        for key, write_field in fields:
            write_field([value[key] for value in values], cells)

    return write
