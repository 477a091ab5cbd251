"""The tensors of Unity ML-Agents, as the columns and the memory that a model reads."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.actions.kinds import ActionPart
from rllib_ext.errors import SettingError
from rllib_ext.inference.sensor_plan import Field, Sensor, SensorPlan
from rllib_ext.models.backends.onnx_ops import Read, Value
from rllib_ext.models.backends.padded_ops import NOWHERE, PaddedOps
from rllib_ext.models.encoder import ForwardPass
from rllib_ext.models.encoder.network import EncoderNetwork, Network
from rllib_ext.models.encoder.statistics import Row
from rllib_ext.ragged import composites
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Categories
from rllib_ext.ragged.node import Column
from rllib_ext.ragged.paths import ROWS, Path, column_name

#: In deviations, the most by which float32 may round a number that the model knows more finely.
_MOST_ROUNDING = 0.01


class UnityOps(PaddedOps):
    """The inputs and outputs that a backbone asks for become parts of those that Unity knows."""

    def __init__(self, plan: SensorPlan, choices: Choices, actions: ActionLayout) -> None:
        """`actions` are those of `choices`, as Unity has them."""
        rows = sum(own.shape[0] for own in plan.sensors if own.kind == "buffer")
        super().__init__({}, {}, "obs_0" if plan.sensors else "action_masks", rows)
        #: By name, the columns that the sensors hold, with the rows of every list padded.
        self.known: dict[str, Value] = {}
        #: The number of those rows.
        self.counts: dict[Path | None, Value] = {None: self.agents}
        self.memory_size = 0
        self._remembered: list[Value] = []
        self._memory: Value | None = None
        for index, sensor in enumerate(plan.sensors):
            self._read_sensor(sensor, self.declare(f"obs_{index}", sensor.shape))
        for path, node in walk(plan.layout.root):
            if isinstance(node, composites.Network):
                self._unlink_padding((*path, "edges"))
        if width := sum(part.width for part in actions.discrete_parts):
            #: Unity's own, with 1.0 for each choice that is allowed.
            self.masks = self.declare("action_masks", (width,))
        for column in (own for own in plan.masks if own.size):
            self.known[column_name(column.path)] = self._mask_field(column, choices, actions)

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

    def _read_sensor(self, sensor: Sensor, tensor: Value) -> None:
        first = sensor.fields[0]
        if sensor.kind == "vector":
            self._read(sensor.fields, tensor, 0)
        elif sensor.kind == "image":
            tensor = tensor if sensor.channels_first else self.transpose(tensor, (0, 2, 3, 1))
            self.known[first.name] = (
                self.reshape(tensor, (-1, *first.column.shape)) * sensor.full_scale
            )
        else:
            rows = self.reshape(tensor, (-1, sensor.shape[1]))
            present = self.reshape(self.columns(rows, 0, 1), (-1, first.most)) > 0.5
            self._add_list(first, self.row_sum(self.cast(present, "float32")))
            self._read(first.row, rows, 1)

    def _read(self, fields: Sequence[Field], table: Value, start: int) -> None:
        for field in fields:
            at, column = start + field.offset, field.column
            values = self.columns(table, at, at + column.size)
            if column.holds_lengths:
                self._add_list(field, values)
                if field.row:
                    rows = self.columns(table, at + 1, at + field.size)
                    self._read(field.row, self.reshape(rows, (-1, field.row_size)), 0)
                continue
            if isinstance(field.node, Categories):
                values = self._whole(values - field.starts, field.node.counts.ravel() - 1)
            self.known[field.name] = self.reshape(values, (-1, *column.shape))

    def _add_list(self, field: Field, lengths: Value) -> None:
        column = field.column
        self.known[field.name] = self.reshape(self._whole(lengths, field.most), (-1,))
        self.counts[column.path] = self.as_count(self.counts[column.within] * field.most)

    def _whole(self, x: Value, most: Any) -> Value:
        """A graph cannot refuse a number, and padding's zeros may be no category."""
        return self.cast(self.clip(x, 0, most) + 0.5, "int64")

    def _mask_field(self, column: Column, choices: Choices, actions: ActionLayout) -> Value:
        """The field that Unity's masks stand for, since a model of the user's own may read it."""
        on, off = np.zeros((2, column.size), np.int64)
        is_known, by_flag = np.zeros((2, column.size), np.float32)
        for path, pieces in choices.masks.items():
            earlier = takewhile(partial(_lies_outside, path), actions.discrete_parts)
            start = sum(part.width for part in earlier)
            for piece in pieces:
                step, own = 1 + piece.by_flag, slice(piece.start, piece.stop)
                places = start + step * np.arange(piece.stop - piece.start)
                start += step * len(places)
                if piece.path == column.path:
                    off[own], on[own] = places, places + piece.by_flag
                    is_known[own], by_flag[own] = 1, piece.by_flag
        may_be_on, may_be_off = (
            self.node("Gather", self.masks, self.lift(own), axis=1) for own in (on, off)
        )
        # A flag that may be both on and off has a 2. Earlier frames of a stack have ones.
        values = may_be_on * (may_be_off * by_flag + 1.0) * is_known + (1 - is_known)
        return self.reshape(values, (-1, *column.shape))

    def _unlink_padding(self, edges: Path) -> None:
        """Or an edge of padding would link a graph's first node with itself."""
        name, lengths = column_name((*edges, ROWS, "edge_links")), column_name(edges)
        owner = self.segments(self.known[lengths], self.counts[edges]).owner
        links = self.cast(self.known[name], "int64")
        self.known[name] = self.where(self.reshape(owner, (-1, 1)) > -1, links, NOWHERE)


