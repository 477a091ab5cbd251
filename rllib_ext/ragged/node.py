"""What every part of a layout has in common."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from math import prod
from operator import iconcat
from typing import Any, ClassVar

import numpy as np

from .paths import Key, Path

LENGTH_DTYPE = np.dtype(np.int32)
#: The most rows in one list.
MAX_LIST_LENGTH = 1_000_000

brief = reprlib.repr


@dataclass(frozen=True)
class Column:
    """One flat array of a batch, with one item for each row of the list that it belongs to."""

    path: Path
    dtype: np.dtype[Any]
    #: Of one item.
    shape: tuple[int, ...]
    #: The path of the enclosing list, or None where there is one item an observation.
    within: Path | None
    holds_lengths: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)


class BadValue(Exception):
    """Value `index` of those being packed is wrong at `keys`. Each enclosing node adds its part."""

    def __init__(self, index: int, reason: str, keys: Sequence[Key] = ()) -> None:
        super().__init__(reason)
        self.index, self.reason, self.keys = int(index), reason, tuple(keys)

    def under(self, key: Key) -> "BadValue":
        return BadValue(self.index, self.reason, (key, *self.keys))

    def in_lists(self, lengths: np.ndarray) -> "BadValue":
        """The same fault, where the values were the joined rows of lists of these lengths."""
        ends = np.cumsum(lengths)
        owner = int(np.searchsorted(ends, self.index, side="right"))
        row = self.index - int(ends[owner] - lengths[owner])
        return BadValue(owner, self.reason, (row, *self.keys))


class Node(ABC):
    """Packs one part of a space for a whole batch at once. Subclasses are dataclasses."""

    #: Every kind of node, by its name in a schema.
    kinds: ClassVar[dict[str, type["Node"]]] = {}
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls.kind = kind
            Node.kinds[kind] = cls

    def children(self) -> dict[Key, "Node"]:
        return {}

    def source_keys(self) -> tuple[Key, ...]:
        """The fields that this node gathers from the enclosing record, if it is not one itself."""
        return ()

    def columns(self, path: Path, within: Path | None) -> Iterator[Column]:
        """The columns that `pack` appends, in its order."""
        for key, child in self.children().items():
            yield from child.columns((*path, key), within)

    @abstractmethod
    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        """Check `values`, and append columns that share no memory with them to `out`."""

    @abstractmethod
    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        """Take this node's columns from `arrays`, and rebuild the `count` values."""

    def pack_lists(self, lists: Sequence[Any], out: list[np.ndarray]) -> np.ndarray:
        """Pack the rows of all `lists`, and return the lists' lengths."""
        plain = set(map(type, lists)) <= {list, tuple}
        lengths = list_lengths(lists, checked=plain)
        # `+=` is the quickest way to join, but on an array it would add.
        rows = reduce(iconcat, lists, []) if plain else list(chain.from_iterable(lists))
        try:
            self.pack(rows, out)
        except BadValue as fault:
            raise fault.in_lists(lengths) from None
        return lengths

    def pack_stacks(self, stacks: Sequence[Any], out: list[np.ndarray]) -> np.ndarray:
        """As `pack_lists`, for lists in the form of a stacked `Sequence`."""
        return self.pack_lists(stacks, out)

    def unpack_stacks(self, arrays: Iterator[np.ndarray], lengths: np.ndarray) -> list[Any]:
        return [tuple(rows) for rows in split(self.unpack(arrays, int(lengths.sum())), lengths)]


def list_lengths(lists: Sequence[Any], checked: bool = False) -> np.ndarray:
    """The length of each list. `checked` says that all are known to be lists."""
    if not checked:
        for index, rows in enumerate(lists):
            if not isinstance(rows, list | tuple) and not is_list(rows):
                raise BadValue(index, f"expected a list, got {brief(rows)}")
    if len(lists) == 1 and len(lists[0]) <= MAX_LIST_LENGTH:
        return np.array([len(lists[0])], LENGTH_DTYPE)
    try:
        return np.frombuffer(bytearray(map(len, lists)), np.uint8).astype(LENGTH_DTYPE)
    except ValueError:  # The quick way holds lengths up to 255.
        return lengths_column(np.fromiter(map(len, lists), np.int64, len(lists)))


def lengths_column(lengths: np.ndarray) -> np.ndarray:
    """Check lengths of any integer type, and convert them."""
    if lengths.max(initial=0) > MAX_LIST_LENGTH:
        reason = f"{lengths.max()} entities are more than a list may hold ({MAX_LIST_LENGTH})"
        raise BadValue(int(lengths.argmax()), reason)
    return lengths.astype(LENGTH_DTYPE)


def is_list(value: Any) -> bool:
    if isinstance(value, Sequence):
        return not isinstance(value, str | bytes | bytearray)
    return getattr(value, "ndim", 0) > 0


def split(rows: Any, lengths: np.ndarray) -> list[Any]:
    """Consecutive slices of `rows` with these lengths."""
    ends = np.cumsum(lengths).tolist()
    return [rows[start:end] for start, end in zip([0, *ends], ends, strict=False)]
