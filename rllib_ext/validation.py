"""Checks settings against the annotations of a dataclass, with pydantic."""

import os
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from .errors import SettingError, suggestion

#: A field's `description` says what it must be, in the words of an error.
Positive = Annotated[int, Field(ge=1, description="a positive integer")]
Text = Annotated[str, Field(description="text")]
Section = Annotated[dict[Any, Any], Field(description="a mapping")]


@cache
def _checks(schema: type) -> dict[str, tuple[TypeAdapter[Any], str]]:
    hints = get_type_hints(schema, include_extras=True).items()
    return {
        name: (TypeAdapter(hint), hint.__metadata__[-1].description)
        for name, hint in hints
        if hasattr(hint, "__metadata__")
    }


def validate(
    schema: type, given: Mapping[str, Any], unknown: str, name: Callable[[str], str]
) -> None:
    """Nothing is converted. Errors begin with `unknown` for a key, or `name(key)` for its value."""
    checks = _checks(schema)
    for key, value in given.items():
        if key not in checks:
            raise SettingError(f"{unknown} {key!r}. {suggestion(key, checks)}")
        adapter, wanted = checks[key]
        try:
            adapter.validate_python(value, strict=True)
        except ValidationError:
            raise SettingError(f"{name(key)} must be {wanted}, not {value!r}.") from None


def validate_section(schema: type, given: Mapping[str, Any], section: str) -> None:
    """One top-level key of an experiment."""
    validate(schema, given, f"{section} has no key", f"{section}.{{}}".format)


def whole_path(path: Any, setting: str = "") -> str:
    """One that means the same in a process with another working folder."""
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"{setting} must be a path, not {path!r}.")
    return str(Path(path).expanduser().absolute())
