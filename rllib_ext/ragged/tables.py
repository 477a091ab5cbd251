"""Padded arrays read as a list of the rows that are present."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from .leaves import Categories, Leaf
from .lists import ListNode
from .node import LENGTH_DTYPE, BadValue, Column, Node, list_lengths
from .paths import ROWS, Key, Path
from .records import Record

#: The step from a table to its column of row numbers.
SLOTS = "#"


@dataclass(frozen=True, eq=False)
class Table(ListNode, kind="table"):
    """Arrays that share their first axis. Each row keeps its number, so a `Select` can name it.

    With `keys`, the arrays are those fields of the enclosing record; without, the value is the one
    array. A row is present where column `present_column` of array `present_in` is not 0. With no
    such column that whole array is a mask, and with no such array every row is present.
    """

    keys: tuple[Key, ...]
    arrays: tuple[Leaf, ...]
    present_in: int | None = None
    present_column: int | None = None

    @property
    def capacity(self) -> int:
        return self.arrays[0].shape[0]

    @cached_property
    def slots(self) -> Categories:
        return Categories((), "int64", np.array(self.capacity), np.array(0))

    @cached_property
    def _row_leaves(self) -> dict[int, Leaf]:
        mask = self.present_in if self.present_column is None else None
        return {index: leaf.row() for index, leaf in enumerate(self.arrays) if index != mask}

    @cached_property
    def row_node(self) -> Node:
        if not self.keys:
            return self._row_leaves[0]
        keys = tuple(self.keys[index] for index in self._row_leaves)
        return Record("dict", keys, keys, tuple(self._row_leaves.values()))

    def check_slots(self, lengths: np.ndarray, slots: np.ndarray) -> None:
        """No row of a table may come twice."""
        places = np.repeat(np.arange(len(lengths)) * self.capacity, lengths) + slots
        if (places[1:] > places[:-1]).all():
            return
        places.sort()
        for twice in places[1:][places[1:] == places[:-1]][:1]:
            owner, slot = divmod(twice, self.capacity)
            raise BadValue(owner, f"row {slot} is there twice")

    def source_keys(self) -> tuple[Key, ...]:
        return self.keys

    def columns(self, path: Path, within: Path | None) -> Iterator[Column]:
        yield Column(path, LENGTH_DTYPE, (), within, holds_lengths=True)
        yield from self.slots.columns((*path, SLOTS), path)
        yield from self.row_node.columns((*path, ROWS), path)

    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        self.pack_arrays(self._sources(values), out)

    def _sources(self, values: Sequence[Any]) -> list[Sequence[Any]]:
        return [list(map(itemgetter(key), values)) for key in self.keys] if self.keys else [values]

    def pack_stacks(self, stacks: Sequence[Any], out: list[np.ndarray]) -> np.ndarray:
        sources = self._sources(stacks)
        lengths, *others = map(list_lengths, sources)
        for other in others:
            if (other != lengths).any():
                raise BadValue(int(np.argmax(other != lengths)), f"{self.keys} differ in length")
        try:
            joined = [own[0] if len(own) == 1 else list(chain(*own)) for own in sources]
            self.pack_arrays(joined, out)
        except BadValue as fault:
            raise fault.in_lists(lengths) from None
        return lengths

    def pack_arrays(self, sources: Sequence[Any], out: list[np.ndarray]) -> None:
        """As `pack`, from the values of each of `arrays`."""
        index = 0
        try:
            stacks = []
            for index, leaf in enumerate(self.arrays):
                stacks.append(leaf.stack(sources[index]))
            index = self.present_in or 0
            present = self._present(stacks)
            owners, slots = np.nonzero(present)
            out += (present.sum(axis=1, dtype=LENGTH_DTYPE), slots.astype(self.slots.stored_dtype))
            for index, leaf in self._row_leaves.items():
                try:
                    # Padding is never checked: it may hold anything.
                    out.append(leaf.narrow(stacks[index][present]))
                except BadValue as fault:
                    keys = (int(slots[fault.index]), *fault.keys)
                    raise BadValue(owners[fault.index], fault.reason, keys) from None
        except BadValue as fault:
            raise (fault.under(self.keys[index]) if self.keys else fault) from None

    def _present(self, stacks: list[np.ndarray]) -> np.ndarray:
        if self.present_in is None:
            return np.ones(stacks[0].shape[:2], bool)
        marks = stacks[self.present_in]
        if self.present_column is not None:
            marks = marks[:, :, self.present_column]
        if np.isnan(marks).any():
            owner, slot = np.argwhere(np.isnan(marks))[0][:2].tolist()
            raise BadValue(owner, "nan does not say whether a row is present", (slot,))
        return np.asarray(marks != 0).reshape(marks.shape[:2])

    def unpack_arrays(self, arrays: Iterator[np.ndarray], count: int) -> list[np.ndarray]:
        """The values of each of `arrays`, with blanks in the rows that are absent."""
        owners, slots = np.repeat(np.arange(count), next(arrays)), next(arrays)
        tables = []
        for index, leaf in enumerate(self.arrays):
            tables.append(leaf.widen(np.zeros((count, *leaf.shape), leaf.stored_dtype)))
            row = self._row_leaves.get(index)
            tables[-1][owners, slots] = row.widen(next(arrays)) if row else 1
        return tables

    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        tables = self.unpack_arrays(arrays, count)
        if not self.keys:
            return list(tables[0])
        return [dict(zip(self.keys, parts, strict=True)) for parts in zip(*tables, strict=True)]
