"""From the backbone's output to the inputs of the action distribution."""

from rllib_ext.ragged.choices import FORBIDDEN, Choices, Limits

from .ops import Tensor
from .run import Run
from .weights import Weights


class Head:
    """For a `Select`, the backbone gives a query of `width` numbers, which scores each entity."""

    def __init__(self, choices: Choices, width: int, weights: Weights) -> None:
        self.choices, self.scale = choices, width**-0.5
        self.floor = weights.constant("floor", choices.floor)
        #: What the backbone must output for each part of the action.
        self.inputs = [
            limits.part.width if limits.target is None else width for limits in choices.limits
        ]
        self.selects = any(limits.target is not None for limits in choices.limits)

    def logits(self, run: Run, outputs: Tensor) -> Tensor:
        """(batch, sum of `inputs`) to (batch, the distribution's inputs)."""
        return self.masked(run, self.scores(run, outputs))

    def narrows(self, run: Run) -> bool:
        """Whether anything may be forbidden."""
        return self.choices.limited or run.forbidden is not None

    def masked(self, run: Run, scores: Tensor) -> Tensor:
        if not self.narrows(run):
            return scores
        ops = run.ops
        # However low an allowed choice scores, it stays above the forbidden ones.
        return ops.where(
            self.allowed(run), ops.clip(scores, FORBIDDEN / 2, None), ops.weight(self.floor)
        )

    def scores(self, run: Run, outputs: Tensor) -> Tensor:
        """As `logits`, with nothing forbidden."""
        if not self.selects:
            return outputs
        ops, parts, start = run.ops, [], 0
        for limits, width in zip(self.choices.limits, self.inputs, strict=True):
            part = ops.columns(outputs, start, start + width)
            if limits.target is not None:
                queries = ops.gather(part * self.scale, run.segments(limits.target).owner)
                scores = ops.row_sum(run.rows[limits.target] * queries)
                part = _by_slot(run, limits, ops.reshape(scores, (-1,)))
            parts.append(part)
            start += width
        return ops.concat(parts)

    def allowed(self, run: Run) -> Tensor:
        """For each logit, whether masks and lists allow it. A float's inputs are all allowed."""
        ops, allowed = run.ops, 1.0
        if self.choices.limited:
            allowed = ops.concat([_allowed(run, limits) for limits in self.choices.limits])
        if run.forbidden is not None:
            allowed = allowed - ops.cast(run.forbidden, "float32")
        return allowed > 0.5


def _allowed(run: Run, limits: Limits) -> Tensor:
    ops, count, width = run.ops, run.count(None), limits.part.width
    if limits.masks:
        pieces = []
        for mask in limits.masks:
            size = run.layout.columns[run.layout.index[mask.path]].size
            values = ops.cast(ops.reshape(run.column(mask.path), (-1, size)), "float32")
            values = ops.columns(values, mask.start, mask.stop)
            if mask.by_flag:  # A flag may be off unless this is 1, and on unless it is 0.
                flags = ops.reshape(values, (-1, 1))
                pairs = ops.concat([(flags - 1.0) * (flags - 1.0), flags * flags])
                values = ops.reshape(pairs, (-1, 2 * (mask.stop - mask.start)))
            pieces.append(values)
        allowed = ops.cast(ops.concat(pieces) > 0.0, "float32")
    else:
        allowed = ops.reshape(ops.cast(ops.arange(count * width) > -1, "float32"), (-1, width))
    if limits.target is None:
        return allowed
    present = _by_slot(run, limits, None)
    is_empty = 1.0 - ops.clip(ops.row_sum(present), None, 1.0)
    return allowed * present + is_empty * ops.cast(ops.arange(width) < 1, "float32")


def _by_slot(run: Run, limits: Limits, values: Tensor | None) -> Tensor:
    """(batch, n): each row's value, by default 1, at its number. Rows past `n` fall off the end."""
    assert limits.target is not None
    ops, width = run.ops, limits.part.width
    slots = ops.clip(run.slots(limits.target), None, width)
    cells = run.segments(limits.target).owner * (width + 1) + slots
    spread = ops.histogram(cells, run.count(None) * (width + 1), values)
    return ops.columns(ops.reshape(spread, (-1, width + 1)), 0, width)
