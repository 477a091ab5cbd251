"""The last action, as an input of the LSTM."""

from collections.abc import Sequence

from rllib_ext.actions import ActionLayout

from .ops import Ops, Tensor


def coded_width(actions: ActionLayout) -> int:
    return sum(part.coded_width for part in actions.parts)


def coded_action(ops: Ops, actions: ActionLayout, parts: Sequence[Tensor]) -> Tensor:
    """(batch, `coded_width`): choices one-hot, and floats as they are."""
    coded = []
    for part, values in zip(actions.parts, parts, strict=True):
        coded += part.coded(ops, ops.cast(ops.reshape(values, (-1, part.leaf.size)), "float32"))
    return ops.concat(coded)
