"""The node for a fixed set of fields."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from .keys import find_key, key_name
from .node import LENGTH_DTYPE, BadValue, Node, brief, is_list
from .paths import Key

_PLAIN_TYPES: dict[str, set[type]] = {"dict": {dict, OrderedDict}, "tuple": {tuple, list}}


@dataclass(frozen=True, eq=False)
class Record(Node, kind="record"):
    """A `Dict` or a `Tuple`, whose values have `keys`. Only the `fields`, by `names`, are read."""

    form: Literal["dict", "tuple"]
    keys: tuple[Key, ...]
    names: tuple[Key, ...]
    fields: tuple[Node, ...]
    #: The keys in the space's own order, if that is not theirs.
    declared: tuple[Key, ...] = ()
    #: The `repr` of each key, if some are not the names that they have in `keys`.
    spelled: tuple[str, ...] = ()
    #: For an action whose fields are chosen one after the other, their order.
    chain: tuple[Key, ...] = ()
    #: The keys that are not read, and that a dict may lack.
    optional: tuple[Key, ...] = ()

    @cached_property
    def _needed(self) -> tuple[Key, ...]:
        return tuple(key for key in self.keys if key not in self.optional)

    @cached_property
    def own_keys(self) -> dict[Key, Hashable]:
        """For each of `keys`, the key as the space has it."""
        found = map(find_key, self.spelled, self.keys) if self.spelled else self.keys
        return dict(zip(self.keys, found, strict=True))

    def children(self) -> dict[Key, Node]:
        return dict(zip(self.names, self.fields, strict=True))

    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        values = self._with_names(values)
        by_key = self._by_key(values)
        for name, field in zip(self.names, self.fields, strict=True):
            if field.source_keys():
                field.pack(values, out)
                continue
            try:
                field.pack(by_key[name], out)
            except BadValue as fault:
                raise fault.under(name) from None

    def pack_stacks(self, stacks: Sequence[Any], out: list[np.ndarray]) -> np.ndarray:
        stacks = self._with_names(stacks)
        by_key = self._by_key(stacks)
        lengths = None
        for name, field in zip(self.names, self.fields, strict=True):
            try:
                own = field.pack_stacks(stacks if field.source_keys() else by_key[name], out)
                if lengths is not None and (own != lengths).any():
                    index = int(np.argmax(own != lengths))
                    reason = f"{own[index]} rows, but {self.names[0]!r} has {lengths[index]}"
                    raise BadValue(index, reason)
            except BadValue as fault:
                raise fault.under(name) from None
            lengths = own
        return np.zeros(len(stacks), LENGTH_DTYPE) if lengths is None else lengths

    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        return self.join([field.unpack(arrays, count) for field in self.fields], count)

    def unpack_stacks(self, arrays: Iterator[np.ndarray], lengths: np.ndarray) -> list[Any]:
        parts = [field.unpack_stacks(arrays, lengths) for field in self.fields]
        return self.join(parts, len(lengths))

    def join(self, parts: Sequence[Sequence[Any]], count: int, plain: bool = False) -> list[Any]:
        """`count` records, from the values of each field. A tuple holds None where none is read.

        A `plain` dict has names for keys, whatever the space has.
        """
        by_key: dict[Key, Sequence[Any]] = {}
        for name, field, values in zip(self.names, self.fields, parts, strict=True):
            for key in field.source_keys():
                by_key[key] = list(map(itemgetter(key), values))
            if not field.source_keys():
                by_key[name] = values
        if self.form == "tuple":
            by_key = {key: by_key.get(key, [None] * count) for key in self.keys}
        rows = list(zip(*by_key.values(), strict=True)) if by_key else [()] * count
        if self.form == "tuple":
            return rows
        keys = [self.own_keys[key] for key in by_key] if self.spelled and not plain else by_key
        return [dict(zip(keys, row, strict=True)) for row in rows]

    def _with_names(self, values: Sequence[Any]) -> Sequence[Any]:
        if not self.spelled:
            return values
        return [
            {key_name(key): item for key, item in value.items()}
            if isinstance(value, Mapping)
            else value
            for value in values
        ]

    def _by_key(self, values: Sequence[Any]) -> dict[Key, list[Any]]:
        plain = set(map(type, values)) <= _PLAIN_TYPES[self.form]
        if plain and set(map(len, values)) <= {len(self.keys), len(self._needed)}:
            with suppress(KeyError):
                return self._transpose(values)
        for index, value in enumerate(values):
            if reason := self._mismatch(value):
                raise BadValue(index, reason)
        return self._transpose(values)

    def _transpose(self, values: Sequence[Any]) -> dict[Key, list[Any]]:
        return {key: [value[key] for value in values] for key in self._needed}

    def _mismatch(self, value: Any) -> str | None:
        if self.form == "tuple":
            fits = is_list(value) and len(value) == len(self.keys)
            return None if fits else f"expected a tuple of {len(self.keys)}, got {brief(value)}"
        if not isinstance(value, Mapping):
            return f"expected a dict with keys {list(self.keys)}, got {brief(value)}"
        missing = [f"missing key {key!r}" for key in self._needed if key not in value]
        extra = [f"unexpected key {brief(key)}" for key in value if key not in self.keys]
        return ", ".join(missing[:5] + extra[:5])
