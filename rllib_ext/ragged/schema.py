"""Nodes as versioned, plain JSON data."""

import dataclasses
from typing import Any

import numpy as np

from rllib_ext.errors import FormatError

from .node import Node

SCHEMA_VERSION = 2


def to_schema(root: Node) -> dict[str, Any]:
    return {"version": SCHEMA_VERSION, "root": _encode(root)}


def from_schema(schema: Any) -> Node:
    try:
        if schema["version"] not in range(1, SCHEMA_VERSION + 1):
            raise FormatError(
                f"The schema has version {schema['version']!r}, and this release of rllib_ext "
                f"reads up to version {SCHEMA_VERSION}. Upgrade rllib_ext."
            )
        root = _decode(schema["root"])
    except FormatError:
        raise
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"The schema is damaged: {error!r}") from error
    if not isinstance(root, Node):
        raise FormatError("The schema is damaged: its root is no node.")
    return root


def _encode(value: Any) -> Any:
    if isinstance(value, Node):
        fields = dataclasses.fields(value)  # type: ignore[arg-type]
        return {"kind": value.kind} | {
            field.name: _encode(getattr(value, field.name))
            for field in fields
            if field.default != () or getattr(value, field.name)
        }
    if isinstance(value, np.ndarray):
        flat = value.ravel()
        values = (flat[:1] if (flat == flat[:1]).all() else flat).tolist()
        # JSON has no infinity.
        values = [str(number) if np.isinf(number) else number for number in values]
        return {"dtype": str(value.dtype), "shape": list(value.shape), "values": values}
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "kind" in value:
        fields = {name: _decode(field) for name, field in value.items() if name != "kind"}
        return Node.kinds[value["kind"]](**fields)
    values = [float(number) if isinstance(number, str) else number for number in value["values"]]
    array = np.array(values, value["dtype"])
    if len(array) == 1:
        return np.broadcast_to(array[0], value["shape"])
    return array.reshape(value["shape"])
