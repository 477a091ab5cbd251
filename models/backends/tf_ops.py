"""The entity network in TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rllib_ext.actions.choices import FORBIDDEN
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.batch import is_shared, item_bytes
from rllib_ext.ragged.paths import SHARED
from rllib_ext.ragged.rows import are_rows

from ..encoder import ForwardPass, Segments, Tensor
from ..encoder.network import Network
from ..encoder.recording import Recording


class TFOps(Recording, tf.Module):
    """Holds the network's weights, and binds `Ops`, eagerly or in a graph."""

    def __init__(self, network: Network, prefix: str = "", masks_width: int = 0) -> None:
        """`masks_width` is that of the masks from infos, which packed rows may hold."""
        super().__init__(name="entities")
        self.masks_width = masks_width
        # A closure, as `tf.Module` would search an attribute for variables and wrap its lists.
        self._network: Callable[[], Any] = lambda: network
        self.weights = {
            name: tf.Variable(
                tf.random.normal(initial.shape) * initial.deviation + initial.mean,
                name=f"{prefix}/{name}" if prefix else name,
            )
            for name, initial in network.weights.trainable.items()
        }
        self.weights |= {
            name: tf.Variable(
                statistics.initial(), trainable=False, name=f"{prefix}/{name}" if prefix else name
            )
            for name, statistics in network.weights.statistics.items()
        }
        #: In a TensorFlow 1 graph: each field's values as the policy acts, and the session.
        self.__dict__.update(placed={}, session=None)

    @property
    def network(self) -> Any:
        return self._network()

    def read(self, observations: Any) -> ForwardPass:
        """Rows are a (batch, columns) tensor of strings, whose decoding needs no retracing."""
        layout = self._network().steps
        if isinstance(observations, RaggedBatch):
            arrays = list(map(self.tensor, observations.arrays))
            return ForwardPass.of_steps(self, layout, arrays, observations.forbidden)
        rows, arrays, forbidden = self.tensor(observations), [], None
        for index, column in enumerate(layout.columns):
            cells = rows[:, index]
            if column.path == SHARED:
                keys, owners = tf.unique(cells, tf.int64)
                places = self.arange(self.count(owners))
                firsts = tf.math.unsorted_segment_min(places, owners, self.count(keys))
                arrays.append(owners)
                continue
            if is_shared(column):
                cells = tf.gather(cells, firsts)
            if index == 0 and self.masks_width:
                size = item_bytes(column)
                padded = tf.io.decode_raw(cells, tf.uint8, fixed_length=size + self.masks_width)
                cells, forbidden = tf.strings.substr(cells, 0, size), padded[:, size:]
            data = tf.strings.reduce_join(cells)
            if column.dtype.kind == "u" and column.dtype.itemsize > 2:
                values = tf.bitcast(tf.io.decode_raw(data, column.dtype.name[1:]), column.dtype)
            else:
                values = tf.io.decode_raw(data, column.dtype)
            arrays.append(tf.reshape(values, (-1, *column.shape)) if column.size else values)
        return ForwardPass.of_steps(self, layout, arrays, forbidden)

    def encode(self, observations: Any) -> tuple[Tensor, ForwardPass]:
        forward = self.read(observations)
        return self._network().features(forward), forward

    @staticmethod
    def are_rows(value: Any) -> bool:
        return are_rows(value) or bool(tf.is_tensor(value) and value.dtype == tf.string)

    def blank_rows(self, like: Tensor) -> Tensor:
        """As many blank observations as `like` has rows."""
        return tf.tile(self._network().steps.blank_rows(1), (tf.shape(like)[0], 1))

    def is_tensor(self, value: Any) -> bool:
        return bool(tf.is_tensor(value))

    def is_float(self, x: Tensor) -> bool:
        return bool(x.dtype.is_floating)

    def tensor(self, value: Any) -> Tensor:
        return tf.convert_to_tensor(value)

    def nonzero(self, x: Tensor) -> Tensor:
        return tf.where(x)[:, 0]

    def longest(self, lengths: Tensor) -> Tensor:
        return tf.maximum(tf.reduce_max(lengths), 1)

    def spread(self, x: Tensor, places: Tensor, count: Any) -> Tensor:
        return tf.scatter_nd(places[:, None], x, self._shape([count, *x.shape[1:]]))

    def _shape(self, sizes: Sequence[Any]) -> Any:
        if all(isinstance(size, int) for size in sizes):
            return tf.constant(sizes, tf.int64)
        return tf.stack([tf.cast(size, tf.int64) for size in sizes])

    def weight(self, name: str) -> Tensor:
        if name in self.weights:
            return tf.convert_to_tensor(self.weights[name])
        return tf.constant(self._network().weights.constants[name])

    constant = tensor

    def statistics(self, name: str) -> Callable[[int], Tensor]:
        rows: list[Tensor] = tf.unstack(self.weight(name))
        return rows.__getitem__

    def note(self, name: str, x: Tensor, whole: ForwardPass | None) -> None:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            self.placed.setdefault(name, x)
        elif self.noted is not None and tf.executing_eagerly():
            super().note(name, x.numpy(), whole)

    def note_in_session(self, feeds: dict[Any, Any]) -> None:
        for name, x in self.session.run(self.placed, feeds).items():
            super().note(name, x, None)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return np.asarray(x)

    def read_statistics(self, name: str) -> np.ndarray:
        table = self.weights[name]
        return np.asarray(self.session.run(table) if self.session else table.numpy())

    def write_statistics(self, name: str, table: np.ndarray) -> None:
        variable = self.weights[name]
        if self.session:  # A graph that has run takes no new operation.
            self.session.run(variable.initializer, {variable.initializer.inputs[1]: table})
        else:
            variable.assign(table)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return tf.cast(x, dtype)

    def count(self, x: Tensor) -> Tensor:
        return tf.shape(x, tf.int64)[0]

    def arange(self, count: Any) -> Tensor:
        return tf.range(count, dtype=tf.int64)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return tf.reshape(
            x, shape if all(isinstance(n, int) for n in shape) else self._shape(shape)
        )

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return tf.transpose(x, axes)

    def concat(self, parts: Sequence[Tensor], axis: int = 1) -> Tensor:
        return tf.concat(parts, axis)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop]

    def gather(self, x: Tensor, index: Tensor) -> Tensor:
        # The identity makes the gradient dense, which RLlib's clipping and statistics need.
        return tf.gather(_dense_gradient(x) if x.dtype.is_floating else x, index)

    def row_sum(self, x: Tensor) -> Tensor:
        return tf.reduce_sum(x, 1, keepdims=True)

    def argmax(self, x: Tensor) -> Tensor:
        return tf.argmax(x, 1)[:, None]

    def clip(self, x: Tensor, low: float | None, high: float | None) -> Tensor:
        x = x if low is None else tf.maximum(x, low)
        return x if high is None else tf.minimum(x, high)

    def minimum(self, x: Tensor, other: Tensor) -> Tensor:
        return tf.minimum(x, other)

    def abs(self, x: Tensor) -> Tensor:
        return tf.abs(x)

    def sign(self, x: Tensor) -> Tensor:
        return tf.sign(x)

    def where(self, condition: Tensor, x: Tensor, otherwise: Any) -> Tensor:
        return tf.where(condition, x, otherwise)

    def relu(self, x: Tensor) -> Tensor:
        return tf.nn.relu(x)

    def log1p(self, x: Tensor) -> Tensor:
        return tf.math.log1p(x)

    def exp(self, x: Tensor) -> Tensor:
        return tf.exp(x)

    def cumsum(self, x: Tensor) -> Tensor:
        return tf.cumsum(x)

    def greatest(self, x: Tensor, index: Tensor, size: Any) -> Tensor:
        return tf.math.unsorted_segment_max(tf.stop_gradient(x), index, size)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return x @ weight if bias is None else x @ weight + bias

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        mean, variance = tf.nn.moments(x, [1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * gain + bias

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor, stride: int) -> Tensor:
        # One blank picture more, since TensorFlow gives no pictures the wrong shape.
        more = tf.concat([x, tf.zeros((1, *x.shape[1:]))], axis=0)
        return tf.nn.conv2d(more, kernel, stride, [[0, 0], [1, 1], [1, 1], [0, 0]])[:-1] + bias

    def segments(self, lengths: Tensor, rows: Any) -> Segments:
        starts = tf.cumsum(lengths, exclusive=True)
        places = self.arange(tf.reduce_sum(lengths) if rows is None else rows)
        # Each list that starts at or before a row adds one. `tf.repeat` would pad to the longest.
        marks = tf.math.unsorted_segment_sum(tf.ones_like(starts), starts, self.count(places) + 1)
        owner = tf.cumsum(marks)[:-1] - 1
        return Segments(lengths, starts, owner, places - tf.gather(starts, owner))

    def histogram(self, index: Tensor, size: Any, values: Tensor | None = None) -> Tensor:
        values = tf.ones_like(index, tf.float32) if values is None else values
        return tf.scatter_nd(index[:, None], values, tf.cast([size], tf.int64))

    def segment_sum(self, x: Tensor, owner: Tensor, count: Any) -> Tensor:
        return tf.math.unsorted_segment_sum(x, owner, count)

    def pool(self, x: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        arguments = (x, segments.owner, self.count(segments.lengths))
        return tf.maximum(tf.math.unsorted_segment_max(*arguments), 0.0), self.segment_sum(
            *arguments
        )

    def attend(self, qkv: Tensor, segments: Segments, heads: int, width: int) -> Tensor:
        """Lists are padded to the batch's longest."""
        count = self.count(segments.lengths)
        longest = self.longest(segments.lengths)
        places = segments.owner * longest + segments.position
        padded = self.segment_sum(qkv, places, count * longest)
        padded = tf.reshape(padded, (count, longest, 3, heads, width // heads))
        q, k, v = tf.unstack(tf.transpose(padded, (2, 0, 3, 1, 4)), 3)
        present = tf.sequence_mask(segments.lengths, longest)[:, None, None, :]
        scores = tf.matmul(q, k, transpose_b=True) * (width // heads) ** -0.5
        mixed = tf.nn.softmax(tf.where(present, scores, FORBIDDEN)) @ v
        return self.gather(tf.reshape(tf.transpose(mixed, (0, 2, 1, 3)), (-1, width)), places)


@tf.custom_gradient
def _dense_gradient(x: Tensor) -> tuple[Tensor, Any]:
    return tf.identity(x), tf.convert_to_tensor
