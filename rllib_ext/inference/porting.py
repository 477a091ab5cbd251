"""The JSON beside an export, from which a program in any language can run it and check itself."""

import json
from collections.abc import Mapping
from functools import singledispatch
from typing import Any

import numpy as np

from rllib_ext.actions import Choices, StructuredChoices
from rllib_ext.actions.choosers import Floats
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.action_nodes import PerRow, Reread
from rllib_ext.ragged.composites import Alternatives, Network
from rllib_ext.ragged.custom import Converted
from rllib_ext.ragged.keys import key_name
from rllib_ext.ragged.leaves import Categories, Leaf
from rllib_ext.ragged.lists import Characters, Entities
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import ROWS, Path, column_name
from rllib_ext.ragged.records import Record
from rllib_ext.ragged.samples import random_batch
from rllib_ext.ragged.steps import AGENT, PAST, PREV_REWARD
from rllib_ext.ragged.tables import SLOTS, Table

from .exported import EXPORT_VERSION, MODES, ExportedPolicy, action_output
from .tensors import Batch

Json = dict[str, Any]

#: For each sample case, the most rows in a list.
CASE_LENGTHS = (3, 6, 0, 4)
_TRIES = 50
_WIDTH = 100


def schema_of(policy: ExportedPolicy, opset: int) -> Json:
    """`docs/export-format.md` explains each key."""
    choices, depth = policy.choices, policy.steps.depth
    singles = choices.tree.singles if isinstance(choices, StructuredChoices) else ()
    past = _list(PAST, _observation(policy.layout.root, (*PAST, ROWS)))
    return {
        "format": "onnx",
        "format_version": EXPORT_VERSION,
        "opset": opset,
        "inputs": {
            name: {"dtype": np.dtype(policy.dtypes[name]).name, "shape": shape[1:]}
            for name, shape in policy.shapes.items()
        },
        "observation": _observation(policy.layout.root, ()),
        "history": past | {"max_length": depth} if depth else None,
        "action": _action(policy, policy.action_layout.root, ()),
        "memory": {
            name: {mode: _next_value(name, mode) for mode in MODES}
            for name in policy.shapes
            if name.startswith(("state_in_", "prev_action_"))
        },
        "noise": {
            f"noise_{own.number}": {
                "kind": "normal" if isinstance(own, Floats) else "uniform",
                "lengths": None if own.within is None else column_name(own.within),
            }
            for own in singles
        },
        "agents": policy.steps.agents,
        "cases": _cases(policy),
    }


def _next_value(name: str, mode: str) -> str:
    return name.replace("_in_", "_out_") if name.startswith("state_in_") else f"{mode}_{name}"


def _list(path: Path | None, row: Json, stacked: bool = False) -> Json:
    lengths = None if path is None else column_name(path)
    return {"kind": "list", "lengths": lengths, "stacked": stacked, "row": row}


def _record(form: str, fields: Mapping[Any, Json]) -> Json:
    return {"kind": form, "fields": {str(key): own for key, own in fields.items()}}


@singledispatch
def _observation(node: Node, path: Path) -> Json:
    assert isinstance(node, Leaf)
    found: Json = {"kind": "array", "input": column_name(path)}
    if isinstance(node, Categories) and node.starts.any():
        found["starts"] = node.starts.ravel().tolist()
    return found


def _children(node: Node, path: Path) -> dict[Any, Json]:
    return {key: _observation(own, (*path, key)) for key, own in node.children().items()}


@_observation.register
def _fields(node: Record, path: Path) -> Json:
    return _record(node.form, _children(node, path))


@_observation.register
def _entities(node: Entities, path: Path) -> Json:
    return _list(path, _children(node, path)[ROWS], node.form == "stack")


@_observation.register
def _text(node: Characters, path: Path) -> Json:
    return _list(path, _children(node, path)[ROWS]) | {"kind": "text", "alphabet": node.alphabet}


@_observation.register
def _one_of(node: Alternatives, path: Path) -> Json:
    return {"kind": "one_of", "options": list(_children(node, path).values())}


@_observation.register
def _converted(node: Converted, path: Path) -> Json:
    return _children(node, path)["value"]


