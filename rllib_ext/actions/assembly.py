"""Between the columns of a structured action, which are by row, and the parts of its space."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rllib_ext.ragged.node import BadValue
from rllib_ext.ragged.paths import Path, column_name
from rllib_ext.ragged.tensors import TensorColumns

from .choosers import Chooser, Each, Group, Pick, Single
from .layout import RowActions


def assembled(
    chooser: Chooser, columns: TensorColumns, drawn: Sequence[np.ndarray]
) -> dict[Path, Any]:
    """By path, the values of the parts under `chooser`, as a policy makes them."""
    if isinstance(chooser, Single):
        values = drawn[chooser.number]
        return {chooser.path: values.astype(np.int64) if isinstance(chooser, Pick) else values}
    found: dict[Path, Any] = {}
    for child in chooser.children:
        found |= assembled(child, columns, drawn)
    if isinstance(chooser, Group) and chooser.array:
        return {chooser.path: np.concatenate([found[path] for path in sorted(found)], axis=1)}
    if not isinstance(chooser, Each):
        return found
    segments, rows = columns.segments(chooser.target), [found[own] for own in chooser.actions.paths]
    if not (chooser.array and chooser.limit):
        return {chooser.path: RowActions(segments.lengths, rows)}
    padded = np.zeros((len(segments.lengths), chooser.limit, rows[0].shape[1]), rows[0].dtype)
    padded[segments.owner, columns.slots(chooser.target)] = rows[0]
    return {chooser.path: padded.reshape(len(padded), chooser.array.leaf.size)}


def in_columns(
    chooser: Chooser, columns: TensorColumns, values: Mapping[Path, Any]
) -> dict[int, np.ndarray]:
    """The inverse, from values as an environment takes them. Floats stay in its units."""
    if isinstance(chooser, Single):
        array = values[chooser.path].reshape(-1, chooser.part.leaf.size)
        return {chooser.number: array - chooser.part.starts}
    if isinstance(chooser, Each):
        return _rows_in_columns(chooser, columns, values[chooser.path])
    if isinstance(chooser, Group) and chooser.array:
        values = {own.path: values[chooser.path][:, own.path[-1]] for own in chooser.children}
    found: dict[int, np.ndarray] = {}
    for child in chooser.children:
        found |= in_columns(child, columns, values)
    return found


def _rows_in_columns(each: Each, columns: TensorColumns, value: Any) -> dict[int, np.ndarray]:
    segments = columns.segments(each.target)
    if each.array:
        value = RowActions(segments.lengths, [value[segments.owner, columns.slots(each.target)]])
    for index in np.flatnonzero(value.lengths != segments.lengths)[:1]:
        reason = (
            f"{value.lengths[index]} actions, but {column_name(each.target)} has "
            f"{segments.lengths[index]} rows"
        )
        raise BadValue(index, reason, each.path)
    try:
        rows = dict(zip(each.actions.paths, value.values, strict=True))
        return in_columns(each.children[0], columns, rows)
    except BadValue as fault:
        own = fault.in_lists(segments.lengths)
        raise BadValue(own.index, own.reason, (*each.path, *own.keys)) from None
