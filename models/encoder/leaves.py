"""Encoders of single columns."""

from dataclasses import replace
from typing import Any

import numpy as np

from rllib_ext.errors import SpaceError
from rllib_ext.ragged.leaves import Categories, Leaf, Numbers
from rllib_ext.ragged.paths import ROWS, Path, column_name

from .axes import CATEGORIES, Axis, Segment
from .forward_pass import ForwardPass
from .ops import Ops, Tensor
from .statistics import FLOAT_LIMIT, Row, Statistics
from .weights import Initial, Linear, Role, Weights

#: More categories than this get a learned embedding in place of a one-hot code.
MAX_ONE_HOT = 64
MAX_CATEGORIES = 10_000_000


def signed_log(ops: Ops, x: Tensor) -> Tensor:
    return ops.sign(x) * ops.log1p(ops.abs(x))


class Scaled:
    """Numbers, standardised by their running `statistics`."""

    def __init__(self, weights: Weights, path: Path, statistics: Statistics) -> None:
        self.path, self.width = path, statistics.leaf.size
        stored = statistics.leaf.stored_dtype
        self.dtype = "float32" if np.can_cast(stored, np.float32) else "float64"
        #: Bytes, such as pixels, have no outliers, and there may be very many.
        self.squashes = stored.itemsize > 1
        kind = "numbers" if self.squashes else "numbers of one byte"
        self.axis: Axis = (Segment(weights.field, kind, statistics.leaf.shape),)
        self.name = weights.running(statistics, self.axis)

    def __call__(self, forward: ForwardPass) -> Tensor:
        return self.standardized(forward, self.read(forward, self.path))

    def read(self, forward: ForwardPass, path: Path) -> Tensor:
        ops = forward.ops
        return ops.cast(ops.reshape(forward.column(path), (-1, self.width)), self.dtype)

    def finite(self, forward: ForwardPass, path: Path) -> Tensor:
        """As `read`, fit for taking differences."""
        return forward.ops.clip(self.read(forward, path), -FLOAT_LIMIT, FLOAT_LIMIT)

    def standardized(self, forward: ForwardPass, x: Tensor) -> Tensor:
        ops = forward.ops
        ops.note(self.name, x, None if ROWS in self.path else forward)
        table = ops.statistics(self.name)
        # Shift before rounding to float32, or Box(1e9, 1e9 + 10) would hold one value.
        x = ops.cast(x - ops.cast(table(Row.CENTRE), self.dtype), "float32")
        if self.dtype == "float64":
            x = x - table(Row.REMAINDER)
        x = x * table(Row.SCALE)
        if not self.squashes:
            return x
        size = ops.minimum(ops.abs(x), table(Row.CEILING))
        within = ops.minimum(size, table(Row.LINEAR))
        squashed = ops.sign(x) * (within + ops.log1p(size - within))
        return squashed * table(Row.GAIN) + table(Row.SHIFT)


class Unscaled:
    """Flags, as they are."""

    def __init__(self, weights: Weights, path: Path, leaf: Leaf) -> None:
        self.path, self.width = path, leaf.size
        self.axis: Axis = (Segment(weights.field, "flags", leaf.shape),)

    def __call__(self, forward: ForwardPass) -> Tensor:
        return forward.ops.cast(
            forward.ops.reshape(forward.column(self.path), (-1, self.width)), "float32"
        )


