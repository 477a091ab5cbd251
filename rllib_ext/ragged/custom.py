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
    #: Of the space's class. Format 1 did not store it.
    module: str = ""


#: By the name of the space's class, which is all that a schema stores.
conversions: dict[str, Conversion] = {}


def register_space(
    space_class: type, to_space: Callable[[Any], Space[Any]], to_value: Callable[[Any], Any]
) -> None:
    """Teach rllib_ext a space of your own. Call it before `configure` or `ModelRunner`.

    Args:
        space_class: The class of such spaces.
        to_space: Gives the standard space that stands for one of them.
        to_value: Turns one value into a member of that standard space.

    Example:
        >>> from gymnasium.spaces import Box, Space
        >>> from rllib_ext import Layout
        >>> class Phasor(Space): ...
        >>> register_space(Phasor, lambda space: Box(-9, 9, (2,)), lambda z: [z.real, z.imag])
        >>> Layout(Phasor()).pack([1 + 2j]).arrays[0].tolist()
        [[1.0, 2.0]]
    """
    name, module = space_class.__qualname__, space_class.__module__
    if name in conversions and conversions[name].module not in ("", module):
        name = f"{module}.{name}"
    conversions[name] = Conversion(to_space, to_value, module)


def registered_name(space_class: type) -> str | None:
    """The key in `conversions` of this class, or of its nearest base that has one."""
    for ancestor in space_class.__mro__:
        name, module = ancestor.__qualname__, ancestor.__module__
        if f"{module}.{name}" in conversions:
            return f"{module}.{name}"
        # A user's class may move, as from `__main__`. A library's is another of the same name.
        is_users = module.partition(".")[0] not in ("gymnasium", "ray", "rllib_ext")
        if name in conversions and (is_users or conversions[name].module == module):
            return name
    return None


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
