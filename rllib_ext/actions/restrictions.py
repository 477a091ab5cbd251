"""Each part of an action beside the observation: its head, and what masks and lists allow it.

A `forward` is an encoder's `ForwardPass`, in any framework. A sampler asks at every step, and numpy
answers sooner, so `offered` has a twin for the host. A property test holds the two equal.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.ragged.tables import SLOTS

from .kinds import ActionPart
from .masks import MaskSlice


def allowed_by(masks: Sequence[MaskSlice], forward: Any) -> Any:
    """For each row that has these masks, 1.0 for the choices that they allow, and else 0.0."""
    ops = forward.ops
    pieces = []
    for mask in masks:
        size = forward.layout.columns[forward.layout.index[mask.path]].size
        values = ops.cast(ops.reshape(forward.column(mask.path), (-1, size)), "float32")
        values = ops.columns(values, mask.start, mask.stop)
        if mask.by_flag:  # A flag may be off unless this is 1, and on unless it is 0.
            flags = ops.reshape(values, (-1, 1))
            pairs = ops.concat([(flags - 1.0) * (flags - 1.0), flags * flags])
            values = ops.reshape(pairs, (-1, 2 * (mask.stop - mask.start)))
        pieces.append(values)
    return ops.cast(ops.concat(pieces) > 0.0, "float32")


@dataclass(frozen=True)
class Restriction:
    """One part of the action, with the masks that cover it."""

    part: ActionPart
    masks: tuple[MaskSlice, ...]
    #: Its logits, among those of the whole action.
    span: slice
    #: The list that it picks from, if any.
    target: Any = None

    def scores(self, forward: Any, outputs: Any, inputs: int) -> Any:
        """From the backbone's `inputs` numbers for it, to (batch, `part.width`)."""
        return outputs

    def offered(self, forward: Any) -> Any:
        """(batch, `part.width`), with 1.0 for what the observation allows and 0.0 for the rest."""
        ops, width = forward.ops, self.part.width
        if not self.masks:
            everything = ops.arange(forward.count(None) * width) > -1
            return ops.reshape(ops.cast(everything, "float32"), (-1, width))
        return allowed_by(self.masks, forward)

    def offered_on_host(self, layout: Layout, batch: RaggedBatch) -> np.ndarray:
        """As `offered`, in booleans, and with the masks from infos."""
        if self.masks:
            pieces = [mask.allowed(batch.arrays[layout.index[mask.path]]) for mask in self.masks]
            offered = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        else:
            offered = np.ones((len(batch), self.part.width), bool)
        if batch.forbidden is not None:
            offered &= ~batch.forbidden[:, self.span]
        return offered


class SelectRestriction(Restriction):
    """A `Select`. Only the entities of `target` can be picked, and 0 where there is none."""

    def scores(self, forward: Any, outputs: Any, inputs: int) -> Any:
        ops, rows = forward.ops, forward.encoded(self.target)
        queries = ops.gather(outputs * inputs**-0.5, forward.segments(self.target).owner)
        return self._by_slot(forward, ops.reshape(ops.row_sum(rows * queries), (-1,)))

    def offered(self, forward: Any) -> Any:
        ops, present = forward.ops, self._by_slot(forward, None)
        is_empty = 1.0 - ops.clip(ops.row_sum(present), None, 1.0)
        first = ops.cast(ops.arange(self.part.width) < 1, "float32")
        return super().offered(forward) * present + is_empty * first

    def _by_slot(self, forward: Any, values: Any) -> Any:
        """(batch, n): each row's value, by default 1, at its number. Rows past `n` fall off."""
        ops, width = forward.ops, self.part.width
        slots = ops.clip(forward.slots(self.target), None, width)
        cells = forward.segments(self.target).owner * (width + 1) + slots
        spread = ops.histogram(cells, forward.count(None) * (width + 1), values)
        return ops.columns(ops.reshape(spread, (-1, width + 1)), 0, width)

    def offered_on_host(self, layout: Layout, batch: RaggedBatch) -> np.ndarray:
        lengths, width = batch.arrays[layout.index[self.target]], self.part.width
        if (*self.target, SLOTS) in layout.index:
            slots = batch.arrays[layout.index[(*self.target, SLOTS)]].astype(np.int64)
            present = np.zeros((len(batch), width + 1), bool)
            present[np.repeat(np.arange(len(batch)), lengths), slots.clip(max=width)] = True
            present = present[:, :width]
        else:
            present = np.arange(width) < lengths[:, None]
        offered: np.ndarray = super().offered_on_host(layout, batch) & present
        offered[~present.any(axis=1), 0] = True
        return offered