@_observation.register
def _graph(node: Network, path: Path) -> Json:
    """As the three lists of a `GraphInstance`."""
    lists = _children(node, path)
    edge = lists["edges"]["row"]["fields"]
    fields = {0: lists["nodes"], 2: _list((*path, "edges"), edge["edge_links"])}
    return _record("tuple", fields | ({1: _list(None, edge["edges"])} if node.edge else {}))


@_observation.register
def _table(node: Table, path: Path) -> Json:
    has_mask = node.present_in is not None and node.present_column is None
    return _list(path, _children(node, path)[ROWS], stacked=True) | {
        "kind": "table",
        "numbers": column_name((*path, SLOTS)),
        "gathers": [str(key) for key in node.keys],
        "mask": str(node.keys[node.present_in or 0]) if has_mask else None,
        "presence_column": node.present_column,
    }


def _action(policy: ExportedPolicy, node: Node, path: Path) -> Json:
    if isinstance(node, Record):
        fields = node.children().items()
        return _record(node.form, {key: _action(policy, own, (*path, key)) for key, own in fields})
    if isinstance(node, PerRow):
        target, _ = policy.choices.find_list(node.target, "A ForEach")
        return _list(target, _action(policy, node.row, (*path, ROWS)), node.form == "stack")
    leaf = node.leaf if isinstance(node, Reread) else node
    assert isinstance(leaf, Leaf)
    is_structured = policy.action_layout.is_structured
    outputs = {mode: action_output(None if is_structured else mode, path) for mode in MODES}
    return {"kind": "array", "shape": list(leaf.shape), **outputs}


def _cases(policy: ExportedPolicy) -> list[Json]:
    """One agent's steps from the start of an episode, with the actions of a `ModelRunner`."""
    rng, cases, checked = np.random.default_rng(0), list[Json](), policy.choices.outputs[0]
    seen = policy.watch(checked)
    policy.generator[PREV_REWARD] = lambda _: np.array([len(cases)])
    for step, longest in enumerate(CASE_LENGTHS):
        observations = _with_a_choice(policy, longest, rng)
        batch = Batch(policy.steps.agents[-1:] or [0], observations.as_dict(), None, rng, True)
        policy.run(batch, np.zeros(1, int), np.array([step == 0]))
        case = {"observation": policy.layout.unpack(observations)[0]}
        case |= {PREV_REWARD: step} if PREV_REWARD in policy.shapes else {}
        case |= {AGENT: batch.agent_ids[0]} if policy.steps.agents else {}
        cases.append(case | {"action": policy.actions(batch)[0], checked: seen[checked][0]})
    return cases


def _with_a_choice(policy: ExportedPolicy, longest: int, rng: np.random.Generator) -> RaggedBatch:
    for _ in range(_TRIES):
        batch = random_batch(policy.layout, 1, longest, rng, room_of(policy.choices))
        is_bare = any(
            own.holds_lengths and own.within is None and not array.any()
            for own, array in zip(batch.columns, batch.arrays, strict=True)
        )
        if policy.choices.idle(batch) is None and not (is_bare and longest):
            break
    return batch


def room_of(choices: Choices) -> dict[Path, int]:
    """By list, the most rows for which a padded action has room."""
    eaches = choices.tree.eaches if isinstance(choices, StructuredChoices) else ()
    room: dict[Path, int] = {}
    for each in eaches:
        if each.limit:
            room[each.target] = min(each.limit, room.get(each.target, each.limit))
    return room


def to_json(value: Any) -> str:
    """Indented for reading, but with each array of numbers on one line."""
    return _text_of(_plain(value), "") + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key_name(key)): _plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _text_of(value: Any, indent: str) -> str:
    line, inner = json.dumps(value, allow_nan=False), indent + "  "
    if len(indent + line) <= _WIDTH or "{" not in line or isinstance(value, str):
        return line
    if isinstance(value, dict):
        items = [f"{json.dumps(key)}: {_text_of(own, inner)}" for key, own in value.items()]
    else:
        items = [_text_of(own, inner) for own in value]
    return f"{line[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{line[-1]}"
