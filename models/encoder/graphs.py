"""Message passing over a `Graph`."""

from rllib_ext.ragged.paths import ROWS, Path

from .lists import Pooled
from .ops import Tensor
from .run import Field, Run
from .weights import Linear, Weights

#: How many edges away a node can learn of another.
ROUNDS = 3


class MessagePassing(Pooled):
    """The list of a graph's nodes, each of which hears along its edges, in both directions."""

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
        self.edges, self.edge, self.hidden = (*path, "edges"), edge, width
        inputs = 2 * width + (edge.width if edge else 0)
        self.rounds = [
            (
                Linear(weights.under(f"message{index}"), inputs, 2 * width),
                Linear(weights.under(f"update{index}"), 2 * width, width, gain=0.5),
            )
            for index in range(ROUNDS)
        ]

    def embed(self, run: Run) -> Tensor:
        ops, nodes, width = run.ops, super().embed(run), self.hidden
        first_node = ops.gather(run.segments(self.path).starts, run.segments(self.edges).owner)
        links = ops.cast(run.column((*self.edges, ROWS, "edge_links")), "int64")
        source, target = (
            ops.reshape(ops.columns(links, i, i + 1), (-1,)) + first_node for i in (0, 1)
        )
        edges = [self.edge(run)] if self.edge else []
        for message, update in self.rounds:
            ends = [ops.gather(nodes, source), ops.gather(nodes, target)]
            sent = ops.relu(message(ops, ops.concat(ends + edges)))
            heard = [
                ops.segment_sum(ops.columns(sent, 0, width), target, ops.count(nodes)),
                ops.segment_sum(ops.columns(sent, width, 2 * width), source, ops.count(nodes)),
            ]
            # The logarithm keeps a node's degree visible, and a hub's sum small.
            nodes = nodes + update(ops, ops.log1p(ops.concat(heard)))
        return nodes
