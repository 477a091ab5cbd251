"""Observations as flat columns."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from io import BytesIO
from typing import Any

import numpy as np

from .node import Column
from .paths import SHARED, Path, column_name
from .rows import are_numbered, runs_of_numbered


@dataclass(frozen=True, eq=False)
class RaggedBatch:
    """`count` observations: one array for each column, with the rows of all lists joined.

    Observations may have an item in common, such as the state of their step. It is held once.
    """

    columns: tuple[Column, ...]
    arrays: Sequence[np.ndarray]
    count: int
    #: From masks that came beside the observations: for each logit, whether it is ruled out.
    forbidden: np.ndarray | None = None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, name: str) -> np.ndarray:
        """The array of a column, such as `obs[].items` (lengths) or `obs[].items[]` (values)."""
        return self.as_dict()[name]

    def as_dict(self) -> dict[str, np.ndarray]:
        return {column_name(c.path): a for c, a in zip(self.columns, self.arrays, strict=True)}

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def __reduce__(self) -> Any:
        return RaggedBatch, (self.columns, self.arrays, self.count, self.forbidden)  # No `_ends`.

    @cached_property
    def _ends(self) -> dict[Path, np.ndarray]:
        """Where each list ends. Kept, so that a minibatch costs the same from any size of batch."""
        pairs = zip(self.columns, self.arrays, strict=True)
        return {column.path: array.cumsum() for column, array in pairs if column.holds_lengths}

    def take(self, indices: np.ndarray) -> "RaggedBatch":
        """The observations at `indices`, in that order."""
        arrays = list(map(Selection(self, indices).column, range(len(self.columns))))
        forbidden = None if self.forbidden is None else self.forbidden.take(indices, axis=0)
        return RaggedBatch(self.columns, arrays, len(indices), forbidden)

    @staticmethod
    def concatenate(batches: Sequence["RaggedBatch"]) -> "RaggedBatch":
        filled = [batch for batch in batches if batch.count] or batches[:1]
        if len(filled) == 1:
            return filled[0]
        arrays = [np.concatenate(parts) for parts in zip(*(b.arrays for b in filled), strict=True)]
        if (index := filled[0].shared_column) is not None:
            counts = np.array([batch.items(SHARED) for batch in filled])
            arrays[index] += (counts.cumsum() - counts).repeat(list(map(len, filled)))
        forbidden = next((b.forbidden for b in filled if b.forbidden is not None), None)
        if forbidden is not None:
            width = forbidden.shape[1]
            forbidden = np.concatenate(
                [
                    np.zeros((len(b), width), bool) if b.forbidden is None else b.forbidden
                    for b in filled
                ]
            )
        return RaggedBatch(filled[0].columns, arrays, sum(map(len, filled)), forbidden)

    @property
    def shared_column(self) -> int | None:
        return next((i for i, column in enumerate(self.columns) if column.path == SHARED), None)

    def items(self, within: Path | None) -> int:
        """The number of rows in the lists at `within`, or for None, of observations."""
        if within == SHARED and (index := self.shared_column) is not None:
            return len(self.arrays[index + 1])
        pairs = zip(self.columns, self.arrays, strict=True)
        return next((int(array.sum()) for own, array in pairs if own.path == within), self.count)

    def extended(self, columns: Sequence[Column], arrays: Sequence[np.ndarray]) -> "RaggedBatch":
        return replace(self, columns=(*self.columns, *columns), arrays=[*self.arrays, *arrays])

    def bounds(self) -> dict[Path | None, np.ndarray]:
        """By `Column.within`, the item at which each observation starts, and the last one ends.

        Under `SHARED`, they are those of each shared item.
        """
        bounds: dict[Path | None, np.ndarray] = {None: np.arange(self.count + 1)}
        for column in self.columns:
            if column.holds_lengths:
                bounds[column.path] = np.append(0, self._ends[column.path])[bounds[column.within]]
            elif column.path == SHARED:
                bounds[SHARED] = np.arange(self.items(SHARED) + 1)
        return bounds

    def to_rows(self, out: np.ndarray | None = None) -> np.ndarray:
        """A (count, columns) object array of bytes, which RLlib can slice, shuffle and join.

        `forbidden` follows in the first cell, so that rows with and without it can be joined.
        A shared item's cells are the same objects in all its rows, under a key that no other has.
        """
        rows = np.empty((self.count, len(self.columns)), object) if out is None else out
        sizes = {within: edges[1:] - edges[:-1] for within, edges in self.bounds().items()}
        for index, (column, array) in enumerate(zip(self.columns, self.arrays, strict=True)):
            size = item_bytes(column)
            if column.path == SHARED:
                owners, array = array, array + secrets.randbits(62) + 1
            if index == 0 and self.forbidden is not None:
                own = np.frombuffer(array.tobytes(), np.uint8).reshape(self.count, size)
                array = np.concatenate([own, self.forbidden], axis=1)
                size = array.shape[1]
            if column.within is None and size:
                rows[:, index] = array.ravel().view(f"V{size}")  # Becomes bytes.
            else:
                cells = map(BytesIO(array.tobytes()).read, (sizes[column.within] * size).tolist())
                made = np.fromiter(cells, object, len(sizes[column.within]))
                rows[:, index] = made[owners] if is_shared(column) else made
        return rows

    @staticmethod
    def from_rows(columns: tuple[Column, ...], rows: np.ndarray) -> "RaggedBatch":
        """From packed or numbered rows, over any leading axes. RLlib's padding reads as blank."""
        if are_numbered(rows):
            runs = runs_of_numbered(rows)
            return RaggedBatch.concatenate([_taken(*run) for run in runs])
        rows = rows.reshape(-1, len(columns))
        return RaggedBatch.from_cells(columns, rows.T.tolist(), len(rows))

    @staticmethod
    def from_cells(
        columns: tuple[Column, ...], by_column: Iterable[Sequence[bytes]], count: int
    ) -> "RaggedBatch":
        counts: dict[Path | None, int] = {None: count}
        arrays: list[np.ndarray] = []
        forbidden, firsts = None, list[int]()
        for column, cells in zip(columns, by_column, strict=True):
            if column.path == SHARED:
                owners = numbered_in_order(cells)
                firsts = np.unique(owners, return_index=True)[1].tolist()
                counts[SHARED] = len(firsts)
                arrays.append(owners)
                continue
            if is_shared(column):
                cells = [cells[first] for first in firsts]
            try:
                data = bytearray().join(cells)
            except TypeError:
                blank = blank_cell(column)
                data = bytearray().join(cells := [cell or blank for cell in cells])
            if not arrays and len(data) > count * (size := item_bytes(column)):
                table = np.array(cells).view(np.uint8).reshape(count, -1)  # Padded with zeros.
                data, forbidden = bytearray(table[:, :size].tobytes()), table[:, size:] > 0
            arrays.append(
                np.frombuffer(data, column.dtype).reshape(counts[column.within], *column.shape)
            )
            if column.holds_lengths:
                counts[column.path] = int(arrays[-1].sum())
        return RaggedBatch(columns, arrays, count, forbidden)


