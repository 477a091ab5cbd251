"""The weights along a new axis that compute what those along an old one did."""

from collections.abc import Callable
from math import prod

import numpy as np

from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.axes import (
    CATEGORIES,
    CHOICES,
    FLOATS,
    LOG_DEVIATIONS,
    Axis,
    Label,
    Segment,
    width_of,
)

from .matching import as_codes, cells_of, new_cells, pairs, ranks_of, side_by_side

#: The new choices of a branch together start this far below the mean logit of its old ones. A wider
#: margin makes them slower to learn, but a mask may allow only choices that are below the mean.
MARGIN, MASKED_MARGIN = 1.0, 3.0

#: Gives the old model's embeddings.
Tables = Callable[[Label], np.ndarray]


def carried_inputs(
    weight: np.ndarray, old: Axis, new: Axis, fresh: np.ndarray, tables: Tables
) -> tuple[np.ndarray, np.ndarray]:
    """The new rows of `weight`, and what its bias gains. `fresh` are those of the new model."""
    carried, gain = np.zeros((width_of(new), weight.shape[1])), np.zeros(weight.shape[1])
    for before, after in side_by_side(old, new):
        if before is None:
            if after and after.segment.starts_silent:
                carried[after.span] = fresh[after.span]
            continue
        rows, source = weight[before.span], before.segment
        is_gone = np.ones(len(rows), bool)
        if after:
            is_gone = new_cells(source, after.segment)[cells_of(as_codes(source))] < 0
            gain += _carry_rows(rows, source, after.segment, carried[after.span], tables)
        if is_gone.any():
            gain += (_usual(source, tables) * is_gone) @ rows
    return carried, gain


def _carry_rows(
    rows: np.ndarray, old: Segment, new: Segment, out: np.ndarray, tables: Tables
) -> np.ndarray | float:
    if new.embedding:
        before, after = pairs(as_codes(old), as_codes(new))
        out[after] = rows[before]
        return 0.0
    before, after = pairs(old, new)
    if old.embedding:  # To a one-hot code: each category's row is what its embedding added.
        by_cell = rows.reshape(prod(old.shape), old.embedding[1], -1)
        codes, cells = tables(old.embedding[0])[before], cells_of(old)[before]
        for cell in np.unique(cells):
            out[after[cells == cell]] = codes[cells == cell] @ by_cell[cell]
        return 0.0
    scale, shift = _conversion(new, old, after, before)
    out[after] = rows[before] * scale[:, None]
    return np.asarray(shift @ rows[before])


def _usual(segment: Segment, tables: Tables) -> np.ndarray:
    """What stands in for a field that is gone. Its categories count as equally likely."""
    counts = segment.cell_counts
    if segment.embedding:
        sums = np.add.reduceat(tables(segment.embedding[0]), counts.cumsum() - counts)
        return np.ravel(sums / counts[:, None])
    if segment.kind in (CATEGORIES, CHOICES):
        return np.asarray(1 / counts[cells_of(segment)])
    return np.full(segment.width, segment.usual)


def carried_embedding(old: Segment, new: Segment, fresh: np.ndarray, tables: Tables) -> np.ndarray:
    """It begins with the old code, and a new category has zeros there. The rest is not yet read."""
    cells, widths = new_cells(old, new), as_codes(old).cell_counts
    used = np.zeros(prod(new.shape), int)
    used[cells[cells >= 0]] = widths[cells >= 0]
    if (most := int(used.max())) > fresh.shape[1]:
        raise SettingError(
            f"{new.name} had a code of {most} numbers, and its embedding has {fresh.shape[1]}. "
            f"Set the option forms to {{{new.name!r}: {most}}}."
        )
    table = np.where(np.arange(fresh.shape[1]) < used[cells_of(new), None], 0, fresh)
    before, after = pairs(old, new)
    if old.embedding:
        table[after, :most] = tables(old.embedding[0])[before, :most]
    else:
        table[after, ranks_of(old)[before]] = 1
    return table


def carried_outputs(affine: np.ndarray, old: Axis, new: Axis, margin: float = MARGIN) -> np.ndarray:
    """The new columns of a weight whose last row is its bias. A new part starts undecided."""
    carried = np.zeros((len(affine), width_of(new)))
    for before, after in side_by_side(old, new):
        if not (before and after):
            continue
        source, target, out = before.segment, after.segment, carried[:, after.span]
        places, kept = pairs(source, target)
        out[:, kept] = affine[:, before.span][:, places]
        scale, shift = _conversion(source, target, places, kept)
        if LOG_DEVIATIONS in target.aspect:
            out[-1, kept] += np.log(scale)
        else:
            out[:, kept] *= scale
            out[-1, kept] += shift
        if target.kind == CHOICES:
            _start_unlikely(out, cells_of(target), kept, margin)
    return carried


def _start_unlikely(out: np.ndarray, cells: np.ndarray, kept: np.ndarray, margin: float) -> None:
    """The mean of the old logits is no higher than the best of them, in every state."""
    is_kept = np.isin(np.arange(len(cells)), kept)
    for cell in np.intersect1d(cells[is_kept], cells[~is_kept]):
        added = (cells == cell) & ~is_kept
        out[:, added] = out[:, (cells == cell) & is_kept].mean(axis=1, keepdims=True)
        out[-1, added] -= margin + np.log(added.sum())


def _conversion(
    source: Segment, target: Segment, at_source: np.ndarray, at_target: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the shift that turn an action's numbers into those of other bounds."""
    if source.kind != FLOATS:
        return np.ones(len(at_source)), np.zeros(len(at_source))

    def units(own: Segment, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centre, radius = own.units or (np.zeros(own.width), np.ones(own.width))
        return centre[places], np.where(radius > 0, radius, 1)[places]

    (centre, radius), (new_centre, new_radius) = units(source, at_source), units(target, at_target)
    return radius / new_radius, (centre - new_centre) / new_radius