class Coded:
    """Categories: one-hot where there are few, and embedded where there are many."""

    def __init__(
        self,
        weights: Weights,
        path: Path,
        leaf: Categories,
        width: int,
        least: int = 0,
        alphabet: str = "",
    ) -> None:
        """The branches of an embedding share `width`, but each has at `least` so many numbers."""
        counts = leaf.counts.ravel()
        self.path, self.branches, total = path, len(counts), int(counts.sum())
        if total > MAX_CATEGORIES:
            raise SpaceError(
                f"{column_name(path)} has {total} categories, and the limit is {MAX_CATEGORIES}. "
                "Declare a quantity as a Box, and leave an id out with the option 'ignore'."
            )
        self.offsets = weights.constant("offsets", counts.cumsum() - counts, "int64")
        self.table, self.width = None, total
        segment = Segment(weights.field, CATEGORIES, leaf.shape, counts, leaf.starts, alphabet)
        self.is_embedded = counts.max() > MAX_ONE_HOT
        if self.is_embedded:
            each = max(width // self.branches, 4, least)
            self.table = weights.add("embedding", Initial((total, each), 0.5))
            self.width = self.branches * each
            table = weights.declare(Role(self.table, inputs=(segment,)))
            segment = replace(segment, embedding=(table, each))
        elif self.branches == 1:
            self.table = weights.constant("one_hot", np.eye(total))
        self.axis: Axis = (segment,)

    def __call__(self, forward: ForwardPass) -> Tensor:
        ops = forward.ops
        index = ops.cast(forward.column(self.path), "int64")
        if self.branches > 1:
            index = ops.reshape(index, (-1, self.branches)) + ops.weight(self.offsets)
        if self.table:
            codes = ops.gather(ops.weight(self.table), ops.reshape(index, (-1,)))
        else:
            rows = ops.count(index)
            index = index + ops.reshape(ops.arange(rows) * self.width, (-1, 1))
            codes = ops.histogram(ops.reshape(index, (-1,)), rows * self.width)
        return ops.reshape(codes, (-1, self.width))


def image_shape(leaf: Numbers) -> tuple[int, int, int, bool] | None:
    """Height, width, channels and whether channels come first, if `leaf` looks like an image."""
    shape = leaf.shape
    if len(shape) == 2 and leaf.dtype == "uint8" and min(shape) >= 16:
        return shape[0], shape[1], 1, False
    if len(shape) != 3:
        return None
    channels_first = shape[0] < shape[1] == shape[2] or 4 >= shape[0] < shape[2]
    height, width, channels = (*shape[1:], shape[0]) if channels_first else shape
    return (height, width, channels, channels_first) if min(height, width) >= 5 else None


class Image:
    """3 x 3 convolutions that halve the picture down to 8 x 8, then one dense layer."""

    kind = "an image"

    def __init__(self, weights: Weights, path: Path, statistics: Statistics, width: int) -> None:
        shape = image_shape(leaf := statistics.leaf)
        assert shape
        height, across, channels, self.channels_first = shape
        self.pixels = Scaled(
            weights, path, replace(statistics, channels=(channels, self.channels_first))
        )
        self.shape = leaf.shape if self.channels_first else (height, across, channels)
        self.layers: list[tuple[str, str, int]] = []
        plan, self.flat = self._plan(height, across)
        for outputs, stride in plan:
            layer = weights.under(f"convolution{len(self.layers)}")
            kernel = Initial((3, 3, channels, outputs), np.sqrt(2 / (9 * channels)))
            self.layers.append(
                (layer.add("kernel", kernel), layer.add("bias", Initial((outputs,))), stride)
            )
            channels = outputs
        self.width = 4 * width
        self.dense = Linear(weights.under("dense"), self.flat, self.width)
        kind = f"{self.kind} shaped {leaf.shape}"
        self.axis: Axis = (Segment(weights.field, kind, counts=self.width),)

    def _plan(self, height: int, across: int) -> tuple[list[tuple[int, int]], int]:
        """Each convolution's channels and stride, and the inputs of the dense layer."""
        plan: list[tuple[int, int]] = []
        while len(plan) < 2 or max(height, across) > 8:
            stride = 2 if max(height, across) > (4 if plan else 8) else 1
            plan.append((min(16 * 2 ** len(plan), 32), stride))
            height, across = -(-height // stride), -(-across // stride)
        return plan, height * across * plan[-1][0]

    def _flattened(self, forward: ForwardPass, x: Tensor) -> Tensor:
        return forward.ops.reshape(x, (-1, self.flat))

    def __call__(self, forward: ForwardPass) -> Tensor:
        ops = forward.ops
        x = ops.reshape(self.pixels(forward), (-1, *self.shape))
        if self.channels_first:
            x = ops.transpose(x, (0, 2, 3, 1))
        for kernel, bias, stride in self.layers:
            x = ops.relu(ops.convolve(x, ops.weight(kernel), ops.weight(bias), stride))
        return ops.relu(self.dense(ops, self._flattened(forward, x)))


class UsersOwn:
    """An encoder from the option `encoders`."""

    def __init__(self, weights: Weights, path: Path, leaf: Any, encoder: Any) -> None:
        self.path, self.encoder = path, encoder
        self.width = int(encoder.width)
        kind = f"a {leaf.shape} array for {type(encoder).__name__}, of the option 'encoders'"
        self.axis: Axis = (Segment(weights.field, kind, counts=self.width),)
        weights.users_own[weights.label] = encoder

    def __call__(self, forward: ForwardPass) -> Tensor:
        return self.encoder(forward.ops, forward.column(self.path))
