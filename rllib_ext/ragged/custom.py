"""Spaces of the user's own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from rllib_ext.errors import SpaceError

from .node import BadValue, Node, brief
from .paths import Key


class Conversion(NamedTuple):
    to_space: Callable[[Any], Space[Any]]
    to_value: Callable[[Any], Any]


#: By the name of the space's class, which is all that a schema stores.
conversions: dict[str, Conversion] = {}


def register_space(
    space_class: type, to_space: Callable[[Any], Space[Any]], to_value: Callable[[Any], Any]
) -> None:
    """Read spaces of `space_class` as the standard space `to_space(space)`.

    `to_value(value)` turns one value into a member of that standard space.
    """
    conversions[space_class.__qualname__] = Conversion(to_space, to_value)


@dataclass(frozen=True, eq=False)
class Converted(Node, kind="converted"):
    """A registered space. It unpacks to values of its standard space."""

    name: str
    standard: Node

    def children(self) -> dict[Key, Node]:
        return {"value": self.standard}

    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        if self.name not in conversions:
            raise SpaceError(f"Call rllib_ext.register_space for {self.name} in this process.")
        converted = []
        for index, value in enumerate(values):
            try:
                converted.append(conversions[self.name].to_value(value))
            except Exception as error:
                reason = f"converting {brief(value)} as a {self.name} raised {error!r}"
                raise BadValue(index, reason) from error
        self.standard.pack(converted, out)

    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        return self.standard.unpack(arrays, count)
