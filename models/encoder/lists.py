"""Encoders of records and lists."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rllib_ext.errors import SettingError
from rllib_ext.ragged.leaves import Categories
from rllib_ext.ragged.paths import ROWS, Path, column_name

from .axes import COUNTED, POOLED, Axis, Segment, as_aspect, joined, unnamed
from .forward_pass import Field, ForwardPass
from .ops import Ops, Tensor
from .weights import Initial, Linear, Role, Weights

#: The leading places of a list that each have a code of their own.
NAMED_PLACES = 8
#: Small first weights are soon outgrown. With the usual gain of 2, learning takes half as long
#: again.
_GAIN = 1 / 3


class Joined:
    """A record: its fields side by side."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = fields
        self.width = sum(field.width for field in fields)
        self.axis = joined(field.axis for field in fields)

    def parts(self, forward: ForwardPass) -> list[Tensor]:
        return [field(forward) for field in self.fields]

    def __call__(self, forward: ForwardPass) -> Tensor:
        return self.join(forward, self.parts(forward))

    @staticmethod
    def join(forward: ForwardPass, parts: list[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else forward.ops.concat(parts)


class Ones:
    """Stands in where a row or an observation has no field, so that every layer has an input."""

    width = 1
    axis = unnamed("ones", width, usual=1.0)

    def __init__(self, within: Path | None) -> None:
        self.within = within

    def __call__(self, forward: ForwardPass) -> Tensor:
        ops = forward.ops
        if self.within is None:
            index = ops.arange(forward.count(None))
        else:
            index = forward.segments(self.within).owner
        return ops.reshape(ops.cast(index * 0 + 1, "float32"), (-1, 1))


class Place:
    """Where a row stands: a code for each leading place, and a number rising to 1 at the end."""

    width = NAMED_PLACES + 1
    axis = unnamed("place", width)

    def __init__(self, weights: Weights, path: Path) -> None:
        self.path = path
        self.codes = weights.constant("places", np.eye(NAMED_PLACES + 1, NAMED_PLACES))

    def parts(self, forward: ForwardPass) -> list[Tensor]:
        ops, segments = forward.ops, forward.segments(self.path)
        codes = ops.gather(
            ops.weight(self.codes), ops.clip(forward.slots(self.path), None, NAMED_PLACES)
        )
        remaining = ops.gather(segments.lengths, segments.owner) - segments.position
        return [codes, 1.0 / ops.reshape(ops.cast(remaining, "float32"), (-1, 1))]


class Pooled:
    """A list: two layers that all rows share, then their maximum, mean and number."""

    kind = POOLED

    def __init__(
        self, weights: Weights, path: Path, fields: Sequence[Field], width: int, position: bool
    ) -> None:
        self.path, self.width = path, 2 * width + 1
        self.row = Joined(fields or [Ones(path)])
        self.place = Place(weights, path) if position else None
        muted = Place.width if position else 0
        self.axis: Axis = (Segment(weights.field, self.kind, counts=self.width),)
        inputs = self.row.axis + Place.axis * position
        self.first = Linear(weights.under("first"), inputs, width, _GAIN, muted)
        self.second = Linear(weights.under("second"), width, width, _GAIN)

    def inputs(self, forward: ForwardPass) -> Tensor:
        forward.fields[self.path] = self.row.parts(forward)
        places = self.place.parts(forward) if self.place else []
        return forward.ops.concat(forward.fields[self.path] + places)

    def embed(self, forward: ForwardPass) -> Tensor:
        """Each row on its own, before the last ReLU."""
        ops = forward.ops
        if forward.first_layer:
            rows = [forward.count(self.path)]
            return self.second(ops, next(forward.first_layer(self, forward, rows)))
        return self.second(ops, ops.relu(self.first(ops, self.inputs(forward))))

    def __call__(self, forward: ForwardPass) -> Tensor:
        ops, segments = forward.ops, forward.segments(self.path)
        if self.path not in forward.rows and forward.pooled and self.kind == POOLED:
            forward.rows[self.path], maximum, total = forward.pooled(self, forward)
        else:
            if self.path not in forward.rows:
                forward.rows[self.path] = [ops.relu(self.embed(forward))]
            maximum, total = ops.pool(forward.encoded(self.path), segments)
        lengths = ops.reshape(ops.cast(segments.lengths, "float32"), (-1, 1))
        mean = total / ops.clip(lengths, 1.0, None)
        return ops.concat([maximum, mean, ops.log1p(lengths)])


class Bag:
    """An inner list of a few kinds, such as items. Counting them needs no network for each row."""

    MAX_KINDS = 16
    _ORDER_WIDTH = 8

    def __init__(self, weights: Weights, path: Path, row: Categories, position: bool) -> None:
        self.path, self.kinds = path, int(row.counts)
        kinds, totals = self.kinds, Segment(weights.field, COUNTED, (), row.counts, row.starts)
        self.axis: Axis = (totals,)
        #: That of a row's one-hot code.
        self.row_axis = as_aspect(self.axis, "row")
        self.width = kinds + self._ORDER_WIDTH * position
        self.cells = kinds * (NAMED_PLACES + 1 if position else 1)
        self.order = None
        if position:
            self.totals = weights.constant("totals", np.tile(np.eye(kinds), (NAMED_PLACES + 1, 1)))
            self.order = weights.add("order", Initial((self.cells, self._ORDER_WIDTH)))
            by_place = replace(totals, shape=(NAMED_PLACES + 1,), aspect=("by place",))
            weights.declare(Role(self.order, inputs=(by_place,)))
            order = replace(totals, counts=self._ORDER_WIDTH, starts=0, starts_silent=True)
            self.axis += as_aspect((order,), "order")

    def inputs(self, forward: ForwardPass) -> list[Tensor]:
        """The number of each kind, and if order matters, which kinds are at each place."""
        ops, segments = forward.ops, forward.segments(self.path)
        cell = segments.owner * self.cells + ops.cast(forward.column((*self.path, ROWS)), "int64")
        if self.order:
            cell = cell + ops.clip(segments.position, None, NAMED_PLACES) * self.kinds
        size = ops.count(segments.lengths) * self.cells
        counts = ops.reshape(ops.histogram(cell, size), (-1, self.cells))
        if not self.order:
            return [ops.log1p(counts)]
        # Capped, since the last place counts all later rows, of which there may be thousands.
        return [ops.log1p(ops.linear(counts, ops.weight(self.totals))), ops.clip(counts, None, 1.0)]

    def __call__(self, forward: ForwardPass) -> Tensor:
        ops, (totals, *by_place) = forward.ops, self.inputs(forward)
        if not self.order:
            return totals
        return ops.concat([totals, ops.linear(by_place[0], ops.weight(self.order))])


class Trigrams:
    """A character of a text, with the two before it."""

    def __init__(self, path: Path, character: Field) -> None:
        self.path, self.character = path, character
        self.width = 3 * character.width
        own = character.axis
        self.axis: Axis = own + as_aspect(own, "1 before") + as_aspect(own, "2 before")

    def __call__(self, forward: ForwardPass) -> Tensor:
        ops, position = forward.ops, forward.segments(self.path).position
        parts = [self.character(forward)]
        previous = ops.clip(ops.arange(ops.count(position)) - 1, 0, None)
        has_previous = ops.reshape(ops.cast(position > 0, "float32"), (-1, 1))
        for _ in range(2):
            parts.append(ops.gather(parts[-1], previous) * has_previous)
        return ops.concat(parts)


def one_hot(ops: Ops, numbers: Tensor, kinds: int) -> Tensor:
    gaps = ops.reshape(ops.cast(numbers, "int64"), (-1, 1)) - ops.arange(kinds)
    return ops.cast(gaps * gaps < 1, "float32")


def rows_of(forward: ForwardPass, path: Path, bags: Mapping[Path, Bag]) -> Tensor:
    """A list's encoded rows. Those of one that is only counted are one-hot."""
    if bag := bags.get(path):
        return one_hot(forward.ops, forward.column((*path, ROWS)), bag.kinds)
    if path not in forward.rows:
        raise SettingError(f"The encoder makes no rows of {column_name(path)}.")
    return forward.encoded(path)
