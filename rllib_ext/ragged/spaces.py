"""From Gymnasium spaces to nodes."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_ext.errors import SpaceError, suggestion

from .action_nodes import PerRow
from .action_spaces import Chain, ForEach
from .composites import Alternatives, Network
from .custom import Converted, conversions, registered_name
from .keys import key_name, remember_key
from .leaves import Categories, Flags, Leaf, Numbers, Selection
from .lists import Characters, Entities
from .node import Node
from .paths import ROWS, FieldName, Key, Path, column_name, field_name
from .records import Record
from .select import Select
from .tables import Table

MAX_DEPTH = 32
MAX_FIELDS = 10_000
ACTION_ADVICE = (
    "Build actions from Discrete, MultiDiscrete, MultiBinary, Box, Select, Dict, Tuple, ForEach "
    "and Chain. The option 'for_each' reads a Sequence as a ForEach."
)

TableSpecs = Mapping[str, Mapping[str, Any]]


def describe(
    space: Any,
    ignore: Iterable[FieldName] = (),
    tables: TableSpecs | None = None,
    root_name: str = "obs",
    critic_only: Iterable[FieldName] = (),
) -> Node:
    """The node that packs values of `space`. `Layout` explains the options."""
    reader = _Reader(ignore, tables or {}, root_name, critic_only)
    root = reader.read(space, ())
    named = {"critic_only": reader.optional, "ignore": reader.ignore, "tables": set(reader.tables)}
    for option, names in named.items():
        for name in sorted(names - reader.used):
            hint = suggestion(name, reader.seen - {""})
            raise SpaceError(f"The option {option!r} names {name!r}, which is no field. {hint}")
    return root


class _Reader:
    def __init__(
        self,
        ignore: Iterable[FieldName],
        tables: TableSpecs,
        root_name: str,
        optional: Iterable[FieldName],
    ) -> None:
        self.root_name = root_name
        self.optional = set(map(field_name, optional))
        self.ignore = set(map(field_name, ignore)) | self.optional
        self.tables = {field_name(name): spec for name, spec in tables.items()}
        self.seen: set[str] = set()
        self.used: set[str] = set()
        self.count = 0

    def read(self, space: Any, path: Path) -> Node:
        self.count += 1
        if len(path) > MAX_DEPTH:
            raise SpaceError(f"The space is nested more than {MAX_DEPTH} deep.")
        if self.count > MAX_FIELDS:
            raise SpaceError(f"The space has more than {MAX_FIELDS} fields. Use a list or a Box.")
        name = field_name(path)
        self.seen.add(name)
        if registered := registered_name(type(space)):
            standard = conversions[registered].to_space(space)
            return Converted(registered, self.read(standard, (*path, "value")))
        node = _node(space, path, self)
        if isinstance(node, Leaf) and name in self.tables and "fields" not in self.tables[name]:
            self.used.add(name)
            return _table(name, self.tables[name], {None: node})
        return node

    def record(self, form: Any, members: Mapping[Key, Any], path: Path) -> Record:
        fields: dict[Key, Node] = {}
        for key, space in members.items():
            name = field_name((*path, key))
            if name in self.ignore:
                self.used.add(name)
            else:
                fields[key] = self.read(space, (*path, key))
        for name, spec in self.tables.items():
            parent, _, key = name.rpartition(".")
            if "fields" in spec and parent == field_name(path) and name not in self.used:
                self.used.add(name)
                table = _table(name, spec, _take_arrays(name, spec, fields))
                if key in fields:
                    raise SpaceError(f"The table {name!r} has the name of another field.")
                fields[key] = table
        optional = [
            key for key in members if form == "dict" and field_name((*path, key)) in self.optional
        ]
        return Record(
            form, tuple(members), tuple(fields), tuple(fields.values()), optional=tuple(optional)
        )


def _take_arrays(name: str, spec: Mapping[str, Any], fields: dict[Key, Node]) -> dict[Any, Node]:
    keys = list(map(key_name, [*spec["fields"], *([spec["mask"]] if "mask" in spec else [])]))
    for key in keys:
        if key not in fields:
            hint = suggestion(key, fields)
            raise SpaceError(f"The table {name!r} names {key!r}, which is not beside it. {hint}")
    return {key: fields.pop(key) for key in dict.fromkeys(keys)}


def _table(name: str, spec: Mapping[str, Any], parts: Mapping[Any, Node]) -> Table:
    known = ("fields", "mask") if "fields" in spec else ("presence_column",)
    for key in spec.keys() - known:
        raise SpaceError(f"The table {name!r} cannot have {key!r}. {suggestion(key, known)}")
    arrays = tuple(part for part in parts.values() if isinstance(part, Leaf) and part.shape)
    if len(arrays) < len(parts) or len({array.shape[0] for array in arrays}) != 1:
        raise SpaceError(f"The table {name!r} needs arrays whose first axes are equally long.")
    keys = tuple(key for key in parts if key is not None)
    if "mask" in spec:
        mask = keys.index(key_name(spec["mask"]))
        if arrays[mask].size != arrays[mask].shape[0] or len(arrays) == 1:
            raise SpaceError(f"The table {name!r} needs fields, and a mask of one value a row.")
        return Table(keys, arrays, mask)
    if "presence_column" not in spec:
        return Table(keys, arrays)
    column, shape = spec["presence_column"], arrays[0].shape
    if len(shape) != 2 or column not in range(-shape[1], shape[1]):
        raise SpaceError(f"The table {name!r}, of shape {shape}, has no column {column!r}.")
    return Table(keys, arrays, 0, column)


@singledispatch
def _node(space: Any, path: Path, reader: _Reader) -> Node:
    # RLlib's `Repeated` is known by its shape, so that reading one needs no Ray.
    if hasattr(space, "child_space") and hasattr(space, "max_len"):
        return Entities(reader.read(space.child_space, (*path, ROWS)), "list", int(space.max_len))
    advice = (
        "Describe it with rllib_ext.register_space, or leave it out with the option 'ignore'."
        if reader.root_name == "obs"
        else ACTION_ADVICE
    )
    raise SpaceError(
        f"{column_name(path, reader.root_name)} is a {type(space).__name__}, which rllib_ext does "
        f"not support. {advice}"
    )


@_node.register
def _box(space: spaces.Box, path: Path, reader: _Reader) -> Node:
    return Numbers(space.shape, str(space.dtype), np.asarray(space.low), np.asarray(space.high))


@_node.register(spaces.Discrete)
def _discrete(space: Any, path: Path, reader: _Reader) -> Node:
    counts, starts = np.array(space.n, np.int64), np.array(space.start, np.int64)
    if isinstance(space, Select):
        return Selection((), str(space.dtype), counts, starts, space.path)
    return Categories((), str(space.dtype), counts, starts)


@_node.register
def _multi_discrete(space: spaces.MultiDiscrete, path: Path, reader: _Reader) -> Node:
    counts, starts = space.nvec.astype(np.int64), space.start.astype(np.int64)
    return Categories(space.shape, str(space.dtype), counts, starts)


@_node.register
def _multi_binary(space: spaces.MultiBinary, path: Path, reader: _Reader) -> Node:
    return Flags(tuple(map(int, space.shape)))


@_node.register
def _dict(space: spaces.Dict, path: Path, reader: _Reader) -> Node:
    keys: dict[Key, Any] = {}
    for key in space:
        name = key_name(key)
        if name == ROWS or name in keys or (name != key and " at 0x" in str(name)):
            raise SpaceError(
                f"{column_name(path, reader.root_name)} has the key {key!r}, which has no name of "
                "its own. Use another key, or give its class a __repr__."
            )
        keys[name] = key
    # Sorted, so that equal spaces give equal columns, in the order of RLlib's action distributions.
    names = sorted(keys, key=lambda name: (isinstance(name, str), name))
    is_plain = all(name == key for name, key in keys.items())
    return replace(
        reader.record("dict", {name: space[keys[name]] for name in names}, path),
        declared=() if list(keys) == names else tuple(keys),
        spelled=() if is_plain else tuple(remember_key(keys[name]) for name in names),
        chain=tuple(keys) if isinstance(space, Chain) else (),
    )


@_node.register
def _tuple(space: spaces.Tuple, path: Path, reader: _Reader) -> Node:
    return reader.record("tuple", dict(enumerate(space.spaces)), path)


@_node.register
def _sequence(space: spaces.Sequence, path: Path, reader: _Reader) -> Node:
    row = reader.read(space.feature_space, (*path, ROWS))
    if isinstance(space, ForEach):
        return PerRow(row, "list", target=space.path)
    return Entities(row, "stack" if space.stack else "tuple")


@_node.register
def _text(space: spaces.Text, path: Path, reader: _Reader) -> Node:
    return Characters("".join(sorted(space.character_set)), space.max_length)


@_node.register
def _graph(space: spaces.Graph, path: Path, reader: _Reader) -> Node:
    node, edge = (
        None if part is None else _node(part, path, reader)
        for part in (space.node_space, space.edge_space)
    )
    if not isinstance(node, Leaf) or not isinstance(edge, Leaf | None):
        raise SpaceError(f"The nodes and edges of {column_name(path)} must be Box or Discrete.")
    return Network(node, edge)


@_node.register
def _one_of(space: spaces.OneOf, path: Path, reader: _Reader) -> Node:
    options = enumerate(space.spaces)
    return Alternatives(tuple(reader.read(option, (*path, key, ROWS)) for key, option in options))
