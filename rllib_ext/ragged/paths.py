"""Names of places in an observation."""

from collections.abc import Sequence

from .keys import key_name

type Key = str | int
type Path = tuple[Key, ...]
#: How users name a field: "players.location", a sequence of keys, or "" for the whole observation.
type FieldName = str | int | Sequence[Key] | None

#: The step from a list to its rows.
ROWS = "[]"
#: The column that says which of a batch's shared items each observation has. Theirs lie under it.
SHARED: Path = ("@shared",)


def column_name(path: Path, root: str = "obs") -> str:
    """Such as `obs.players[].location`."""
    return root + "".join(ROWS if key == ROWS else f".{key}" for key in path)


def field_name(name: FieldName) -> str:
    """The dotted form of a path or of a user's name for it. Steps into rows are left out."""
    keys = name if isinstance(name, list | tuple) else [] if name is None else [name]
    return ".".join(str(key_name(key)) for key in keys if key != ROWS)


def subscripts(keys: Sequence[Key]) -> str:
    """Such as `[2]["items"][0]`."""
    return "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in keys)
