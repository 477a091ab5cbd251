"""The layers that choose a structured action, and what RLlib's losses are told of it.

Those losses want one log-probability for each step. They get the mean over all who decide in it,
so that they keep their scale with any number of entities.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from rllib_ext.actions import StructuredChoices
from rllib_ext.actions.categorical import Offer
from rllib_ext.actions.choosers import Each, Floats, Pick, Point, Single
from rllib_ext.actions.structured import noise_for
from rllib_ext.ragged.paths import Path, column_name

from .axes import LOG_DEVIATIONS, Axis, Segment, as_aspect, coded_part, unnamed
from .forward_pass import ForwardPass
from .lists import rows_of
from .ops import Tensor
from .weights import Initial, Linear, Role, Weights

#: How many numbers the backbone gives.
INPUTS = 64
#: Of a `Select`'s queries and keys. They are gathered for each pair of a decider and an entity.
_KEY_WIDTH = 32
#: The state starts as the fields themselves, a row's and those that are in no list. How two of them
#: compare is then learned in half the steps that it takes through the encoder and the backbone.
_STRONG, _FAINT = 4.0, 0.05
#: A small last layer starts all choices level.
_UNDECIDED = 1e-3
#: The greatest logarithm of a ratio of probabilities that counts.
_MOST_LOG_RATIO = 10.0

_clipping: ContextVar[tuple[Tensor, float] | None] = ContextVar("clipping", default=None)


@contextmanager
def clipping(advantages: Tensor, clip_param: float) -> Iterator[None]:
    """Meanwhile, a step's ratio is the mean of its deciders', each clipped as PPO would.

    That mean lies on the side of the limit where PPO's own clipping leaves it alone.
    """
    token = _clipping.set((advantages, clip_param))
    try:
        yield
    finally:
        _clipping.reset(token)


class _Layers:
    """Those of one `Single`."""

    def __init__(
        self, weights: Weights, single: Single, width: int, rows: Mapping[str, Axis]
    ) -> None:
        """`rows` are those of each list that a `Select` picks from."""
        part = single.part
        outputs = (Segment(part.name, "a Select", counts=_KEY_WIDTH) if rows else coded_part(part),)
        self.hidden = Linear(weights.under("hidden"), width, width)
        self.output = Linear(weights.under("output"), width, outputs, _UNDECIDED)
        self.keys = [
            Linear(weights.under(f"key{index}", f"key of {name}"), own, _KEY_WIDTH, 2.0)
            for index, (name, own) in enumerate(rows.items())
        ]
        seen = rows or {"itself": as_aspect(outputs, "seen")}
        gain = 2.0 if rows else part.coded_width / 2
        self.seen = [
            Linear(weights.under(f"seen{index}", f"seen {name}"), own, width, gain, added=True)
            for index, (name, own) in enumerate(seen.items() if single.is_seen else ())
        ]
        if isinstance(single, Floats):
            self.log_deviations = weights.add("log_deviations", Initial((part.coded_width,)))
            axis = as_aspect(outputs, LOG_DEVIATIONS)
            weights.declare(Role(None, self.log_deviations, outputs=axis))


class StructuredHead:
    """From the backbone's output to a summary of the action, which it draws unless it is given."""

    selects, inputs = True, (INPUTS,)
    axis = unnamed("state", INPUTS)

    def __init__(self, choices: StructuredChoices, encoder: Any, weights: Weights) -> None:
        """`encoder` is the `EncoderNetwork` whose passes it will be given."""
        self.choices, self.bags, width = choices, encoder.bags, encoder.options.width
        fields = encoder.field_axes

        def row(path: Path) -> Axis:
            bag = self.bags.get(path)
            return tuple(bag.row_axis if bag else fields[path] + unnamed("row", width))

        self.state = Linear(weights.under("state"), INPUTS, width, _FAINT)
        self.plain = (
            Linear(weights.under("plain"), fields[None], width, _STRONG, added=self.state)
            if fields[None]
            else None
        )
        self.rows = {
            each: Linear(
                weights.under(f"each{index}", f"rows of {each.actions.name}"),
                row(each.target),
                width,
                _STRONG,
                muted=0 if each.target in self.bags else width,
            )
            for index, each in enumerate(choices.tree.eaches)
        }
        self.layers = {
            own: _Layers(
                weights.under(own.part.name),
                own,
                width,
                {column_name(target.path): row(target.path) for target in own.targets}
                if isinstance(own, Point)
                else {},
            )
            for own in choices.tree.singles
        }

    def narrows(self, forward: ForwardPass) -> bool:
        return True

    def begin(self, forward: ForwardPass, outputs: Tensor) -> tuple["_Scorer", Tensor]:
        """What scores the choices, and the state from which the first are made."""
        ops = forward.ops
        state = self.state(ops, outputs)
        if self.plain:
            state = state + self.plain(ops, ops.concat(forward.fields[None]))
        return _Scorer(self, forward), state

    def logits(self, forward: ForwardPass, outputs: Tensor) -> Any:
        """(batch, 3): the log-probability, the entropy, and the divergence since sampling.

        If it has drawn the action, it gives a tuple of that and of the action's columns.
        """
        ops, choices, singles = forward.ops, self.choices, self.choices.tree.singles
        given, logps = forward.decided[: len(singles)], forward.decided[len(singles) :]
        given = given or [
            ops.constant(noise_for(own, int(forward.count(own.within)), None)) for own in singles
        ]
        run = choices.run(forward, given, not logps, *self.begin(forward, outputs))
        levels = choices.levels(run)
        summary = _summary(forward, levels, logps)
        if logps:
            return summary
        return summary, *(run.actions[own.number] for own in singles), *(own[0] for own in levels)


