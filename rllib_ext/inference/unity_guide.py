"""What a Unity project must set up for an export: as data, and as a page to read."""

from collections.abc import Iterator, Sequence
from typing import Any

from rllib_ext.actions import ActionLayout
from rllib_ext.actions.kinds import DiscretePart, FloatPart
from rllib_ext.ragged.leaves import Categories, Flags
from rllib_ext.ragged.lists import Characters
from rllib_ext.ragged.paths import column_name
from rllib_ext.ragged.steps import AGENT, PREV_REWARD
from rllib_ext.ragged.tables import SLOTS

from .exported import EXPORT_VERSION
from .porting import Json
from .sensor_plan import Field, Sensor, SensorPlan


def setup_of(
    plan: SensorPlan, actions: ActionLayout, agents: Sequence[str], memory_size: int, opset: int
) -> Json:
    """The sensors in Unity's order, and what each number of them and of the actions is."""
    branches, continuous = list[Json](), list[Json]()
    for part in actions.parts:
        for index in range(part.leaf.size):
            name = column_name(part.path, "action") + f"[{index}]" * bool(part.leaf.shape)
            if isinstance(part, DiscretePart):
                size, start = part.counts[index], part.starts[index]
                branches.append({"name": name, "size": int(size), "start": int(start)})
            elif isinstance(part, FloatPart):
                low, high = part.leaf.low.flat[index], part.leaf.high.flat[index]
                continuous.append({"name": name, "range": f"{low:g} to {high:g}"})
    return {
        "format": "unity",
        "format_version": EXPORT_VERSION,
        "opset": opset,
        "sensors": [
            {"input": f"obs_{index}", "kind": own.kind, "name": own.name, "shape": list(own.shape)}
            | {"fields": _sensor_fields(own, actions, agents)}
            for index, own in enumerate(plan.sensors)
        ],
        "masks": [column_name(own.path) for own in plan.masks],
        "discrete_branches": branches,
        "continuous_actions": continuous,
        "memory_size": memory_size,
    }


def _sensor_fields(sensor: Sensor, actions: ActionLayout, agents: Sequence[str]) -> list[Json]:
    def described(field: Field, start: int = 0) -> Json:
        found = {"name": field.name, "offset": start + field.offset, "size": field.column.size}
        found["holds"] = _holds(field, actions, agents)
        if field.most:
            found |= {"max_length": field.most, "row_size": field.row_size}
            found["row"] = [described(own) for own in field.row]
        return found

    first = sensor.fields[0]
    if sensor.kind == "buffer":
        flag = {"name": first.name, "offset": 0, "size": 1, "holds": "Always 1."}
        return [flag, *(described(own, 1) for own in first.row)]
    if sensor.kind == "image":
        holds = "Its values, as they are."
        if sensor.full_scale != 1:
            holds = "Its values divided by 255, which is how a camera gives them."
        return [described(first) | {"holds": holds}]
    return [described(own) for own in sensor.fields]


def _holds(field: Field, actions: ActionLayout, agents: Sequence[str]) -> str:
    node = field.node
    if field.name == AGENT:
        return f"The agent's place, from 0, among {', '.join(agents)}."
    if field.name == PREV_REWARD:
        return "The reward since the last decision, or 0 at an episode's start."
    if node is None:
        part = actions.parts[int(field.name.rpartition("_")[2])]
        name = column_name(part.path, "action")
        return f"The last choice in each branch of {name}, or 0 at an episode's start."
    if isinstance(node, Characters):
        return f"The text's length. A character is its place, from 0, in {node.alphabet!r}."
    if field.column.holds_lengths:
        return "The number of rows." if field.most > 1 else "1 if it is there, and otherwise 0."
    if field.column.path[-1:] == (SLOTS,):
        return "The row's number in its table. Rows come in the order of these."
    order = ", with the last axis varying fastest" * (len(field.column.shape) > 1)
    if isinstance(node, Categories):
        return f"A value of {node}, not one-hot{order}."
    return f"{'0 or 1 for each flag' if isinstance(node, Flags) else f'A value of {node}'}{order}."


