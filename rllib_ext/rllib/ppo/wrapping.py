"""What has been added to a learner or a policy, which PPO's own loop must not leave out."""

from collections.abc import Iterable
from functools import partial
from inspect import ismethod
from typing import Any

_STUDENTS = "_rllib_ext_students"


class Mirrored(partial[Any]):
    """Wraps the method that is its last argument, in a way that PPO's own loop does too."""


def has_other_wrappers(holder: Any, methods: Iterable[str]) -> bool:
    for name in vars(holder).keys() & methods:
        own = vars(holder)[name]
        while isinstance(own, Mirrored):
            own = own.args[-1]
        if not (ismethod(own) and own.__func__ is getattr(type(holder), name)):
            return True
    return False


def students_in(holder: Any) -> dict[str, Any]:
    """By policy, those that learn from a teacher."""
    known: dict[str, Any] = vars(holder).setdefault(_STUDENTS, {})
    return known
