"""Message passing over a `Graph`."""

from rllib_ext.ragged.paths import ROWS, Path

from .forward_pass import Field, ForwardPass
from .lists import Pooled
from .ops import Ops, Tensor
from .weights import Linear, Weights

#: How many edges away a node can learn of another.
ROUNDS = 3


class _Round:
    """One layer over both ends and the edge, of whose output each end hears half.

    The ends' share is computed once for each node, since there are fewer nodes than edges.
    """

    def __init__(self, weights: Weights, edge: Field | None, width: int) -> None:
        self.half = half = -(-width // 2)
        self.source = Linear(weights.under("source"), width, 2 * half, gain=1.0)
        self.target = Linear(weights.under("target"), width, 2 * half, gain=1.0)
        self.edge = edge and Linear(
            weights.under("edge"), edge.axis, 2 * half, gain=0.5, added=self.source
        )
        self.update = Linear(weights.under("update"), 2 * half, width, gain=0.5)

    def __call__(
        self, ops: Ops, nodes: Tensor, edges: Tensor, source: Tensor, target: Tensor
    ) -> Tensor:
        sent = ops.gather(self.source(ops, nodes), source)
        sent = sent + ops.gather(self.target(ops, nodes), target)
        sent = ops.relu(sent + self.edge(ops, edges) if self.edge else sent)
        heard = [
            ops.segment_sum(ops.columns(sent, start, start + self.half), end, ops.count(nodes))
            for start, end in ((0, target), (self.half, source))
        ]
        # The logarithm keeps a node's degree visible, and a hub's sum small.
        return self.update(ops, ops.log1p(ops.concat(heard)))


class MessagePassing(Pooled):
    """The list of a graph's nodes, each of which hears along its edges, in both directions."""

    kind = "a graph"

    def __init__(
        self,
        weights: Weights,
        path: Path,
        node: Field,
        edge: Field | None,
        width: int,
        position: bool,
    ) -> None:
        super().__init__(weights, (*path, "nodes"), [node], width, position)
        self.edges, self.edge = (*path, "edges"), edge
        self.rounds = [_Round(weights.under(f"round{n}"), edge, width) for n in range(ROUNDS)]

    def embed(self, forward: ForwardPass) -> Tensor:
        ops, nodes = forward.ops, super().embed(forward)
        first_node = ops.gather(
            forward.segments(self.path).starts, forward.segments(self.edges).owner
        )
        links = ops.cast(forward.column((*self.edges, ROWS, "edge_links")), "int64")
        source, target = (
            ops.reshape(ops.columns(links, i, i + 1), (-1,)) + first_node for i in (0, 1)
        )
        edges = self.edge(forward) if self.edge else None
        for update in self.rounds:
            nodes = nodes + update(ops, nodes, edges, source, target)
        return nodes