@dataclass
class _Scorer:
    head: StructuredHead
    forward: ForwardPass
    #: By list, each row's fields beside its encoding.
    joined: dict[Path, Tensor] = field(default_factory=dict)

    def _outputs(self, single: Single, state: Tensor) -> Tensor:
        ops, layers = self.forward.ops, self.head.layers[single]
        return layers.output(ops, ops.relu(layers.hidden(ops, ops.relu(state))))

    def _keys(self, point: Any, layers: Sequence[Linear], offer: Offer) -> Tensor:
        ops, lists = self.forward.ops, zip(layers, point.targets, strict=True)
        rows = [layer(ops, self._rows(own.path)) for layer, own in lists]
        return ops.gather(ops.concat(rows, axis=0) if len(rows) > 1 else rows[0], offer.rows)

    def scores(self, chooser: Pick, state: Tensor, offer: Offer) -> Tensor:
        ops, outputs = self.forward.ops, self._outputs(chooser, state)
        if keys := self.head.layers[chooser].keys:
            queries = ops.gather(outputs, offer.segments.owner)
            outputs = ops.row_sum(queries * self._keys(chooser, keys, offer))
        return ops.reshape(outputs, (-1,))

    def gaussian(self, chooser: Floats, state: Tensor) -> tuple[Tensor, Tensor]:
        log_deviations = self.forward.ops.weight(self.head.layers[chooser].log_deviations)
        return self._outputs(chooser, state), log_deviations

    def seen(self, chooser: Single, action: Tensor, offer: Offer | None = None) -> Tensor:
        ops, layers = self.forward.ops, self.head.layers[chooser].seen
        if offer is None:
            return layers[0](ops, ops.clip(action, -3.0, 3.0))
        if offer.rows is None:
            return layers[0](ops, ops.reshape(action, (-1, chooser.part.width)))
        # The layer sees only the row that was taken, which is cheaper than all that were offered.
        owner, count = offer.segments.owner, ops.count(offer.segments.lengths)
        numbers = ops.histogram(owner, count, ops.cast(action, "int64") * (offer.rows + 1))
        seen: Tensor = 0.0
        for layer, target in zip(layers, cast(Point, chooser).targets, strict=True):
            rows = self._rows(target.path)
            is_here = ops.cast(numbers > 0, "int64") * ops.cast(
                numbers - ops.count(rows) < 1, "int64"
            )
            none = ops.constant(np.zeros((1, layer.inputs), np.float32))
            row = ops.gather(ops.concat([none, rows], axis=0), numbers * is_here)
            seen = layer(ops, row) * ops.reshape(ops.cast(is_here, "float32"), (-1, 1)) + seen
            numbers = numbers - ops.count(rows)
        return seen

    def of_rows(self, chooser: Each) -> Tensor:
        return self.head.rows[chooser](self.forward.ops, self._rows(chooser.target))

    def _rows(self, path: Path) -> Tensor:
        if path not in self.joined:
            rows = rows_of(self.forward, path, self.head.bags)
            self.joined[path] = self.forward.ops.concat([*self.forward.fields.get(path, ()), rows])
        return self.joined[path]


def _summary(forward: ForwardPass, levels: Sequence[Any], old_logps: Sequence[Tensor]) -> Tensor:
    """Each level weighs the same, and so does each of its deciders that is not idle."""
    ops, clip = forward.ops, _clipping.get() if old_logps else None
    totals: Tensor = 0.0
    for index, (logp, entropy, acts, observation) in enumerate(levels):
        terms = [acts * 0.0 + 1.0, logp, entropy, acts * 0.0]
        if old_logps:
            change = ops.clip(logp - old_logps[index], -_MOST_LOG_RATIO, _MOST_LOG_RATIO)
            gain = ops.exp(change) - 1.0
            terms[3] = gain - change  # Its mean under the old policy is the KL divergence.
        if clip:
            advantages, limit = clip
            is_good = ops.gather(ops.reshape(advantages, (-1,)), observation) > 0.0
            terms[1] = old_logps[index]
            terms.append(
                ops.where(is_good, ops.clip(gain, None, limit), ops.clip(gain, -limit, None))
            )
        table = ops.concat([ops.reshape(own, (-1, 1)) for own in terms]) * ops.reshape(
            acts, (-1, 1)
        )
        sums = ops.segment_sum(table, observation, forward.count(None))
        means = sums / ops.clip(ops.columns(sums, 0, 1), 1.0, None)
        totals = means + totals
    means = totals / ops.clip(ops.columns(totals, 0, 1), 1.0, None)
    if not clip:
        return ops.columns(means, 1, 4)
    logp = ops.columns(means, 1, 2) + ops.log1p(ops.columns(means, 4, 5))
    return ops.concat([logp, ops.columns(means, 2, 4)])
