"""A whole policy as the graph that Unity ML-Agents runs: from sensors to finished actions."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx

from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.actions.choices import FORBIDDEN
from rllib_ext.actions.choosers import Deciders, Each, Floats, Group, Pass, Point
from rllib_ext.actions.kinds import DiscretePart, FloatPart
from rllib_ext.errors import SettingError
from rllib_ext.inference.exported import choice_columns
from rllib_ext.inference.sensor_plan import Field, MaxLengths, Sensor, SensorPlan
from rllib_ext.models.backends.onnx_ops import Value
from rllib_ext.models.backends.padded_ops import NOWHERE, PaddedOps
from rllib_ext.models.encoder import EntityNetwork, ForwardPass
from rllib_ext.models.encoder.leaves import image_shape
from rllib_ext.models.encoder.statistics import Row
from rllib_ext.ragged.action_nodes import Reread
from rllib_ext.ragged.composites import Network
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Categories, Selection
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import ROWS, Path, subscripts
from rllib_ext.ragged.records import Record
from rllib_ext.ragged.steps import AGENT, PREV_REWARD

from .actions import drawn, finished, masked
from .layers import Memory
from .policy import BuiltIn, policy_graph

#: ML-Agents' own number for the form of its files.
VERSION = 3
#: In a mask of either form, this allows every choice.
_FREE = 2.0
#: In deviations, the most by which float32 may round a number that the model knows more finely.
_MOST_ROUNDING = 0.01


@dataclass
class UnityGraph:
    #: Its last output is `logits`, which is there to be checked and then removed.
    model: onnx.ModelProto
    plan: SensorPlan
    #: The action with a fixed number of choices in every part.
    actions: ActionLayout
    memory_size: int


def unity_graph(model: Any, session: Any, normalize: bool, max_lengths: MaxLengths) -> UnityGraph:
    """From an entity ModelV2 or RLModule. `session` is that of a TensorFlow 1 policy."""
    source = BuiltIn(model, session)
    network = source.network
    _refuse_structure(network)
    _refuse_fine_numbers(source)
    extras = _extras(network, policy_graph(model, for_sampling=False, session=session).ops.inputs)
    plan = SensorPlan(network.layout, network.choices.mask_paths, extras, max_lengths, image_shape)
    actions = _fixed_actions(network, plan)
    ops = _UnityOps(source, plan)
    forward = _SensorPass(ops, network, plan)
    head = _SideBySide(network.head, actions) if network.actions.is_structured else network.head
    logits, distribution = source.logits(
        Memory(ops), forward, _features(network, forward), head, False
    )
    if actions.discrete_parts:
        choices = Choices(network.layout, actions, mask_key="")
        logits = masked(ops, choices, logits, _forbidden(ops, actions))
    _add_actions(ops, actions, drawn(ops, actions, logits, distribution), normalize)
    ops.add_memory()
    ops.add_constant("version_number", [VERSION])
    ops.output("logits", logits, ("batch", actions.width))
    return UnityGraph(ops.model(frozen=True), plan, actions, ops.memory_size)


def _refuse_structure(network: Any) -> None:
    for chooser in network.choices.tree.root.walk() if network.actions.is_structured else ():
        name = f"action{subscripts(chooser.path)}"
        if isinstance(chooser, Each):
            raise SettingError(
                f"{name} is a ForEach, which Unity cannot express: a behaviour has a fixed number "
                "of actions. Use the ordinary export."
            )
        if isinstance(chooser, Group) and chooser.in_turn:
            raise SettingError(
                f"{name} is a Chain, which Unity cannot express: its branches are masked and "
                "chosen each by itself. Use the ordinary export."
            )


def _refuse_fine_numbers(source: BuiltIn) -> None:
    weights = source.network.weights
    for name, statistics in weights.statistics.items():
        if (
            np.can_cast(statistics.leaf.stored_dtype, np.float32)
            or "critic" in weights.labels[name]
        ):
            continue
        table = source.weights[name]()
        centres = np.abs(table[Row.CENTRE])
        if (is_lost := np.spacing(centres) * table[Row.SCALE] > _MOST_ROUNDING).any():
            raise SettingError(
                f"{weights.labels[name][-2]} lies near {centres[is_lost][0]:g}, where the float32 "
                "of Unity's sensors cannot tell its values apart. Have the environment subtract a "
                "fixed amount from it, and train again."
            )


def _extras(network: EntityNetwork, inputs: Sequence[onnx.ValueInfoProto]) -> dict[str, int]:
    """By name, the sizes of what the model sees besides observations and memory."""
    names, sizes = {own.name for own in inputs}, {}
    for index, part in enumerate(network.actions.parts):
        if f"prev_action_{index}" in names:
            if isinstance(part, FloatPart):
                raise SettingError(
                    f"Unity cannot express lstm_use_prev_action with {part.name}, a Box: the model "
                    "recalls its numbers from before they were clipped, which Unity never sees."
                )
            sizes[f"prev_action_{index}"] = part.leaf.size
    return sizes | {name: 1 for name in (PREV_REWARD, AGENT) if name in names}


def _fixed_actions(network: Any, plan: SensorPlan) -> ActionLayout:
    """A `Select` with no `n` gets a choice for every row that its sensors have room for."""
    if not network.actions.is_structured:
        return network.actions  # type: ignore[no-any-return]
    targets = {
        own.path: own.targets for own in network.choices.tree.singles if isinstance(own, Point)
    }

    def fixed(node: Node, path: Path) -> Node:
        node = node.reading if isinstance(node, Reread) else node
        if isinstance(node, Record):
            fields = [fixed(own, (*path, key)) for key, own in node.children().items()]
            return replace(node, fields=tuple(fields))
        if not isinstance(node, Selection):
            return node
        room = sum(own.capacity or plan.most[own.path] for own in targets[path])
        return Categories(
            (), node.dtype, node.counts if node.is_bounded else np.array(room), node.starts
        )

    return ActionLayout(fixed(network.actions.root, ()))


class _UnityOps(PaddedOps):
    """The inputs and outputs that a backbone asks for become parts of those that Unity knows."""

    def __init__(self, source: BuiltIn, plan: SensorPlan) -> None:
        rows = sum(own.shape[0] for own in plan.sensors if own.kind == "buffer")
        batch = "obs_0" if plan.sensors else "action_masks"
        super().__init__(source.weights, source.network.weights.constants, batch, rows)
        #: By name, the columns that the sensors hold.
        self.known: dict[str, Value] = {}
        self.memory_size = 0
        self._remembered: list[Value] = []
        self._memory: Value | None = None

    def declare(self, name: str, shape: Sequence[int]) -> Value:
        return super().input(name, "float32", ("batch", *shape))

    def input(self, name: str, dtype: Any, shape: Sequence[Any]) -> Value:
        return self.recall(shape[1]) if name.startswith("state_in_") else self.known[name]

    def output(self, name: str, value: Value, shape: Sequence[int | str]) -> None:
        if name.startswith("state_out_"):
            self.remember(value)
        else:
            super().output(name, value, shape)

    def recall(self, size: int) -> Value:
        """The next part of the memory. `remember` takes the new parts in the same order."""
        whole = Value(self, "recurrent_in", "float32")
        self._memory = self._memory or self.reshape(whole, (self.agents, -1))
        self.memory_size += size
        return self.columns(self._memory, self.memory_size - size, self.memory_size)

    def remember(self, value: Value) -> None:
        self._remembered.append(value)

    def add_memory(self) -> None:
        if self.memory_size:
            shape = (1, self.memory_size)
            self.declare("recurrent_in", shape)
            memory = self.reshape(self.concat(self._remembered), (-1, *shape))
            self.output("recurrent_out", memory, ("batch", *shape))
        self.add_constant("memory_size", [self.memory_size])

    def add_constant(self, name: str, value: Any) -> None:
        self.output(name, self.lift(value, "float32"), np.shape(value))


class _SensorPass(ForwardPass):
    """A pass whose columns are cut from the sensors, with the rows of every list padded."""

    ops: _UnityOps

    def __init__(self, ops: _UnityOps, network: EntityNetwork, plan: SensorPlan) -> None:
        layout = network.layout
        super().__init__(ops, layout, ())
        self._counts: dict[Path | None, Value] = {None: ops.agents}
        for index, sensor in enumerate(plan.sensors):
            self._read_sensor(sensor, ops.declare(f"obs_{index}", sensor.shape))
        # Unity's own masks rule out choices afterwards.
        for column in plan.masks:
            name = layout.names[layout.index[column.path]]
            ops.known[name] = ops.full([ops.agents, column.size], _FREE)
        for path, node in walk(layout.root):
            if isinstance(node, Network):
                self._unlink_padding((*path, "edges"))
        self.arrays = [ops.known.get(name) for name in layout.names]
        self.previous = [ops.known[name] for name in network.steps.previous]

    def count(self, within: Path | None) -> Value:
        return self._counts[within]

    def _read_sensor(self, sensor: Sensor, tensor: Value) -> None:
        ops, first = self.ops, sensor.fields[0]
        if sensor.kind == "vector":
            self._read(sensor.fields, tensor, 0)
        elif sensor.kind == "image":
            tensor = tensor if sensor.channels_first else ops.transpose(tensor, (0, 2, 3, 1))
            ops.known[first.name] = (
                ops.reshape(tensor, (-1, *first.column.shape)) * sensor.full_scale
            )
        else:
            rows = ops.reshape(tensor, (-1, sensor.shape[1]))
            present = ops.reshape(ops.columns(rows, 0, 1), (-1, first.most)) > 0.5
            self._add_list(first, ops.row_sum(ops.cast(present, "float32")))
            self._read(first.row, rows, 1)

    def _read(self, fields: Sequence[Field], table: Value, start: int) -> None:
        ops = self.ops
        for field in fields:
            at, column = start + field.offset, field.column
            values = ops.columns(table, at, at + column.size)
            if column.holds_lengths:
                self._add_list(field, values)
                if field.row:
                    rows = ops.columns(table, at + 1, at + field.size)
                    self._read(field.row, ops.reshape(rows, (-1, field.row_size)), 0)
                continue
            if isinstance(field.node, Categories):
                values = self._whole(values - field.starts, field.node.counts.ravel() - 1)
            ops.known[field.name] = ops.reshape(values, (-1, *column.shape))

    def _add_list(self, field: Field, lengths: Value) -> None:
        ops, column = self.ops, field.column
        ops.known[field.name] = ops.reshape(self._whole(lengths, field.most), (-1,))
        self._counts[column.path] = ops.as_count(self._counts[column.within] * field.most)

    def _whole(self, x: Value, most: Any) -> Value:
        """A graph cannot refuse a number, and padding's zeros may be no category."""
        return self.ops.cast(self.ops.clip(x, 0, most) + 0.5, "int64")

    def _unlink_padding(self, edges: Path) -> None:
        """Or an edge of padding would link a graph's first node with itself."""
        ops, names = self.ops, self.layout.names
        name, lengths = (
            names[self.layout.index[at]] for at in ((*edges, ROWS, "edge_links"), edges)
        )
        owner = ops.segments(ops.known[lengths], self.count(edges)).owner
        links = ops.cast(ops.known[name], "int64")
        ops.known[name] = ops.where(ops.reshape(owner, (-1, 1)) > -1, links, NOWHERE)


