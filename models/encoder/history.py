"""The last action, as an input of the LSTM."""

from collections.abc import Sequence

from rllib_ext.ragged import ActionLayout

from .ops import Ops, Tensor


def coded_width(actions: ActionLayout) -> int:
    return sum(part.leaf.size if part.counts is None else part.width for part in actions.parts)


def coded_action(ops: Ops, actions: ActionLayout, parts: Sequence[Tensor]) -> Tensor:
    """(batch, `coded_width`): choices one-hot, and floats as they are."""
    coded = []
    for part, values in zip(actions.parts, parts, strict=True):
        values = ops.cast(ops.reshape(values, (-1, part.leaf.size)), "float32")
        if part.counts is None:
            coded.append(values)
            continue
        for branch, count in enumerate(part.counts.tolist()):
            gaps = ops.columns(values, branch, branch + 1) - ops.cast(ops.arange(count), "float32")
            coded.append(ops.cast(gaps * gaps < 0.5, "float32"))
    return ops.concat(coded)
