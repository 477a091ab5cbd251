"""From the backbone's output to the inputs of the action distribution."""

from rllib_ext.ragged.choices import FORBIDDEN, Choices, Limits

from .ops import Tensor
from .run import Run


class Head:
    """For a `Select`, the backbone gives a query of `width` numbers, which scores each entity."""

    def __init__(self, choices: Choices, width: int) -> None:
        self.choices, self.scale = choices, width**-0.5
        #: What the backbone must output for each part of the action.
        self.inputs = [
            limits.part.width if limits.target is None else width for limits in choices.limits
        ]
        self.selects = any(limits.target is not None for limits in choices.limits)

    def logits(self, run: Run, outputs: Tensor) -> Tensor:
        """(batch, sum of `inputs`) to (batch, the distribution's inputs)."""
        if not self.choices.limited:
            return outputs
        return run.ops.where(self.allowed(run), self.scores(run, outputs), FORBIDDEN)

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
        """`Choices.allowed` for all parts, in the graph. A float's inputs are all allowed."""
        return run.ops.concat([_allowed(run, limits) for limits in self.choices.limits]) > 0.0


def _allowed(run: Run, limits: Limits) -> Tensor:
    ops, count, width = run.ops, run.count(None), limits.part.width
    if limits.masks:
        pieces = []
        for mask in limits.masks:
            size = run.layout.columns[run.layout.index[mask.path]].size
            values = ops.cast(ops.reshape(run.column(mask.path), (-1, size)), "float32")
            pieces.append(ops.columns(values, mask.start, mask.stop))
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
