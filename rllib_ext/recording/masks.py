"""Masks from infos. They have no space, so they are stored in the form in which they came."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rllib_ext.errors import ObservationError
from rllib_ext.ragged.keys import key_name
from rllib_ext.ragged.node import BadValue, Node, split
from rllib_ext.ragged.records import Record

from .arrays import (
    Array,
    holds_lists,
    nested_lists,
    numbers,
    open_lists,
    open_struct,
    plain,
    spread,
    struct,
)

CHANGING_FORM = "To be recorded, the masks in infos must have the same form at every step."


def masks_to_arrow(masks: Sequence[Any]) -> Array:
    """None becomes null. The masks have been checked, each by itself."""
    given = [mask for mask in masks if mask is not None]
    if not given:
        return pa.nulls(len(masks))
    members = [None] if set(map(type, given)) == {np.ndarray} else list(map(_members, given))
    if nested := [own for own in members if own is not None]:
        if len(nested) < len(given):
            raise ObservationError(CHANGING_FORM)
        keys = dict.fromkeys(key for own in nested for key in own)
        fields = {key: masks_to_arrow([own.get(key) for own in nested]) for key in keys}
        array = struct(fields, len(given)) if fields else pa.nulls(len(given))
    else:
        try:
            values = np.array(given)
        except ValueError:
            raise ObservationError(CHANGING_FORM) from None
        # One type for all steps. It keeps all that a mask can say: 0, 1, or 2 for a free flag.
        array = nested_lists((values > 0).astype(np.int8) + ((values > 0) & (values != 1)))
    return spread(array, np.array([mask is not None for mask in masks]))


def _members(mask: Any) -> Mapping[Any, Any] | None:
    if isinstance(mask, Mapping):
        return {key_name(key): own for key, own in mask.items()}
    is_nested = isinstance(mask, list | tuple) and not all(map(np.isscalar, mask))
    return dict(enumerate(mask)) if is_nested else None


def masks_from_arrow(array: Array, action: Node | None) -> list[Any]:
    """One for each step, as an info holds it. `action` tells a dict from a tuple."""
    array = plain(array)
    if array.null_count or not len(array):
        is_given = array.is_valid().to_numpy(zero_copy_only=False)
        try:
            given = iter(masks_from_arrow(array.drop_null(), action) if is_given.any() else ())
        except BadValue as fault:
            raise BadValue(np.flatnonzero(is_given)[fault.index], fault.reason) from None
        return [next(given) if own else None for own in is_given.tolist()]
    if pa.types.is_struct(array.type):
        return _records(open_struct(array), action)
    if (shape := _shared_shape(array)) is not None:
        return list(numbers(array, shape))
    lengths, rows = open_lists(array)  # Such as a tuple with a mask for each part.
    try:
        return split(masks_from_arrow(rows, None), lengths)
    except BadValue as fault:
        raise fault.in_lists(lengths) from None


def _records(fields: Mapping[str, Array], action: Node | None) -> list[Any]:
    parts = action.children() if isinstance(action, Record) else {}
    keys = {str(key): key for key in parts}
    by_key = [
        masks_from_arrow(own, parts.get(keys.get(name, name))) for name, own in fields.items()
    ]
    rows = list(zip(*by_key, strict=True))
    is_numbered = list(fields) == list(map(str, range(len(fields))))
    if is_numbered and getattr(action, "form", None) != "dict":
        return rows
    names = [keys.get(name, name) for name in fields]
    return [dict(zip(names, row, strict=True)) for row in rows]


def _shared_shape(array: Array) -> tuple[int, ...] | None:
    """None if the values are not arrays of one shape."""
    if not holds_lists(array):
        return None if pa.types.is_struct(array.type) else ()
    if array.null_count or not len(array):
        return None
    lengths, rows = open_lists(array)
    inner = None if np.ptp(lengths) else _shared_shape(rows)
    return None if inner is None else (int(lengths[0]), *inner)