def _lies_outside(path: Path, part: ActionPart) -> bool:
    return part.path[: len(path)] != path


class SensorPass(ForwardPass):
    """A pass of `network` over the sensors."""

    ops: UnityOps

    def __init__(self, ops: UnityOps, network: Network) -> None:
        layout = network.layout
        for name, column in zip(layout.names, layout.columns, strict=True):
            if column.size and name not in ops.known:
                raise SettingError(
                    f"Unity has no sensor for {name}. Give configure the same options 'tables' and "
                    "'ignore' as the EntityEncoder."
                )
        super().__init__(ops, layout, [ops.known.get(name) for name in layout.names])
        self.previous = [ops.known[name] for name in network.steps.previous]

    def count(self, within: Path | None) -> Value:
        return self.ops.counts[within]


def encode(
    ops: UnityOps, network: EncoderNetwork, weights: Mapping[str, Read]
) -> tuple[Value, SensorPass]:
    """The features. With a history, memory holds the earlier ones, as weights no longer change."""
    _refuse_fine_numbers(network, weights)
    ops.use(weights, network.weights.constants)
    forward, depth, width = SensorPass(ops, network), network.steps.depth, network.root.width
    newest = copy(network)
    newest.steps = copy(network.steps)
    newest.steps.depth = 0
    features: Value = newest.features(forward)
    if not depth:
        return features, forward
    seen = ops.concat([ops.columns(features, 0, width), ops.recall(depth * width)])
    ops.remember(ops.columns(seen, 0, depth * width))
    if others := network.width - (depth + 1) * width:
        seen = ops.concat([seen, ops.columns(features, width, width + others)])
    return seen, forward


def _refuse_fine_numbers(network: EncoderNetwork, weights: Mapping[str, Read]) -> None:
    for name, statistics in network.weights.statistics.items():
        label = network.weights.labels[name]
        if np.can_cast(statistics.leaf.stored_dtype, np.float32) or label[0] == "critic":
            continue
        table = weights[name]()
        centres = np.abs(table[Row.CENTRE])
        if (is_lost := np.spacing(centres) * table[Row.SCALE] > _MOST_ROUNDING).any():
            raise SettingError(
                f"{label[-2]} lies near {centres[is_lost][0]:g}, where the float32 of Unity's "
                "sensors cannot tell its values apart. Have the environment subtract a fixed "
                "amount from it, and train again."
            )
