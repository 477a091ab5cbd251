"""The end of an exported graph: from what a head gives, to actions as an environment takes them."""

from collections.abc import Iterator

import numpy as np
import onnx

from rllib_ext.actions import ActionLayout, Choices, StructuredChoices
from rllib_ext.actions.choices import FORBIDDEN
from rllib_ext.actions.choosers import Chooser, Each, Group, Single
from rllib_ext.actions.kinds import ActionPart, DiscretePart, FloatPart
from rllib_ext.inference.exported import FORBIDDEN_INPUT, MODES, action_output, choice_columns
from rllib_ext.models.backends.onnx_ops import OnnxOps, Value
from rllib_ext.ragged.paths import ROWS, Path
from rllib_ext.ragged.tables import SLOTS
from rllib_ext.ragged.tensors import TensorColumns

from .policy import rows_name

#: Even noise must stay off 0 and 1, whose logarithms of logarithms are infinite.
_EVEN_RANGE = (1e-20, 1 - 2**-24)


def add_actions(
    model: onnx.ModelProto, choices: Choices, distribution: str, normalize: bool, mask_input: bool
) -> None:
    """Give `model` an output for each finished part of the action, after those that it has."""
    ops, actions = OnnxOps({}, {}, one_thread=False, prefix="finish_"), choices.actions
    if isinstance(choices, StructuredChoices):
        _add_structured(ops, choices, normalize)
    else:
        logits = Value(ops, "logits", "float32")
        if mask_input:
            forbidden = ops.input(FORBIDDEN_INPUT, bool, ("batch", actions.width))
            is_choice = choice_columns(actions).astype(np.float32)
            logits = masked(ops, choices, logits, ops.cast(forbidden, "float32") * is_choice)
        elif choices.limited:
            logits = masked(ops, choices, logits, None)
        inputs = {own.name for own in model.graph.input}
        for mode, parts in drawn(ops, actions, logits, distribution).items():
            for index, (part, made) in enumerate(zip(actions.parts, parts, strict=True)):
                value = finished(ops, part, made, normalize and actions.scales(part))
                _output(ops, action_output(mode, part.path), part, value, "batch")
                if (name := f"prev_action_{index}") in inputs:
                    ops.output(
                        f"{mode}_{name}", ops.cast(made, "float32"), ("batch", part.leaf.size)
                    )
    ops.append_to(model)


def masked(ops: OnnxOps, choices: Choices, logits: Value, forbidden: Value | None) -> Value:
    """`Choices.masked` in a graph. `forbidden` holds 1.0 for what it rules out, and else 0.0."""
    allowed = logits > FORBIDDEN
    if forbidden:
        allowed = ops.node("And", allowed, forbidden < 0.5)
    return ops.where(allowed, logits, choices.floor)


def drawn(
    ops: OnnxOps, actions: ActionLayout, logits: Value, distribution: str
) -> dict[str, list[Value]]:
    """For each of `MODES`, every part as a policy makes it, shaped (batch, size)."""
    pairs = []
    for part in actions.parts:
        span = actions.spans[part.path]
        own = ops.columns(logits, span.start, span.stop) if len(actions.parts) > 1 else logits
        if isinstance(part, DiscretePart):
            best = _best(ops, part, own)
            is_greedy = distribution == "greedy"
            pairs.append((best, best if is_greedy else _best(ops, part, _with_gumbel(ops, own))))
        else:
            pairs.append(_gaussian(ops, own, part.leaf.size, distribution == "squashed"))
    return {mode: list(own) for mode, own in zip(MODES, zip(*pairs, strict=True), strict=True)}


def _with_gumbel(ops: OnnxOps, logits: Value) -> Value:
    even = ops.clip(ops.node("RandomUniformLike", logits), *_EVEN_RANGE)
    return logits - ops.node("Log", ops.node("Neg", ops.node("Log", even)))