def _features(network: EntityNetwork, forward: _SensorPass) -> Value:
    """With a history, the memory holds the earlier features, as the weights no longer change."""
    ops, depth, width = forward.ops, network.steps.depth, network.root.width
    newest = copy(network)
    newest.steps = copy(network.steps)
    newest.steps.depth = 0
    features: Value = newest.features(forward)
    if not depth:
        return features
    seen = ops.concat([ops.columns(features, 0, width), ops.recall(depth * width)])
    ops.remember(ops.columns(seen, 0, depth * width))
    others = network.width - (depth + 1) * width
    return ops.concat([seen, ops.columns(features, width, width + others)]) if others else seen


@dataclass
class _SideBySide:
    """A structured head whose parts do not depend on each other, as one that gives logits."""

    head: Any
    actions: ActionLayout

    @property
    def inputs(self) -> Any:
        return self.head.inputs

    def logits(self, forward: _SensorPass, outputs: Value) -> Value:
        ops, (scorer, state) = forward.ops, self.head.begin(forward, outputs)
        numbers, pieces = ops.arange(ops.agents), []
        run, deciders = (
            Pass(forward, scorer, (), True),
            Deciders(ops.agents, {None: numbers}, numbers),
        )
        for single, part in zip(self.head.choices.tree.singles, self.actions.parts, strict=True):
            if isinstance(single, Floats):
                means, log_deviations = scorer.gaussian(single, state)
                pieces += [means, means * 0.0 + log_deviations]
            elif isinstance(single, Point):
                offer = single.offer(run, deciders, None)
                cells = offer.segments.owner * part.width + offer.values
                cells = ops.where(offer.segments.owner > -1, cells, -1)
                scores, present = (
                    ops.reshape(
                        ops.histogram(cells, ops.agents * part.width, own), (-1, part.width)
                    )
                    for own in (scorer.scores(single, state, offer), None)
                )
                pieces.append(ops.where(present > 0.5, scores, 2 * FORBIDDEN))
            else:
                pieces.append(ops.reshape(scorer.scores(single, state, None), (-1, part.width)))
        return ops.concat(pieces)


