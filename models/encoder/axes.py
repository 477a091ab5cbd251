"""Names for the places along a weight's axes, by which weights are carried to other spaces."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from rllib_ext.actions import ActionLayout
from rllib_ext.actions.kinds import ActionPart, DiscretePart, FloatPart

#: Names a layer as its weights' names do, but by fields and parts, and never by their order.
type Label = tuple[str, ...]

CATEGORIES, CHOICES, FLOATS = "categories", "choices", "floats"
COUNTED, POOLED = "a list that is only counted", "a list"
LOG_DEVIATIONS = "log deviations"


@dataclass(frozen=True, eq=False)
class Segment:
    """Neighbouring places that stand for one field or one part of the action.

    They are a grid of cells, such as the numbers of a Box or the branches of a MultiDiscrete.
    Each cell has `counts` places, which are numbered from `starts`.
    """

    name: str
    #: In words. A field of another kind is another field.
    kind: str
    shape: tuple[int, ...] = ()
    counts: Any = 1
    starts: Any = 0
    #: The characters that the places stand for, in place of numbers.
    alphabet: str = ""
    #: Tells apart the segments of one name. The first has none.
    aspect: tuple[str, ...] = ()
    #: The value of each place when nothing is known of the field.
    usual: float = 0.0
    #: Whether it is all zeros until it has been trained, so that what reads it must not be.
    starts_silent: bool = False
    #: For categories that are embedded: the table, and the places of each cell along the axis.
    embedding: tuple[Label, int] | None = None
    #: For a Box action: what 0 stands for, and what 1 adds.
    units: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def cell_counts(self) -> np.ndarray:
        return np.broadcast_to(np.ravel(self.counts), prod(self.shape)).astype(np.int64)

    @property
    def width(self) -> int:
        if self.embedding:
            return prod(self.shape) * self.embedding[1]
        return int(self.cell_counts.sum())


type Axis = tuple[Segment, ...]


def width_of(axis: int | Axis) -> int:
    return sum(own.width for own in axis) if isinstance(axis, tuple) else axis


def joined(axes: Iterable[Axis]) -> Axis:
    return tuple(segment for axis in axes for segment in axis)


def as_aspect(axis: Axis, aspect: str) -> Axis:
    """The same fields, where they stand a second time."""
    return tuple(replace(own, aspect=(*own.aspect, aspect)) for own in axis)


def unnamed(what: str, width: int, **more: Any) -> Axis:
    """Places that stand for no field."""
    return (Segment("", what, counts=width, aspect=(what,), **more),)


def coded_part(part: ActionPart, is_scaled: bool = True) -> Segment:
    """A part of the action as a model reads it. Its logits or its means are laid out alike."""
    if isinstance(part, FloatPart):
        centre, radius = (own.ravel() for own in part.scaling)
        units = (centre, radius) if is_scaled else None
        return Segment(part.name, FLOATS, part.leaf.shape, units=units)
    assert isinstance(part, DiscretePart)
    return Segment(part.name, CHOICES, part.leaf.shape, part.counts, part.starts)


def coded_actions(actions: ActionLayout) -> Axis:
    """The last action, as an input."""
    parts = tuple(coded_part(part, actions.scales(part)) for part in actions.parts)
    return as_aspect(parts, "last")
