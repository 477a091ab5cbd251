"""Observations to ragged columns and back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rllib_ext.errors import ObservationError, SpaceError, suggestion

from .batch import RaggedBatch, blank_cell
from .node import BadValue, Node, brief, is_list
from .paths import FieldName, Path, column_name, field_name, subscripts
from .schema import from_schema, to_schema
from .spaces import TableSpecs, describe


class Layout:
    """How observations of `space` become a few flat columns.

    Args:
        space: An observation space.
        ignore: The fields to leave out, such as "players.note".
        tables: Padded arrays to read as lists. By the name of a 2-D array, such a table is
            `{"presence_column": 0}`. By a new name beside parallel arrays, it is
            `{"fields": ["x", "hp"], "mask": "alive"}`.

    Attributes:
        names: The name of each column, in the order of a batch's arrays.

    Example:
        >>> from gymnasium.spaces import Discrete, Sequence
        >>> batch = Layout(Sequence(Discrete(5))).pack([[4, 0], [], [2]])
        >>> {name: array.tolist() for name, array in batch.as_dict().items()}
        {'obs': [2, 0, 1], 'obs[]': [4, 0, 2]}
    """

    def __init__(
        self, space: Any, *, ignore: Iterable[FieldName] = (), tables: TableSpecs | None = None
    ) -> None:
        self.root = space if isinstance(space, Node) else describe(space, ignore, tables)
        self.columns = tuple(self.root.columns((), None))
        if not self.columns:
            raise SpaceError("The space has no field to read.")
        self.names = tuple(column_name(column.path) for column in self.columns)
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise SpaceError(f"Two fields of the space are both called {twice}.")
        #: The place of each column in a batch, by path.
        self.index = {column.path: index for index, column in enumerate(self.columns)}

    def pack(
        self, observations: Sequence[Any], source: Callable[[int], str] | None = None
    ) -> RaggedBatch:
        """Check and copy a list of raw observations.

        Args:
            observations: Members of the space.
            source: From an observation's index, the words by which an error names it.

        Returns:
            An array for each of `names`. A list's own holds its lengths, and those under it hold
            the rows of all observations, joined.

        Raises:
            ObservationError: If one does not fit the space. The message names the field.
        """
        if not is_list(observations):
            raise ObservationError(f"Expected a list of observations, got {brief(observations)}.")
        arrays: list[np.ndarray] = []
        try:
            self.root.pack(observations, arrays)
        except BadValue as fault:
            raise observation_error(fault, source) from None
        return RaggedBatch(self.columns, arrays, len(observations))

    def unpack(self, batch: RaggedBatch) -> list[Any]:
        """The observations of `batch`, in the form that the space samples them."""
        return self.root.unpack(iter(batch.arrays), batch.count)

    def from_rows(self, rows: np.ndarray) -> RaggedBatch:
        """The batch that `RaggedBatch.to_rows` made `rows` from: RLlib's `obs` column."""
        return RaggedBatch.from_rows(self.columns, rows)

    def blank_rows(self, count: int) -> np.ndarray:
        """Rows for `count` observations of zeros and empty lists."""
        return np.tile(np.array([list(map(blank_cell, self.columns))], object), (count, 1))

    def schema(self) -> dict[str, Any]:
        """Versioned JSON data from which `from_schema` rebuilds this layout."""
        return to_schema(self.root)

    @classmethod
    def from_schema(cls, schema: Mapping[str, Any]) -> "Layout":
        """The layout whose `schema()` this is."""
        return cls(from_schema(schema))

    def find(self, name: FieldName, kind: Any, wanted_by: str) -> tuple[Path, Any]:
        """The path and node of the outermost field called `name` that is an instance of `kind`."""
        fields: dict[str, tuple[Path, Node]] = {}
        for path, node in walk(self.root):
            if isinstance(node, kind):
                fields.setdefault(field_name(path), (path, node))
        if field_name(name) not in fields:
            hint = suggestion(field_name(name), fields)
            raise SpaceError(f"{wanted_by} names {field_name(name)!r}, no field that fits. {hint}")
        return fields[field_name(name)]


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Every node with its path, each before its children."""
    yield path, node
    for key, child in node.children().items():
        yield from walk(child, (*path, key))


def observation_error(fault: BadValue, source: Callable[[int], str] | None) -> ObservationError:
    origin = source(fault.index) if source else f"observation {fault.index} of the batch"
    return ObservationError(f"obs{subscripts(fault.keys)}: {fault.reason} ({origin})")
