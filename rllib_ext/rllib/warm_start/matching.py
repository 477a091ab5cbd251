"""Which places of an old axis and a new one stand for the same thing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np

from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.axes import Axis, Segment


class Placed(NamedTuple):
    segment: Segment
    span: slice


def side_by_side(old: Axis, new: Axis) -> Iterator[tuple[Placed | None, Placed | None]]:
    """Each segment with its match, if it has one."""
    before, after = _by_key(old), _by_key(new)
    return ((before.get(key), after.get(key)) for key in before | after)


def _by_key(axis: Axis) -> dict[tuple[str, ...], Placed]:
    edges = list(accumulate((own.width for own in axis), initial=0))
    spans = map(slice, edges, edges[1:])
    return {
        (own.name, own.kind, *own.aspect): Placed(own, span)
        for own, span in zip(axis, spans, strict=True)
    }


def cells_of(segment: Segment) -> np.ndarray:
    """The cell of each place."""
    return np.repeat(np.arange(prod(segment.shape)), segment.cell_counts)


def ranks_of(segment: Segment) -> np.ndarray:
    """Where each place is in its cell."""
    counts, cells = segment.cell_counts, cells_of(segment)
    return np.asarray(np.arange(len(cells)) - (counts.cumsum() - counts)[cells])


def numbers_of(segment: Segment) -> np.ndarray:
    """What the environment calls each place of a cell."""
    if segment.alphabet:
        return np.array(list(map(ord, segment.alphabet)))
    starts = np.broadcast_to(np.ravel(segment.starts), prod(segment.shape))
    return np.asarray(ranks_of(segment) + starts[cells_of(segment)].astype(np.int64))


def new_cells(old: Segment, new: Segment) -> np.ndarray:
    """For each old cell, the new one with its index, or -1."""
    before, after = old.shape or (1,), new.shape or (1,)
    if len(before) != len(after):
        if prod(before) == prod(after):
            return np.arange(prod(before))
        raise SettingError(
            f"{new.name} was shaped {old.shape} and is {new.shape}, so its numbers cannot be "
            "matched. Give it as many axes as it had, or a new name."
        )
    index = np.indices(before).reshape(len(before), -1)
    fits = (index < np.array(after)[:, None]).all(axis=0)
    return np.where(fits, np.ravel_multi_index(tuple(index), after, mode="clip"), -1)


def pairs(old: Segment, new: Segment) -> tuple[np.ndarray, np.ndarray]:
    """The places that both have: where they are in the old one, and where in the new."""
    cells = new_cells(old, new)[cells_of(old)]
    known, ranks = np.unique(
        np.concatenate([numbers_of(old), numbers_of(new)]), return_inverse=True
    )
    keys = np.concatenate([cells, cells_of(new)]) * len(known) + ranks
    _, before, after = np.intersect1d(keys[: len(cells)], keys[len(cells) :], return_indices=True)
    return before, after


def as_codes(segment: Segment) -> Segment:
    """Of categories: the numbers of their codes, which a one-hot code has one of for each."""
    counts = segment.embedding[1] if segment.embedding else segment.counts
    return replace(segment, counts=counts, starts=0, alphabet="", embedding=None)
