"""Keys of a `Dict` that are neither text nor integers, such as members of an `Enum`.

A layout knows each by a plain name. A schema also stores its `repr`, by which it is found again.
"""

import ast
from collections.abc import Hashable, Iterator
from enum import Enum
from numbers import Integral
from typing import Any

#: By `repr`, those of the spaces that this process has read.
_known: dict[str, Hashable] = {}


def key_name(key: Any) -> str | int:
    """The text or the integer that `key` equals, or else a name for it."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, Integral):
        return int(key)
    return key.name if isinstance(key, Enum) else repr(key)


def remember_key(key: Hashable) -> str:
    """The text by which `find_key` finds it."""
    _known[repr(key)] = key
    return repr(key)


def find_key(text: str, otherwise: Hashable) -> Hashable:
    """Imports nothing: an `Enum` is found only if its class is loaded."""
    if text in _known:
        return _known[text]
    try:
        literal: Hashable = ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return next((member for member in _members(Enum) if repr(member) == text), otherwise)
    return literal


def _members(kind: type[Enum]) -> Iterator[Enum]:
    yield from kind
    for subclass in kind.__subclasses__():
        yield from _members(subclass)
