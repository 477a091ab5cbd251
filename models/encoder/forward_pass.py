"""The state of one forward pass."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from typing import Any, Protocol

from rllib_ext.ragged import Layout
from rllib_ext.ragged.paths import Path
from rllib_ext.ragged.steps import StepLayout
from rllib_ext.ragged.tensors import TensorColumns

from .axes import Axis
from .ops import Ops, Tensor


class ForwardPass(TensorColumns):
    """A batch's columns as tensors, and what has been worked out from them so far."""

    ops: Ops

    def __init__(
        self, ops: Ops, layout: Layout, arrays: Sequence[Tensor], forbidden: Tensor | None = None
    ) -> None:
        super().__init__(ops, layout, arrays, forbidden)
        #: The encoded rows of each list, in one block or several.
        self.rows: dict[Path, list[Tensor]] = {}
        #: The fields that those were made from, and under None, those that are in no list.
        self.fields: dict[Path | None, list[Tensor]] = {}
        #: What each board adds to the logits of the action.
        self.place_scores: list[Tensor] = []
        #: With a history: how many earlier observations each has, and the pass of all those.
        self.past: tuple[Tensor, ForwardPass] | None = None
        #: The last action's parts, the last reward and the agent's number, where they are seen.
        self.previous: Sequence[Tensor] = ()
        #: Those that only a critic reads.
        self.critic: Sequence[Tensor] = ()
        #: The columns of a structured action, or the noise to draw one from.
        self.decided: Sequence[Tensor] = ()
        #: Where a backend has quicker ways: to a list's rows after their first layer, in blocks of
        #: given sizes, and to its `rows` with each list's maximum and sum.
        self.first_layer: Callable[[Any, ForwardPass, Any], Iterator[Tensor]] | None = None
        self.pooled: Callable[[Any, ForwardPass], Sequence[Any]] | None = None

    @staticmethod
    def of_steps(
        ops: Ops, steps: StepLayout, arrays: Sequence[Tensor], forbidden: Tensor | None = None
    ) -> "ForwardPass":
        """From a tensor for each column of `steps`."""
        newest, past, previous, critic, decided = steps.split(arrays)
        forward = ForwardPass(ops, steps.newest, newest, forbidden)
        forward.past = (past[0], ForwardPass(ops, steps.newest, past[1:])) if past else None
        forward.previous, forward.critic, forward.decided = previous, critic, decided
        return forward

    def encoded(self, path: Path) -> Tensor:
        """A list's `rows` as one tensor."""
        if len(self.rows[path]) > 1:
            self.rows[path] = [self.ops.concat(self.rows[path], axis=0)]
        return self.rows[path][0]

    def anew(self, ops: Ops) -> "ForwardPass":
        """Another pass over the same tensors, with nothing encoded yet."""
        other = self.with_ops(ops)
        other.rows, other.fields, other.place_scores = {}, {}, []
        other.past = self.past and (self.past[0], self.past[1].anew(ops))
        return other

    def with_ops(self, ops: Ops) -> "ForwardPass":
        """The same pass, for a part of the model that holds other weights."""
        other = copy(self)
        other.ops = ops
        return other


class Field(Protocol):
    """Encodes one part of the space as `width` numbers for each row of the enclosing list."""

    width: int
    #: What those numbers stand for.
    axis: Axis

    def __call__(self, forward: ForwardPass) -> Tensor: ...
