"""Many categorical distributions of any sizes, with their choices end to end, in any framework."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rllib_ext.ragged.tensors import Segments, Tensor

from .choices import FORBIDDEN

#: The noise that asks for the likeliest choice. Other noise is even from 0 to 1.
LIKELIEST = -1.0


class Offer(NamedTuple):
    #: A list for each distribution, with a row for each of its choices.
    segments: Segments
    #: For each choice, the action that it stands for, and 1.0 if it is allowed. None allows all.
    values: Tensor
    allowed: Tensor | None
    #: For a `Select`: each choice's entity, among the rows of all its lists.
    rows: Tensor | None = None


class Chosen(NamedTuple):
    """Floats for each distribution. All are 0 where nothing is allowed."""

    action: Tensor
    logp: Tensor
    entropy: Tensor
    is_open: Tensor
    #: For each choice, 1.0 if it was taken. An action that is not allowed takes none.
    taken: Tensor


def choose(ops: Any, offer: Offer, scores: Tensor, given: Tensor, draws: bool) -> Chosen:
    """`given` holds an action for each distribution, or if it `draws`, noise."""
    segments, allowed = offer.segments, offer.allowed
    owner, count = segments.owner, ops.count(segments.lengths)

    def total(x: Tensor) -> Tensor:
        return ops.histogram(owner, count, x)

    if allowed is not None:
        scores = ops.where(allowed > 0.5, scores, FORBIDDEN)
    shifted = scores - ops.gather(ops.greatest(scores, owner, count), owner)
    weights = ops.exp(shifted) if allowed is None else ops.exp(shifted) * allowed
    totals, values = total(weights), ops.cast(offer.values, "float32")
    is_open = ops.cast(totals > 0.5, "float32")
    totals = totals + (1.0 - is_open)
    if draws:
        gaps = segments.position - ops.gather(_drawn(ops, segments, weights, given, total), owner)
    else:
        gaps = values - ops.gather(given, owner)
    taken = ops.cast(gaps * gaps < 1, "float32")
    taken = taken if allowed is None else taken * allowed
    log_totals = ops.log1p(totals - 1.0)
    logp = total(taken * shifted) - log_totals
    entropy = log_totals - total(weights * shifted) / totals
    return Chosen(total(taken * values), logp, entropy, is_open, taken)


def _drawn(
    ops: Any, segments: Segments, weights: Tensor, noise: Tensor, total: Callable[[Tensor], Tensor]
) -> Tensor:
    """The place of the first choice at which the running weight passes the noise's share."""
    is_best = ops.cast(weights > 0.9999999, "float32")
    weights = ops.where(ops.gather(noise, segments.owner) < 0.0, is_best, weights)
    running = ops.cumsum(ops.cast(weights, "float64"))
    edges = ops.concat([ops.constant(np.zeros(1)), running], axis=0)
    low, high = (
        ops.gather(edges, at) for at in (segments.starts, segments.starts + segments.lengths)
    )
    point = low + (high - low) * ops.cast(ops.clip(noise, 0.0, None), "float64")
    is_past = ops.cast(running > ops.gather(point, segments.owner), "float32")
    return segments.lengths - ops.cast(total(is_past), "int64")
