"""Where each field of an observation goes among the sensors of a Unity ML-Agents agent.

A list that is in no other is a BufferSensor, whose rows begin with a 1, since Unity pads with zeros
and gives no lengths. An image is a sensor of its own. All else shares the agent's vector. Any other
list lies in its row, or in the vector, as its length and then room for its longest form.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.ragged import Layout
from rllib_ext.ragged.composites import Alternatives
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Categories, Numbers
from rllib_ext.ragged.lists import Characters, ListNode
from rllib_ext.ragged.node import Column, Node
from rllib_ext.ragged.numpy_ops import NUMPY
from rllib_ext.ragged.paths import Path, column_name, field_name
from rllib_ext.ragged.tables import SLOTS, Table

#: The most numbers in one sensor. Lists within lists multiply, and Unity writes them one by one.
MAX_SENSOR_SIZE = 1_000_000
#: Height, width, channels and whether channels come first, or None for what is no image.
ImageShape = Callable[[Numbers], tuple[int, int, int, bool] | None]
#: The most rows of every list without a maximum, or of each list by its dotted name.
MaxLengths = int | Mapping[str, int] | None


@dataclass(frozen=True)
class Field:
    """One column, at `offset` in a row of its sensor or of its list."""

    name: str
    column: Column
    node: Node | None
    offset: int
    #: For a list: the fields of one row, and how many rows there is room for.
    row: Sequence["Field"] = ()
    most: int = 0

    @property
    def starts(self) -> np.ndarray:
        """What the environment's categories are greater by than their column."""
        return self.node.starts.ravel() if isinstance(self.node, Categories) else np.zeros(1, int)

    @property
    def row_size(self) -> int:
        return sum(field.size for field in self.row)

    @property
    def size(self) -> int:
        return self.column.size + self.most * self.row_size


@dataclass(frozen=True)
class Sensor:
    """A buffer has one field, its list, and so has an image."""

    kind: Literal["buffer", "image", "vector"]
    #: Unity numbers an agent's sensors in the order of their names.
    name: str
    shape: tuple[int, ...]
    fields: Sequence[Field]
    channels_first: bool = True

    @property
    def full_scale(self) -> int:
        """What an image's 1 stands for. Unity's cameras give pixels from 0 to 1."""
        return 255 if self.fields[0].column.dtype == np.uint8 else 1


