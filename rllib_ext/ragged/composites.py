"""Nodes that are packed by rearranging their values for other nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from .leaves import Leaf, Numbers
from .lists import Entities
from .node import BadValue, Node, brief, is_list
from .paths import Key
from .records import Record

_LINK = Numbers((2,), "int32", np.zeros(2, np.int32), np.full(2, 2**31 - 1, np.int32))


@dataclass(frozen=True, eq=False)
class Network(Node, kind="network"):
    """A `Graph`: a list of nodes, and a list of edges that name them by number."""

    node: Leaf
    edge: Leaf | None

    @cached_property
    def _lists(self) -> dict[Key, Node]:
        names = ("edge_links", "edges") if self.edge else ("edge_links",)
        edge = Record("dict", names, names, (_LINK, self.edge) if self.edge else (_LINK,))
        return {"nodes": Entities(self.node, "stack"), "edges": Entities(edge, "stack")}

    def children(self) -> dict[Key, Node]:
        return self._lists

    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        edges = [self._edges(index, graph) for index, graph in enumerate(values)]
        nodes_at = len(out)
        try:
            self._lists["nodes"].pack([graph[0] for graph in values], out)
        except BadValue as fault:
            raise fault.under("nodes") from None
        edges_at = len(out)
        self._lists["edges"].pack(edges, out)
        self.check_links(out[nodes_at], out[edges_at], out[edges_at + 1])

    def check_links(
        self, node_counts: np.ndarray, edge_counts: np.ndarray, links: np.ndarray
    ) -> None:
        node_counts = np.repeat(node_counts, edge_counts)
        stray = np.flatnonzero(((links < 0) | (links >= node_counts[:, None])).any(axis=1))
        if stray.size:
            reason = (
                f"{links[stray[0]].tolist()} does not link two of {node_counts[stray[0]]} nodes"
            )
            raise BadValue(stray[0], reason).in_lists(edge_counts).under("edge_links")

    def _edges(self, index: int, graph: Any) -> dict[str, Any]:
        if not isinstance(graph, tuple) or len(graph) != 3:
            raise BadValue(index, f"expected a GraphInstance, got {brief(graph)}")
        _, features, links = graph
        edges = {"edge_links": () if links is None else links}
        if self.edge:
            edges["edges"] = () if features is None else features
        elif features is not None:
            raise BadValue(index, "the Graph has no edge_space, so this must be None", ("edges",))
        return edges

    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        all_nodes, all_edges = (part.unpack(arrays, count) for part in self._lists.values())
        return [
            GraphInstance(nodes, edges.get("edges"), edges["edge_links"])
            if len(edges["edge_links"])
            else GraphInstance(nodes, None, None)
            for nodes, edges in zip(all_nodes, all_edges, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Alternatives(Node, kind="alternatives"):
    """A `OneOf`: a list for each option, which holds one row if it is chosen and none if not."""

    options: tuple[Node, ...]

    @cached_property
    def _lists(self) -> dict[Key, Node]:
        return {index: Entities(option, "list") for index, option in enumerate(self.options)}

    def children(self) -> dict[Key, Node]:
        return self._lists

    def pack(self, values: Sequence[Any], out: list[np.ndarray]) -> None:
        for index, pair in enumerate(values):
            if not is_list(pair) or len(pair) != 2:
                raise BadValue(index, f"expected (option, value) for a OneOf, got {brief(pair)}")
            if not isinstance(pair[0], Integral) or pair[0] not in self._lists:
                reason = f"{brief(pair[0])} is not one of the {len(self.options)} options"
                raise BadValue(index, reason, (0,))
        for option, node in self._lists.items():
            try:
                node.pack([[value] if chosen == option else [] for chosen, value in values], out)
            except BadValue as fault:
                raise BadValue(fault.index, fault.reason, (1, *fault.keys[1:])) from None

    def check_chosen(self, lengths: Sequence[np.ndarray]) -> None:
        """From the lengths of each option's list."""
        chosen = np.sum(lengths, axis=0)
        for index in np.flatnonzero(chosen != 1)[:1]:
            raise BadValue(index, f"a OneOf holds one option, not {chosen[index]}")

    def unpack(self, arrays: Iterator[np.ndarray], count: int) -> list[Any]:
        values: list[Any] = [None] * count
        for option, node in self._lists.items():
            for index, rows in enumerate(node.unpack(arrays, count)):
                if rows:
                    values[index] = (option, rows[0])
        return values
