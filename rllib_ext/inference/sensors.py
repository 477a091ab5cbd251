"""The observations of an ML-Agents model: a list with one array for each sensor."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from rllib_ext.errors import ObservationError
from rllib_ext.ragged.node import brief

VECTOR = "vector_observation"
_FLOAT = np.dtype(np.float32)


class Sensors:
    """`shapes` are those of the model's observation inputs, without the batch axis."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], version: int) -> None:
        self.shapes = dict(sorted(shapes.items(), key=lambda item: (len(item[0]), item[0])))
        self.version = version
        self._plain_shapes = (
            list(self.shapes.values()) if version == 3 or len(shapes) == 1 else None
        )

    def cells(self, sensors: Any, agent_id: Hashable) -> list[bytes]:
        """A copy for each input, in the order of `shapes`. `gather` checks that all are finite."""
        if type(sensors) is list and self._plain_shapes and len(sensors) == len(self._plain_shapes):
            cells = []
            for array, shape in zip(sensors, self._plain_shapes):  # noqa: B905 (strict is slow)
                if (
                    type(array) is not np.ndarray
                    or array.dtype is not _FLOAT
                    or array.shape != shape
                ):
                    break
                cells.append(array.tobytes())
            else:
                return cells
        try:
            return [array.tobytes() for array in self._converted(sensors)]
        except ObservationError as error:
            raise ObservationError(f"{error} (agent {agent_id!r})") from None

    def stacked(self, observations: list[Any]) -> dict[str, np.ndarray] | None:
        """The inputs for many agents. None unless all sensors are as the model takes them."""
        if not self._plain_shapes or set(map(type, observations)) != {list}:
            return None
        tensors, count = {}, len(observations)
        try:
            by_sensor = zip(*observations, strict=True)
            for (name, shape), arrays in zip(self.shapes.items(), by_sensor, strict=True):
                dtypes, shapes = [own.dtype for own in arrays], [own.shape for own in arrays]
                if dtypes.count(_FLOAT) < count or shapes.count(shape) < count:
                    return None
                tensors[name] = np.frombuffer(b"".join(arrays), _FLOAT).reshape(count, *shape)
        except (AttributeError, TypeError, ValueError):
            return None
        return tensors if all(np.isfinite(own).all() for own in tensors.values()) else None

    def _converted(self, sensors: Any) -> list[np.ndarray]:
        if not isinstance(sensors, list | tuple):
            raise ObservationError(
                f"obs: expected a list with an array for each sensor, got {brief(sensors)}"
            )
        given: dict[str, tuple[str, np.ndarray]] = {}
        vectors = []
        for index, sensor in enumerate(sensors):
            array = _numbers(sensor, f"obs[{index}]")
            if self.version == 2 and array.ndim == 1 and array.size:
                vectors.append(array)
            elif self.version == 2 and array.ndim == 3:
                images = sum(name.startswith("visual") for name in given)
                given[f"visual_observation_{images}"] = f"obs[{index}]", array
            else:
                given[f"obs_{index}"] = f"obs[{index}]", array
        if vectors:
            given[VECTOR] = "obs (its vectors, joined)", np.concatenate(vectors)
        if given.keys() != self.shapes.keys():
            raise ObservationError(
                f"obs: the sensors fill {list(given)}, but the model takes {self.shapes}"
            )
        return [_fitted(*given[name], shape) for name, shape in self.shapes.items()]

    def gather(
        self, agent_ids: Sequence[Hashable], rows: Sequence[list[bytes]]
    ) -> dict[str, np.ndarray]:
        tensors = {}
        for index, (name, shape) in enumerate(self.shapes.items()):
            data = b"".join([cells[index] for cells in rows])
            tensor = tensors[name] = np.frombuffer(data, _FLOAT).reshape(len(rows), *shape)
            if not np.isfinite(tensor).all():
                agent, *place = np.argwhere(~np.isfinite(tensor))[0].tolist()
                value = tensor[(agent, *place)]
                raise ObservationError(
                    f"{name}{place}: {value} is not finite (agent {agent_ids[agent]!r})"
                )
        return tensors


def _numbers(sensor: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(sensor)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise ObservationError(f"{name}: expected an array of numbers, got {brief(sensor)}")
    return array


def _fitted(name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if len(shape) == 3 and array.ndim == 3:
        if array.shape != shape and array.shape == (*shape[1:], shape[0]):
            array = array.transpose(2, 0, 1)
        array = array / 255 if array.dtype == np.uint8 else array
    elif len(shape) == 2 and (array.shape == (0,) or array.shape[1:] == shape[1:]):
        if len(array) > shape[0]:
            raise ObservationError(
                f"{name}: {len(array)} entities are more than the model's {shape[0]}"
            )
        padded = np.zeros(shape, _FLOAT)
        padded[: len(array)] = array.reshape(-1, shape[1])
        array = padded
    if array.shape != shape:
        raise ObservationError(f"{name}: expected shape {shape}, got {array.shape}")
    return array.astype(_FLOAT)