def _best(ops: OnnxOps, part: DiscretePart, logits: Value) -> Value:
    def argmax(x: Value) -> Value:
        return ops.node("ArgMax", x, dtype="int64", axis=1)

    counts = part.counts.tolist()
    if len(counts) == 1:
        return argmax(logits)
    if len(set(counts)) == 1:
        return ops.reshape(argmax(ops.reshape(logits, (-1, counts[0]))), (-1, len(counts)))
    branches = zip(part.firsts.tolist(), counts, strict=True)
    return ops.concat([argmax(ops.columns(logits, at, at + count)) for at, count in branches])


def _gaussian(ops: OnnxOps, inputs: Value, size: int, squashed: bool) -> tuple[Value, Value]:
    means, log_deviations = ops.columns(inputs, 0, size), ops.columns(inputs, size, 2 * size)
    if squashed:
        log_deviations = ops.clip(log_deviations, -20, 20)
    sample = means + ops.exp(log_deviations) * ops.node("RandomNormalLike", means)
    return (ops.node("Tanh", means), ops.node("Tanh", sample)) if squashed else (means, sample)


def finished(ops: OnnxOps, part: ActionPart, made: Value, scale: bool) -> Value:
    """`ActionPart.to_env` in a graph, on (rows, size). Whole numbers become int64."""
    if not isinstance(part, FloatPart):
        made = ops.cast(made, "int64")
        return made + part.starts if part.starts.any() else made
    made = ops.cast(made, "float64") if part.dtype == np.float64 else made
    if scale:
        centre, radius = (np.ravel(own) for own in part.scaling)
        made = made * radius + centre
    most = np.finfo(made.dtype).max
    for operator, bound in (("Max", part.leaf.low), ("Min", part.leaf.high)):
        finite = np.clip(bound.ravel().astype(float), -most, most)
        made = ops.node(operator, made, ops.lift(finite, made.dtype))
    return made


def _output(ops: OnnxOps, name: str, part: ActionPart, value: Value, rows: str) -> None:
    shape = part.leaf.shape
    ops.output(name, value if len(shape) == 1 else ops.reshape(value, (-1, *shape)), (rows, *shape))


def _add_structured(ops: OnnxOps, choices: StructuredChoices, normalize: bool) -> None:
    layout = choices.layout
    given = zip(layout.names, layout.columns, strict=True)
    columns = TensorColumns(ops, layout, [Value(ops, name, own.dtype.name) for name, own in given])
    found = dict(_assembled(columns, choices.tree.root, (), None))
    for path, part, actions in _all_parts(choices.actions, ()):
        made, within = found[path]
        value = finished(ops, part, made, normalize and actions.scales(part))
        _output(ops, action_output(None, path), part, value, rows_name(layout, within))


def _all_parts(actions: ActionLayout, at: Path) -> Iterator[tuple[Path, ActionPart, ActionLayout]]:
    for part in actions.parts:
        yield (*at, *part.path), part, actions
    for own in actions.lists:
        yield from _all_parts(own.actions, (*at, *own.path, ROWS))


def _assembled(
    columns: TensorColumns, chooser: Chooser, at: Path, within: Path | None
) -> Iterator[tuple[Path, tuple[Value, Path | None]]]:
    """By its whole path, each array as a policy makes it, and the list whose rows it is for."""
    ops, path = columns.ops, (*at, *chooser.path)
    if isinstance(chooser, Single):
        yield path, (Value(ops, f"action_{chooser.number}", "float32"), within)
        return
    inner = ((*path, ROWS), chooser.target) if isinstance(chooser, Each) else (at, within)
    found = {
        key: own for child in chooser.children for key, own in _assembled(columns, child, *inner)
    }
    if not isinstance(chooser, Each | Group) or not chooser.array:
        yield from found.items()
        return
    array = ops.concat([found[key][0] for key in sorted(found)])
    if isinstance(chooser, Each):
        # Not `columns.segments`, which counts rows by an input that a traced model may lack.
        lengths = ops.cast(columns.column(chooser.target), "int64")
        segments, limit = ops.segments(lengths, ops.count(array)), chooser.limit
        is_table = (*chooser.target, SLOTS) in columns.layout.index
        slots = columns.slots(chooser.target) if is_table else segments.position
        padded = ops.spread(array, segments.owner * limit + slots, ops.count(lengths) * limit)
        array = ops.reshape(padded, (-1, chooser.array.leaf.size))
    yield path, (array, within)
