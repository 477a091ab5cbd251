"""The errors that a user's input can cause."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something that the user supplied is wrong, so trying again cannot help."""


class ObservationError(InputError):
    """An observation does not fit its space. It is a `ValueError` that names the field.

    Example:
        >>> from gymnasium.spaces import Dict, Discrete
        >>> from rllib_ext import Layout
        >>> try:
        ...     Layout(Dict(kind=Discrete(3))).pack([{"kind": 7}])
        ... except ObservationError as error:
        ...     print(error)
        obs["kind"]: ...
    """


class ActionError(InputError):
    """A hand-written policy failed, or gave an action that does not fit its space."""


class SpaceError(InputError):
    """A space cannot be read, or an option names a field that it lacks."""


class SettingError(InputError):
    """A setting is unknown, has a bad value, or cannot be honoured."""


class FormatError(InputError):
    """A stored file is damaged, foreign, or from a later release."""


class DamagedError(FormatError):
    """A checkpoint is not as it was written."""


class CheckpointWarning(UserWarning):
    """A damaged checkpoint was passed over."""


class DivergenceError(InputError, FloatingPointError):
    """A policy's weights or outputs are not finite."""


class NoProgressError(InputError):
    """Training goes on, but makes no steps."""


def suggestion(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known name, or all of them if they are few."""
    names = sorted(map(str, known))
    nearest = get_close_matches(str(name), names, n=1, cutoff=0.6 if len(names) <= 12 else 0.0)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else "There is nothing to choose from."
