"""Made-up batches, for checking a model against itself."""

from collections.abc import Mapping

import numpy as np

from .batch import RaggedBatch
from .composites import Network
from .layout import Layout, walk
from .leaves import Categories, Flags, Numbers
from .paths import ROWS, Path
from .tables import SLOTS, Table


def random_batch(
    layout: Layout,
    count: int,
    longest: int,
    rng: np.random.Generator,
    limits: Mapping[Path, int] | None = None,
) -> RaggedBatch:
    """`count` observations, whose lists have up to `longest` rows, and inner ones up to 3.

    `limits` lowers that for some lists.
    """
    nodes = dict(walk(layout.root))
    arrays: dict[Path, np.ndarray] = {}
    for column in layout.columns:
        path, within, node = column.path, column.within, nodes.get(column.path)
        shape = (count if within is None else int(arrays[within].sum()), *column.shape)
        graph = path[: -3 if path[-1:] == ("edge_links",) else -1]
        in_graph = bool(path) and isinstance(nodes.get(graph), Network)
        if column.holds_lengths:
            limit = getattr(node, "limit", None) or getattr(node, "capacity", None) or longest
            limit = min(limit, (limits or {}).get(path, limit))
            if path and nodes[path[:-1]].kind == "alternatives":  # Only the first is ever chosen.
                values = np.full(shape, path[-1] == 0)
            else:
                values = rng.integers(min(limit, 3 if ROWS in path else longest) + 1, size=shape)
            if in_graph and path[-1] == "edges":
                values = values * (arrays[(*graph, "nodes")] > 0)
        elif path[-1:] == (SLOTS,) and within is not None:
            lengths = arrays[within]
            values = np.arange(shape[0]) - np.repeat(lengths.cumsum() - lengths, lengths)
        elif in_graph and within is not None:
            values = rng.integers(
                np.repeat(arrays[(*graph, "nodes")], arrays[within])[:, None], size=shape
            )
        elif isinstance(node, Categories | Flags):
            values = rng.integers(getattr(node, "counts", 2), size=shape)
        else:
            assert isinstance(node, Numbers)
            near_zero = np.clip([[-3.0], [3.0]], node.low.ravel(), node.high.ravel()).reshape(
                2, *node.shape
            )
            low, high = np.where(node.bounded, [node.low, node.high], near_zero)
            values = rng.uniform(low, high, shape)
        arrays[path] = values.astype(column.dtype)
    for path, node in nodes.items():
        if isinstance(node, Table) and node.present_column is not None:
            marks = arrays[(*path, ROWS)][:, node.present_column]
            marks[marks == 0] = 1
    return RaggedBatch(layout.columns, list(arrays.values()), count)
