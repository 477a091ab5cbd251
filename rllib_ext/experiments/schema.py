"""The JSON Schema of experiment files, from the classes that check them and their docstrings.

`python -m rllib_ext.experiments.schema` prints it.
"""

import inspect
import json
import re
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from rllib_ext.models.options import Options
from rllib_ext.rllib.curriculum import Stage
from rllib_ext.rllib.goals import SHORT_NAMES
from rllib_ext.rllib.imitation.settings import Imitate
from rllib_ext.rllib.league import League
from rllib_ext.rllib.refusals import ALGORITHMS

from .experiment import Experiment
from .search import LISTS, RANGES, TuneKeys
from .settings import setting_names
from .trial import Checkpoints

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_TEXT_BY_POLICY: Schema = {"type": "object", "additionalProperties": _TEXT}
_GOAL, _SEARCH = ({"$ref": f"#/definitions/{name}"} for name in ("goal", "search"))


def experiment_schema() -> Schema:
    """It knows every key, but not the values of RLlib's settings, nor what fits together."""
    options, imitate, stage, top = map(_section, (Options, Imitate, Stage, Experiment))
    options["properties"] = {name: _or_search(own) for name, own in options["properties"].items()}
    for name in ("teacher", "data"):
        imitate["properties"][name]["anyOf"] = [_TEXT, _TEXT_BY_POLICY]
    goals = {
        "properties": dict.fromkeys(sorted(SHORT_NAMES), _GOAL),
        "patternProperties": {"/": _GOAL},
        "additionalProperties": False,
    }
    stage["properties"]["until"] |= goals
    for name, more in {
        "run": {"enum": [*ALGORITHMS, *map(str.lower, ALGORITHMS)]},
        "stop": goals,
        "config": _object({name: {} for name in sorted(setting_names())}),
        "options": options,
        "heuristics": _TEXT_BY_POLICY,
        "self_play": _section(League) | {"required": ["sides"]},
        "imitate": imitate | {"oneOf": [{"required": ["teacher"]}, {"required": ["data"]}]},
        "curriculum": {"items": stage},
        "tune": _section(TuneKeys),
        "checkpoints": _section(Checkpoints),
    }.items():
        top["properties"][name] |= more
    number = {"type": "number"}
    search = {name: {"type": "array", "minItems": 1} for name in LISTS}
    search |= {name: {"type": "array", "minItems": 2, "items": number} for name in RANGES}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "An experiment of rllib-ext",
        **top,
        "required": ["env"],
        "patternProperties": {r"^(x-|\.)": {}},
        "definitions": {
            "goal": {"anyOf": [number, {"type": "null"}, _one_of_keys({"below": number})]},
            "search": _one_of_keys(search),
        },
    }


def schema_text() -> str:
    """As it is published."""
    return json.dumps(experiment_schema(), indent=1) + "\n"


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _one_of_keys(properties: Schema) -> Schema:
    return _object(properties) | {"minProperties": 1, "maxProperties": 1}


def _or_search(schema: Schema) -> Schema:
    """Also for the values of a mapping."""
    notes = {key: schema[key] for key in ("description", "default") if key in schema}
    plain = {key: own for key, own in schema.items() if key not in notes}
    choices = plain.get("anyOf", [plain])
    for choice in choices:
        if isinstance(values := choice.get("additionalProperties"), dict):
            choice["additionalProperties"] = _or_search(values)
    return notes | {"anyOf": [*choices, _SEARCH]}


class _AsInFiles(GenerateJsonSchema):
    def callable_schema(self, schema: Any) -> Schema:
        """A file names a class as `module:name`."""
        return dict(_TEXT)


def _section(keys: type) -> Schema:
    """Of the keys that `rllib_ext.validation.validate` accepts for this class."""
    meanings, properties = _meanings(keys), {}
    for name, hint in get_type_hints(keys, include_extras=True).items():
        if hasattr(hint, "__metadata__"):
            if name not in meanings:
                raise LookupError(f"The docstring of {keys.__name__} does not explain {name!r}.")
            adapter = TypeAdapter(hint)
            properties[name] = (
                adapter.json_schema(schema_generator=_AsInFiles)
                | {"description": meanings[name]}
                | _default(adapter, getattr(keys, name, None))
            )
    return _object(properties)


def _default(adapter: TypeAdapter[Any], value: Any) -> Schema:
    """Nothing for a value that only stands for "unset"."""
    try:
        adapter.validate_python(value, strict=True)
    except ValidationError:
        return {}
    return {} if value in (None, "", ()) else {"default": value}


def _meanings(keys: type) -> dict[str, str]:
    """By name, the entries under "Attributes:" in the docstring."""
    entries = (inspect.getdoc(keys) or "").partition("\nAttributes:\n")[2]
    found = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", entries, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in found}


if __name__ == "__main__":
    print(schema_text(), end="")