def _forbidden(ops: _UnityOps, actions: ActionLayout) -> Value:
    """From Unity's masks, which cover only the choices, 1.0 for each logit that is ruled out."""
    is_choice = choice_columns(actions)
    forbidden = 1.0 - ops.declare("action_masks", (int(is_choice.sum()),))
    if is_choice.all():
        return forbidden
    places = ops.lift(np.maximum(is_choice.cumsum() - 1, 0))
    return ops.node("Gather", forbidden, places, axis=1) * is_choice


def _add_actions(
    ops: _UnityOps, actions: ActionLayout, by_mode: dict[str, list[Value]], normalize: bool
) -> None:
    branches = [count for part in actions.discrete_parts for count in part.counts.tolist()]
    floats = sum(part.leaf.size for part in actions.parts if isinstance(part, FloatPart))
    for mode, prefix in (("sampled", ""), ("greedy", "deterministic_")):
        pairs = list(zip(actions.parts, by_mode[mode], strict=True))
        if floats:
            parts = [
                finished(ops, part, made, normalize and actions.scales(part))
                for part, made in pairs
                if isinstance(part, FloatPart)
            ]
            ops.output(f"{prefix}continuous_actions", ops.concat(parts), ("batch", floats))
        if branches:
            parts = [made for part, made in pairs if isinstance(part, DiscretePart)]
            ops.output(f"{prefix}discrete_actions", ops.concat(parts), ("batch", len(branches)))
    if floats:
        ops.add_constant("continuous_action_output_shape", [floats])
    if branches:
        ops.add_constant("discrete_action_output_shape", [branches])
