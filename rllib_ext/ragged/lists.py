"""Nodes for things of varying length: lists and text."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from .leaves import Categories
from .node import LENGTH_DTYPE, BadValue, Column, Node, brief, list_lengths, split
from .paths import ROWS, Key, Path


class ListNode(Node):
    """A column of lengths, then the columns of all rows."""

    @property
    @abstractmethod
    def row_node(self) -> Node: ...

    def children(self) -> dict[Key, Node]:
        return {ROWS: self.row_node}

    def columns(self, path: Path, within: Path | None) -> Iterator[Column]:
        yield Column(path, LENGTH_DTYPE, (), within, holds_lengths=True)
        yield from super().columns(path, path)


@dataclass(frozen=True, eq=False)
class Entities(ListNode, kind="entities"):
    """A `Repeated` (form "list") or a `Sequence` (form "tuple" or "stack")."""

    row: Node
    form: Literal["list", "tuple", "stack"]
    limit: int | None = None

    @property
    def row_node(self) -> Node:
        return self.row

    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        rows: list[np.ndarray] = []
        pack_rows = self.row.pack_stacks if self.form == "stack" else self.row.pack_lists
        lengths = pack_rows(values, rows)
        self.check_lengths(lengths)
        out += (lengths, *rows)

    def check_lengths(self, lengths: np.ndarray) -> None:
        if self.limit is not None and lengths.max(initial=0) > self.limit:
            index = int(np.argmax(lengths > self.limit))
            raise BadValue(
                index,
                f"{lengths[index]} entities are more than max_len={self.limit}. Raise max_len, or "
                "declare the list as a gymnasium.spaces.Sequence, which has no maximum",
            )

    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        lengths = next(arrays)
        if self.form == "stack":
            return self.row.unpack_stacks(arrays, lengths)
        lists = split(self.row.unpack(arrays, int(lengths.sum())), lengths)
        return lists if self.form == "list" else list(map(tuple, lists))


@dataclass(frozen=True, eq=False)
class Characters(ListNode, kind="characters"):
    """A `Text`: a list of indices into the sorted `alphabet`."""

    alphabet: str
    limit: int

    @cached_property
    def row_node(self) -> Categories:
        return Categories((), "int64", np.array(len(self.alphabet)), np.array(0))

    @cached_property
    def _codes(self) -> np.ndarray:
        return _code_points(self.alphabet)

    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        for index, text in enumerate(values):
            if not isinstance(text, str):
                raise BadValue(index, f"expected a str, got {brief(text)}")
        self.pack_joined("".join(values), list_lengths(values, checked=True), out)

    def pack_joined(self, text: str, lengths: np.ndarray, out: list[np.ndarray]) -> None:
        """As `pack`, from all values end to end."""
        self.check_lengths(lengths)
        codes = _code_points(text)
        letters = np.searchsorted(self._codes, codes).clip(max=len(self.alphabet) - 1)
        strangers = np.flatnonzero(self._codes[letters] != codes)
        if strangers.size:
            reason = f"{chr(codes[strangers[0]])!r} is not in the Text space's charset"
            raise BadValue(strangers[0], reason).in_lists(lengths)
        out += (lengths, letters.astype(self.row_node.stored_dtype))

    def check_lengths(self, lengths: np.ndarray) -> None:
        for index in np.flatnonzero(lengths > self.limit)[:1]:
            reason = f"{lengths[index]} characters are more than max_length={self.limit}"
            raise BadValue(index, reason)

    def joined(self, letters: np.ndarray) -> str:
        """All values end to end, from the column of their letters."""
        return str(self._codes[letters].tobytes(), "utf-32-le")

    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        lengths = next(arrays)
        return split(self.joined(next(arrays)), lengths)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
