"""Attention among the entities of an observation."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from .forward_pass import ForwardPass
from .lists import Pooled
from .ops import Ops, Segments, Tensor
from .weights import LayerNorm, Linear, Weights


class Block:
    """A pre-norm transformer layer."""

    def __init__(self, weights: Weights, width: int, heads: int) -> None:
        self.heads, self.width = heads, width
        self.before_attention = LayerNorm(weights.under("before_attention"), width)
        self.qkv = Linear(weights.under("qkv"), width, 3 * width, gain=1.0)
        self.mix = Linear(weights.under("mix"), width, width, gain=0.25, added=True)
        self.before_dense = LayerNorm(weights.under("before_dense"), width)
        self.expand = Linear(weights.under("expand"), width, 2 * width)
        self.contract = Linear(weights.under("contract"), 2 * width, width, gain=0.25, added=True)

    def __call__(self, ops: Ops, x: Tensor, segments: Segments) -> Tensor:
        qkv = self.qkv(ops, self.before_attention(ops, x))
        x = x + self.mix(ops, ops.attend(qkv, segments, self.heads, self.width))
        return x + self.contract(ops, ops.relu(self.expand(ops, self.before_dense(ops, x))))


class Attention:
    """Lets every row of the outermost `lists` attend to every other in its observation."""

    def __init__(
        self, weights: Weights, lists: Sequence[Pooled], width: int, layers: int, heads: int
    ) -> None:
        self.lists = lists
        self.blocks = [
            Block(weights.under(f"layer{index}"), width, heads) for index in range(layers)
        ]

    def __call__(self, forward: ForwardPass) -> None:
        """Fill `run.rows` for the lists."""
        ops = forward.ops
        embedded = [entities.embed(forward) for entities in self.lists]
        each = [forward.segments(entities.path) for entities in self.lists]
        if len(each) == 1:
            forward.rows[self.lists[0].path] = [self._transform(ops, embedded[0], each[0])]
            return
        x = ops.concat(embedded, axis=0)
        joint = ops.segments(reduce(add, [segments.lengths for segments in each]), ops.count(x))
        places, starts = [], joint.starts
        for segments in each:
            places.append(ops.gather(starts, segments.owner) + segments.position)
            starts = starts + segments.lengths
        x = self._transform(
            ops, ops.segment_sum(x, ops.concat(places, axis=0), ops.count(x)), joint
        )
        for entities, place in zip(self.lists, places, strict=True):
            forward.rows[entities.path] = [ops.gather(x, place)]

    def _transform(self, ops: Ops, x: Tensor, segments: Segments) -> Tensor:
        for block in self.blocks:
            x = block(ops, x, segments)
        return ops.relu(x)
