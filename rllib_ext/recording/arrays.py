"""Arrow's arrays, taken apart and put together with no Python for each value."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rllib_ext.ragged.node import BadValue, brief, lengths_column

type Array = pa.Array
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType)


def plain(array: Array) -> Array:
    """In one piece, and with no encoding or extension around its values."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def holds_lists(array: Array) -> bool:
    return isinstance(array.type, _LISTS) and not pa.types.is_map(array.type)


def misfit(array: Array, expected: str) -> BadValue:
    """For an array of the wrong type, in which the first value is as wrong as any."""
    first = array[0].as_py()
    note = ". The whole column is stored as text" if isinstance(first, str) else ""
    return BadValue(0, f"expected {expected}, got {brief(first)}{note}")


def require_values(array: Array) -> None:
    if array.null_count:
        raise BadValue(pc.index(array.is_null(), True).as_py(), "is null")


def open_lists(array: Array) -> tuple[np.ndarray, Array]:
    """The lists' lengths, and their rows joined."""
    require_values(array)
    if not holds_lists(array):
        raise misfit(array, "a list")
    return lengths_column(pc.list_value_length(array).to_numpy()), plain(array.flatten())


def open_struct(array: Array) -> dict[str, Array]:
    if not pa.types.is_struct(array.type):
        raise misfit(array, "a struct")
    return dict(zip(array.type.names, map(plain, array.flatten()), strict=True))


def numbers(array: Array, shape: tuple[int, ...] = (), nulls_as_nan: bool = False) -> np.ndarray:
    """A new (n, *shape) array in the file's own type, from nested lists or from flat ones."""
    count, axes, done = len(array), shape, list[int]()
    if not holds_lists(array):
        axes = () if shape == (1,) else shape
    elif not holds_lists(plain(array[:0].flatten())) and 0 not in shape:
        axes = (prod(shape),)
    try:
        for size in axes:
            if len(array):
                lengths, array = open_lists(array)
                for index in np.flatnonzero(lengths != size)[:1]:
                    reason = f"expected {size} values for shape {shape}, got {lengths[index]}"
                    raise BadValue(index, reason)
            done.append(size)
        if not nulls_as_nan:
            require_values(array)
        if pa.types.is_decimal(array.type) or pa.types.is_null(array.type):
            array = array.cast(pa.float64())
        kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
        if not any(is_kind(array.type) for is_kind in kinds):
            if len(array):
                raise misfit(array, "a number")
            return np.zeros((count, *shape))
    except BadValue as fault:
        index, *place = map(int, np.unravel_index(fault.index, (count, *done)))
        raise BadValue(index, fault.reason, place) from None
    array = array.cast(pa.float64(), safe=False) if array.null_count else array
    values: np.ndarray = array.to_numpy(zero_copy_only=False, writable=True)
    return values.reshape(count, *shape)


def offsets(lengths: np.ndarray) -> Array:
    edges = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=edges[1:])
    return pa.array(edges).cast(pa.int32())  # Raises where numpy would wrap around.


def lists(lengths: np.ndarray, rows: Array) -> Array:
    return pa.ListArray.from_arrays(offsets(lengths), rows)


def struct(fields: Mapping[Any, Array], count: int) -> Array:
    if not fields:  # Parquet has no struct without fields.
        return pa.array(np.ones(count, bool))
    return pa.StructArray.from_arrays(list(fields.values()), list(map(str, fields)))


def nested_lists(values: np.ndarray) -> Array:
    """A list for each axis but the first. Lists of a fixed size could not lie under a null."""
    flat = values.ravel()
    array = pa.array(flat.astype(np.float32) if flat.dtype == np.float16 else flat)
    for axis in reversed(range(1, values.ndim)):
        array = lists(np.full(prod(values.shape[:axis]), values.shape[axis]), array)
    return array


def spread(values: Array, is_given: np.ndarray) -> Array:
    """`values` where `is_given`, with nulls between them."""
    if is_given.all():
        return values
    return values.take(pa.array(is_given.cumsum() - 1, mask=~is_given))
