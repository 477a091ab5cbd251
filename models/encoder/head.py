"""From the backbone's output to the inputs of the action distribution."""

from rllib_ext.actions.choices import FORBIDDEN, Choices
from rllib_ext.actions.kinds import FloatPart
from rllib_ext.ragged.paths import column_name

from .axes import LOG_DEVIATIONS, Axis, Segment, as_aspect, coded_part
from .forward_pass import ForwardPass
from .ops import Tensor
from .weights import Weights


class Head:
    """For a `Select`, the backbone gives a query of `width` numbers, which scores each entity."""

    def __init__(self, choices: Choices, width: int, weights: Weights) -> None:
        self.choices = choices
        self.floor = weights.constant("floor", choices.floor)
        #: What the backbone must output for each part of the action.
        self.inputs = [part.head_inputs(width) for part in choices.actions.parts]
        self.selects = any(restriction.target is not None for restriction in choices.restrictions)

    @property
    def axis(self) -> Axis:
        """What the backbone's outputs stand for."""
        axis: Axis = ()
        for own, width in zip(self.choices.restrictions, self.inputs, strict=True):
            if own.target is not None:
                kind = f"a Select from {column_name(own.target)}"
                axis += (Segment(own.part.name, kind, counts=width),)
                continue
            coded = (coded_part(own.part, self.choices.actions.scales(own.part)),)
            axis += coded + as_aspect(coded, LOG_DEVIATIONS) * isinstance(own.part, FloatPart)
        return axis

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
            return sum(forward.place_scores, outputs)
        ops, parts, start = forward.ops, [], 0
        for restriction, width in zip(self.choices.restrictions, self.inputs, strict=True):
            own = ops.columns(outputs, start, start + width)
            parts.append(restriction.scores(forward, own, width))
            start += width
        return ops.concat(parts)

    def allowed(self, forward: ForwardPass) -> Tensor:
        """For each logit, whether masks and lists allow it. A float's inputs are all allowed."""
        ops, allowed = forward.ops, 1.0
        if self.choices.limited:
            allowed = ops.concat([own.offered(forward) for own in self.choices.restrictions])
        if forward.forbidden is not None:
            allowed = allowed - ops.cast(forward.forbidden, "float32")
        return allowed > 0.5