def _taken(source: Any, numbers: np.ndarray) -> RaggedBatch:
    if isinstance(source, RaggedBatch) and np.array_equal(numbers, np.arange(len(source))):
        return source
    taken: RaggedBatch = source.take(numbers)
    return taken


class Selection:
    """Some observations of a batch, whose columns are cut out only as they are asked for."""

    def __init__(self, batch: RaggedBatch, indices: np.ndarray) -> None:
        self._batch, self._cut = batch, dict[int, np.ndarray]()
        self._items: dict[Path | None, np.ndarray] = {None: indices}

    def column(self, number: int) -> np.ndarray:
        if number not in self._cut:
            column = self._batch.columns[number]
            array = self._batch.arrays[number].take(self._items_in(column.within), axis=0)
            if column.path == SHARED:
                self._items[SHARED], array = np.unique(array, return_inverse=True)
            self._cut[number] = array
        return self._cut[number]

    def _items_in(self, path: Path | None) -> np.ndarray:
        if path is not None and path not in self._items:
            number, own = next(
                pair for pair in enumerate(self._batch.columns) if pair[1].path == path
            )
            lengths = self.column(number)
            if path != SHARED:
                outer = self._items[own.within]
                self._items[path] = ranges(self._batch._ends[path][outer] - lengths, lengths)
        return self._items[path]


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` of each pair, end to end."""
    shifts = (starts + lengths - lengths.cumsum()).repeat(lengths)
    return np.asarray(shifts + np.arange(len(shifts)))


def numbered_in_order(keys: Iterable[bytes]) -> np.ndarray:
    """Equal keys get one number, counted as they first appear."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def is_shared(column: Column) -> bool:
    return column.within is not None and column.within[:1] == SHARED


def item_bytes(column: Column) -> int:
    return column.dtype.itemsize * column.size


def blank_cell(column: Column) -> bytes:
    """This column's part of an observation of zeros and empty lists."""
    return bytes(item_bytes(column) if column.within in (None, SHARED) else 0)
