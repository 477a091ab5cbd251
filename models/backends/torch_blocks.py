"""Encodes long lists a block of rows at a time, so that each layer finds its input in the cache."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..encoder import ForwardPass, Segments
from ..encoder.lists import Pooled

#: The numbers that one layer gives for a block, for each thread.
_BLOCK = 300_000

#: Gives a list's rows after their first layer and its ReLU, in blocks of the given sizes.
FirstLayer = Callable[[Pooled, ForwardPass, Sequence[int]], Iterator[Tensor]]


def plain_first_layer(
    entities: Pooled, forward: ForwardPass, sizes: Sequence[int]
) -> Iterator[Tensor]:
    inputs = entities.inputs(forward)
    for block in inputs.split(list(sizes)) if len(sizes) > 1 else [inputs]:
        yield entities.first(forward.ops, block).relu_()


def pooled_in_blocks(
    first_layer: FirstLayer, entities: Pooled, forward: ForwardPass
) -> tuple[list[Tensor], Tensor, Tensor]:
    """The blocks of encoded rows, and each list's maximum and sum.

    Autograd goes back through the newest operations first, so it too finishes one block at a time.
    """
    ops: Any = forward.ops
    most = _BLOCK * torch.get_num_threads() // entities.second.inputs
    blocks, results = _blocks(forward.segments(entities.path), max(most, 1)), []
    hidden = first_layer(entities, forward, [len(block.owner) for block in blocks])
    for block, own in zip(blocks, hidden, strict=True):
        rows = entities.second(ops, own).relu_()
        results.append((rows, *ops.pool(rows, block)))
    encoded, maxima, sums = map(list, zip(*results, strict=True))
    if len(blocks) == 1:
        return encoded, maxima[0], sums[0]
    return encoded, torch.cat(maxima), torch.cat(sums)


def _blocks(whole: Segments, most: int) -> list[Segments]:
    """Whole lists, with about `most` rows in each block."""
    if len(whole.owner) <= 2 * most:
        return [whole]
    edges = np.append(whole.starts.numpy(), [len(whole.owner)])
    inner = edges.searchsorted(np.arange(most, edges[-1], most))
    blocks = []
    for first, end in pairwise(np.unique([0, *inner, len(edges) - 1]).tolist()):
        lists, rows = slice(first, end), slice(int(edges[first]), int(edges[end]))
        starts, owner = whole.starts[lists] - rows.start, whole.owner[rows] - first
        blocks.append(Segments(whole.lengths[lists], starts, owner, whole.position[rows]))
    return blocks
