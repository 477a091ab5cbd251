"""The operations that the encoder is written in."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from rllib_ext.ragged.tensors import Segments as Segments
from rllib_ext.ragged.tensors import Tensor as Tensor


class Ops(Protocol):
    """Values are float32 and indices int64, unless stated. Any number of rows may be 0."""

    def weight(self, name: str) -> Tensor:
        """A weight or a constant that `Weights` declared."""

    def constant(self, array: Any) -> Tensor:
        """A small numpy array, with its dtype."""

    def statistics(self, name: str) -> Callable[[int], Tensor]:
        """Gives the rows of a field's table of statistics."""

    def note(self, name: str, x: Tensor, whole: Any) -> None:
        """Show a field's values to whatever updates its statistics."""

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        """To "float32", "float64" or "int64"."""

    def count(self, x: Tensor) -> Any:
        """The length of the first axis, as a number or a scalar tensor."""

    def arange(self, count: Any) -> Tensor: ...

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor: ...

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor], axis: int = 1) -> Tensor: ...

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """x[:, start:stop]"""

    def gather(self, x: Tensor, index: Tensor) -> Tensor:
        """x[index], for an index of one axis."""

    def row_sum(self, x: Tensor) -> Tensor:
        """(n, m) to (n, 1)."""

    def clip(self, x: Tensor, low: float | None, high: float | None) -> Tensor: ...

    def minimum(self, x: Tensor, other: Tensor) -> Tensor: ...

    def abs(self, x: Tensor) -> Tensor: ...

    def sign(self, x: Tensor) -> Tensor: ...

    def where(self, condition: Tensor, x: Tensor, otherwise: Tensor | float) -> Tensor: ...

    def relu(self, x: Tensor) -> Tensor: ...

    def log1p(self, x: Tensor) -> Tensor: ...

    def exp(self, x: Tensor) -> Tensor: ...

    def cumsum(self, x: Tensor) -> Tensor:
        """Of one axis."""

    def greatest(self, x: Tensor, index: Tensor, size: Any) -> Tensor:
        """(size,): the greatest of `x` at each index that has any. It passes no gradient."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """x @ weight + bias"""

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        """Over the last axis, with an epsilon of 1e-5."""

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor, stride: int) -> Tensor:
        """(n, h, w, in) by (3, 3, in, out), after one pixel of zeros on every side."""

    def segments(self, lengths: Tensor, rows: Any) -> Segments:
        """`rows` is the sum of `lengths`, or None where that is not known."""

    def histogram(self, index: Tensor, size: Any, values: Tensor | None = None) -> Tensor:
        """(size,): the sum of the `values`, by default 1, at each index."""

    def segment_sum(self, x: Tensor, owner: Tensor, count: Any) -> Tensor:
        """(rows, m) to (count, m). `owner` need not be sorted."""

    def pool(self, x: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        """Each list's maximum and sum, for x >= 0.

        An empty list gives 0. Ties share the gradient.
        """

    def attend(self, qkv: Tensor, segments: Segments, heads: int, width: int) -> Tensor:
        """(rows, 3 * width) to (rows, width): scaled dot-product attention within each list."""


class TensorOps(Ops, Protocol):
    """What torch and TensorFlow add, to pass observations to and from users' own models."""

    def read(self, observations: Any) -> Any:
        """The `ForwardPass` of a `RaggedBatch`, or of packed rows under any leading axes."""

    def are_rows(self, value: Any) -> bool:
        """Whether `value` is packed rows."""

    def is_tensor(self, value: Any) -> bool: ...

    def is_float(self, x: Tensor) -> bool: ...

    def tensor(self, value: Any) -> Tensor:
        """From a tensor or an array."""

    def argmax(self, x: Tensor) -> Tensor:
        """(n, m) to (n, 1)."""

    def nonzero(self, x: Tensor) -> Tensor:
        """The places, along its one axis, at which `x` is not 0."""

    def longest(self, lengths: Tensor) -> Any:
        """The greatest of `lengths`, and at least 1."""

    def spread(self, x: Tensor, places: Tensor, count: Any) -> Tensor:
        """`count` rows of zeros, with those of `x` at their distinct `places`."""