def guide(setup: Json, model_name: str) -> str:
    """The page for the person who sets up the agent, in Markdown."""
    vector = next((own for own in setup["sensors"] if own["kind"] == "vector"), {"shape": [0]})
    branches = setup["discrete_branches"]
    sizes = [(f"Branch {index} Size", own["size"]) for index, own in enumerate(branches)]
    blocks = [
        f"# Setting up {model_name} in Unity ML-Agents",
        "Give the agent exactly the sensors below. Unity numbers them in the order of their names, "
        "so keep those names. Numbers are in the units of the training environment.",
        "## Behavior Parameters",
        _markdown(
            ("Setting", "Value"),
            [
                ("Vector Observation: Space Size", vector["shape"][0]),
                ("Vector Observation: Stacked Vectors", 1),
                ("Actions: Continuous Actions", len(setup["continuous_actions"])),
                ("Actions: Discrete Branches", len(branches)),
                *sizes,
                ("Model", model_name),
                ("Behavior Type", "Inference Only"),
                ("Deterministic Inference", "On for the likeliest actions, and off to sample"),
            ],
        ),
    ]
    for sensor in setup["sensors"]:
        blocks += _sensor_blocks(sensor)
    blocks += ["## Actions", _markdown(("In `OnActionReceived`", "Is"), list(_actions(setup)))]
    if branches:
        fields = ", ".join(f"`{name}`" for name in setup["masks"])
        blocks.append(
            "To forbid a choice, call `SetActionEnabled(branch, choice, false)` in "
            "`WriteDiscreteActionMask`. Choices count from 0. Do so wherever the training "
            f"environment's mask did{f'. That takes the place of {fields}' if fields else ''}."
        )
    if setup["memory_size"]:
        blocks.append(
            f"The model has a memory of {setup['memory_size']} numbers, which ML-Agents keeps for "
            "each agent and clears when its episode ends."
        )
    blocks.append(
        f"To check the agent, turn on Deterministic Inference and feed it the `cases` of "
        f"{model_name}.json in turn, from the start of an episode."
    )
    return "\n\n".join(blocks) + "\n"


def _sensor_blocks(sensor: Json) -> list[str]:
    name, shape, fields = sensor["name"], sensor["shape"], sensor["fields"]
    title = f"## `{sensor['input']}`: "
    table = _markdown(("Index", "Field", "Holds"), list(_rows(fields, "")))
    if sensor["kind"] == "vector":
        how = "Add these numbers in `CollectObservations`, in this order."
        return [title + "the vector observation", how, table]
    title += f"`{fields[0]['name']}`"
    if sensor["kind"] == "buffer":
        how = (
            f"Add a Buffer Sensor with the Sensor Name `{name}`, the Observable Size {shape[1]} "
            f"and the Max Num Observables {shape[0]}. In `CollectObservations`, call its "
            "`AppendObservation` once for each row of the list, in order, with these numbers. "
            f"Unity drops any row after the first {shape[0]}."
        )
        return [title, how, table]
    channels, height, width = shape
    how = (
        f"Add a visual sensor with the Sensor Name `{name}`, the Width {width}, the Height "
        f"{height} and {channels} channel{'s' * (channels > 1)}. {fields[0]['holds']}"
    )
    return [title, how]


def _rows(fields: Sequence[Json], lead: str) -> Iterator[tuple[str, str, str]]:
    for field in fields:
        first, last = field["offset"], field["offset"] + field["size"] - 1
        holds, index = field["holds"], f"{first} to {last}" if last > first else str(first)
        if field.get("row"):
            holds += (
                f" Then comes room for {field['max_length']} of size {field['row_size']}, with "
                "zeros in what is left."
            )
        yield f"{index}{lead}", f"`{field['name']}`", holds
        yield from _rows(field.get("row", ()), f" of each `{field['name']}[]`")


def _actions(setup: Json) -> Iterator[tuple[str, str]]:
    for index, own in enumerate(setup["continuous_actions"]):
        yield f"`ContinuousActions[{index}]`", f"`{own['name']}`, from {own['range']}"
    for index, own in enumerate(setup["discrete_branches"]):
        shift = f" {'+' if own['start'] > 0 else '-'} {abs(own['start'])}" if own["start"] else ""
        yield f"`DiscreteActions[{index}]{shift}`", f"`{own['name']}`"


def _markdown(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        f"| {' | '.join(str(own).replace('|', '&#124;') for own in line)} |" for line in lines
    )