class SensorPlan:
    """The sensors for `layout`, in Unity's order.

    The columns under `masks` get none, and the `extras` end the vector, by their inputs' names.
    """

    def __init__(
        self,
        layout: Layout,
        masks: Collection[Path],
        extras: Mapping[str, int],
        max_lengths: MaxLengths,
        image_shape: ImageShape,
    ) -> None:
        self.layout, self._nodes = layout, dict(walk(layout.root))
        self._nodes |= {
            (*at, SLOTS): own.slots for at, own in self._nodes.items() if isinstance(own, Table)
        }
        #: Those that go to Unity's own action masks.
        self.masks = [
            own for own in layout.columns if any(own.path[: len(at)] == at for at in masks)
        ]
        #: By list, how many rows there is room for.
        self.most = self._limits(max_lengths)
        self.sensors: list[Sensor] = []
        shared = [own for own in self._columns(None) if not self._add_sensor(own, image_shape)]
        vector = self._fields(shared)
        for name, size in extras.items():
            column = Column((f"@{name}",), np.dtype(np.float32), (size,), None)
            vector.append(Field(name, column, None, sum(own.size for own in vector)))
        if size := sum(own.size for own in vector):
            # Unity gives this name, which sorts after those that begin with a digit.
            self.sensors.append(Sensor("vector", f"VectorSensor_size{size}", (size,), vector))
        for sensor in self.sensors:
            if sensor.kind != "image" and np.prod(sensor.shape, dtype=float) > MAX_SENSOR_SIZE:
                largest = max(sensor.fields, key=lambda field: field.size)
                raise SettingError(
                    f"{largest.name} cannot be flattened for Unity: its sensor would have the "
                    f"shape {sensor.shape}, and the limit is {MAX_SENSOR_SIZE:,} numbers. Lower "
                    "max_lengths."
                )

    def _limits(self, given: MaxLengths) -> dict[Path, int]:
        lists = {at: own for at, own in self._nodes.items() if isinstance(own, ListNode)}
        options = {at for at in lists if at and isinstance(self._nodes[at[:-1]], Alternatives)}
        names = {field_name(at) for at in lists if at not in options}
        by_name = {field_name(k): v for k, v in given.items()} if isinstance(given, Mapping) else {}
        default = None if isinstance(given, Mapping) else given
        for value in by_name.values() if default is None else [default]:
            if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
                raise SettingError(f"max_lengths needs whole numbers from 1, not {value!r}.")
        for name in by_name.keys() - names:
            raise SettingError(
                f"max_lengths names {name!r}, which is no list. {suggestion(name, names)}"
            )
        most, missing = dict.fromkeys(options, 1), []
        for path, node in lists.items():
            declared = getattr(node, "limit", None) or getattr(node, "capacity", None)
            if limit := by_name.get(field_name(path)) or declared or default:
                most.setdefault(path, int(limit))
            elif path not in options:
                missing.append(path)
        if missing:
            name = field_name(missing[0])
            example = f"{name}=20" if name else "20"
            raise SettingError(
                f"Unity pads each list to a fixed length, and there is none for "
                f"{', '.join(map(column_name, missing))}. Give the most rows that each may have, "
                f"as in `--max-length {example}`, or max_lengths={ {name: 20} if name else 20 } "
                "from Python."
            )
        return most

    def _columns(self, within: Path | None) -> list[Column]:
        own = (column for column in self.layout.columns if column.within == within)
        return [column for column in own if column.size and column not in self.masks]

    def _fields(self, columns: Sequence[Column]) -> list[Field]:
        fields, offset = [], 0
        for column in columns:
            path = column.path
            row = self._fields(self._columns(path)) if column.holds_lengths else ()
            node, most = self._nodes[path], self.most.get(path, 0)
            fields.append(Field(column_name(path), column, node, offset, row, most))
            offset += fields[-1].size
        return fields

    def _add_sensor(self, column: Column, image_shape: ImageShape) -> bool:
        """Whether `column` has one of its own."""
        (field,), path = self._fields([column]), column.path
        digits = max(len(str(len(self.layout.columns))), 2)
        words = re.sub("[^A-Za-z0-9]", "_", field_name(path)) or "obs"
        name = f"{len(self.sensors):0{digits}}_{words}"
        is_option = bool(path) and isinstance(self._nodes.get(path[:-1]), Alternatives)
        if column.holds_lengths and not is_option and not isinstance(field.node, Characters):
            self.sensors.append(Sensor("buffer", name, (field.most, 1 + field.row_size), [field]))
        elif isinstance(field.node, Numbers) and (image := image_shape(field.node)):
            height, width, channels, channels_first = image
            shape = (channels, height, width)
            self.sensors.append(Sensor("image", name, shape, [field], channels_first))
        else:
            return False
        return True

    def tensors(self, columns: Mapping[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
        """The inputs that Unity makes of `count` observations, from their columns and extras."""
        tensors = {}
        for index, sensor in enumerate(self.sensors):
            first = sensor.fields[0]
            if sensor.kind == "buffer":
                present = np.arange(first.most) < columns[first.name][:, None]
                tensor = np.concatenate([present[..., None], _padded(first, columns)], axis=2)
            else:
                tensor = _table(sensor.fields, columns, count)
            if sensor.kind == "image":
                tensor = tensor / sensor.full_scale
            if not sensor.channels_first:
                tensor = np.moveaxis(tensor.reshape(count, *sensor.shape[1:], -1), 3, 1)
            tensors[f"obs_{index}"] = tensor.reshape(count, *sensor.shape).astype(np.float32)
        return tensors


def _table(fields: Sequence[Field], columns: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    parts = [np.zeros((count, 0))]
    for field in fields:
        parts.append(columns[field.name].reshape(count, field.column.size) + field.starts)
        if field.most:
            parts.append(_padded(field, columns).reshape(count, field.size - 1))
    return np.concatenate(parts, axis=1)


def _padded(field: Field, columns: Mapping[str, np.ndarray]) -> np.ndarray:
    segments = NUMPY.segments(columns[field.name])
    padded = np.zeros((len(segments.lengths), field.most, field.row_size))
    padded[segments.owner, segments.position] = _table(field.row, columns, len(segments.owner))
    return padded
