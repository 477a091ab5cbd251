"""From the backbone's output to the inputs of the action distribution."""

from rllib_ext.actions.choices import FORBIDDEN, Choices, Restriction

from .forward_pass import ForwardPass
from .ops import Tensor
from .weights import Weights


class Head:
    """For a `Select`, the backbone gives a query of `width` numbers, which scores each entity."""

    def __init__(self, choices: Choices, width: int, weights: Weights) -> None:
        self.choices, self.scale = choices, width**-0.5
        self.floor = weights.constant("floor", choices.floor)
        #: What the backbone must output for each part of the action.
        self.inputs = [part.head_inputs(width) for part in choices.actions.parts]
        self.selects = any(restriction.target is not None for restriction in choices.restrictions)

    def logits(self, forward: ForwardPass, outputs: Tensor) -> Tensor:
        """(batch, sum of `inputs`) to (batch, the distribution's inputs)."""
        return self.masked(forward, self.scores(forward, outputs))

    def narrows(self, forward: ForwardPass) -> bool:
        """Whether anything may be forbidden."""
        return self.choices.limited or forward.forbidden is not None

    def masked(self, forward: ForwardPass, scores: Tensor) -> Tensor:
        if not self.narrows(forward):
            return scores
        ops = forward.ops
        # However low an allowed choice scores, it stays above the forbidden ones.
        return ops.where(
            self.allowed(forward), ops.clip(scores, FORBIDDEN / 2, None), ops.weight(self.floor)
        )

    def scores(self, forward: ForwardPass, outputs: Tensor) -> Tensor:
        """As `logits`, with nothing forbidden."""
        if not self.selects:
            return outputs
        ops, parts, start = forward.ops, [], 0
        for restriction, width in zip(self.choices.restrictions, self.inputs, strict=True):
            part = ops.columns(outputs, start, start + width)
            if restriction.target is not None:
                queries = ops.gather(part * self.scale, forward.segments(restriction.target).owner)
                scores = ops.row_sum(forward.rows[restriction.target] * queries)
                part = _by_slot(forward, restriction, ops.reshape(scores, (-1,)))
            parts.append(part)
            start += width
        return ops.concat(parts)

    def allowed(self, forward: ForwardPass) -> Tensor:
        """For each logit, whether masks and lists allow it. A float's inputs are all allowed."""
        ops, allowed = forward.ops, 1.0
        if self.choices.limited:
            allowed = ops.concat(
                [_allowed(forward, restriction) for restriction in self.choices.restrictions]
            )
        if forward.forbidden is not None:
            allowed = allowed - ops.cast(forward.forbidden, "float32")
        return allowed > 0.5


def _allowed(forward: ForwardPass, restriction: Restriction) -> Tensor:
    ops, count, width = forward.ops, forward.count(None), restriction.part.width
    if restriction.masks:
        pieces = []
        for mask in restriction.masks:
            size = forward.layout.columns[forward.layout.index[mask.path]].size
            values = ops.cast(ops.reshape(forward.column(mask.path), (-1, size)), "float32")
            values = ops.columns(values, mask.start, mask.stop)
            if mask.by_flag:  # A flag may be off unless this is 1, and on unless it is 0.
                flags = ops.reshape(values, (-1, 1))
                pairs = ops.concat([(flags - 1.0) * (flags - 1.0), flags * flags])
                values = ops.reshape(pairs, (-1, 2 * (mask.stop - mask.start)))
            pieces.append(values)
        allowed = ops.cast(ops.concat(pieces) > 0.0, "float32")
    else:
        allowed = ops.reshape(ops.cast(ops.arange(count * width) > -1, "float32"), (-1, width))
    if restriction.target is None:
        return allowed
    present = _by_slot(forward, restriction, None)
    is_empty = 1.0 - ops.clip(ops.row_sum(present), None, 1.0)
    return allowed * present + is_empty * ops.cast(ops.arange(width) < 1, "float32")


def _by_slot(forward: ForwardPass, restriction: Restriction, values: Tensor | None) -> Tensor:
    """(batch, n): each row's value, by default 1, at its number. Rows past `n` fall off the end."""
    assert restriction.target is not None
    ops, width = forward.ops, restriction.part.width
    slots = ops.clip(forward.slots(restriction.target), None, width)
    cells = forward.segments(restriction.target).owner * (width + 1) + slots
    spread = ops.histogram(cells, forward.count(None) * (width + 1), values)
    return ops.columns(ops.reshape(spread, (-1, width + 1)), 0, width)
