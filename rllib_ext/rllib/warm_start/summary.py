"""Says what was kept, added and dropped."""

import textwrap
from collections.abc import Mapping

import numpy as np

from rllib_ext.models.encoder.axes import CATEGORIES, CHOICES, COUNTED, Segment

from .contents import Contents
from .matching import cells_of, new_cells, numbers_of, pairs

_MOST_LISTED = 6


def summary(old: Contents, new: Contents, moved: Mapping[str, str]) -> list[str]:
    before, after = old.named(), new.named()
    kept = [name for name in after if name in before]
    added, dropped = _only_in(after, before), _only_in(before, after)
    for name in kept:
        source, target = before[name], after[name]
        added += _parts_only_in(target, source)
        dropped += _parts_only_in(source, target)
    added += _more_layers(old, new)
    by_name = [f"{len(new.others)} layers by name"] * bool(new.others)
    groups = {"Kept": kept + by_name, "Added": added, "Dropped": dropped}
    lines = [f"{was} is now {name}." for was, name in moved.items()]
    for title, names in groups.items():
        text = f"{title}: {'; '.join(names) or 'nothing'}"
        lines += textwrap.wrap(text, 98, subsequent_indent="  ", break_on_hyphens=False)
    if any(name.startswith("obs") for name in before.keys() - after.keys()):
        lines.append("It acts as the old one would if the dropped fields had their usual values.")
    has_more = any(_parts_only_in(after[n], before[n]) for n in kept if after[n].kind == CHOICES)
    if has_more and new.is_masked:
        lines.append("Where a mask allows only its least likely choices, it may take a new one.")
    return lines


def _only_in(own: Mapping[str, Segment], other: Mapping[str, Segment]) -> list[str]:
    """A list stands for its fields."""
    names = [name for name in own if name not in other]
    return [name for name in names if not any(name.startswith(f"{outer}[]") for outer in names)]


def _parts_only_in(own: Segment, other: Segment) -> list[str]:
    found = []
    is_shared = new_cells(own, other) >= 0
    if not is_shared.all():
        indices = np.argwhere(~is_shared.reshape(own.shape or 1)).tolist()
        found.append(f"{own.name} at {_listed(list(map(str, indices)))}")
    if own.kind in (CATEGORIES, CHOICES, COUNTED):
        cells, numbers = cells_of(own), numbers_of(own)
        is_only = is_shared[cells]
        is_only[pairs(own, other)[0]] = False
        for cell in np.unique(cells[is_only]):
            shown = numbers[is_only & (cells == cell)].tolist()
            words = (
                [repr(chr(number)) for number in shown] if own.alphabet else list(map(str, shown))
            )
            index = str(list(map(int, np.unravel_index(cell, own.shape)))) if own.shape else ""
            found.append(f"{own.name}{index} = {_listed(words)}")
    return found if len(found) <= _MOST_LISTED else [*found[:_MOST_LISTED], f"more of {own.name}"]


def _listed(words: list[str]) -> str:
    if len(words) <= _MOST_LISTED:
        return ", ".join(words)
    return f"{words[0]}, {words[1]} ... {words[-1]} ({len(words)} in all)"


def _more_layers(old: Contents, new: Contents) -> list[str]:
    found = []
    for place in new.features:
        before, after = old.networks[place], new.networks[place]
        for name in ("history", "attention_layers", "position"):
            if (value := getattr(after.options, name)) > getattr(before.options, name):
                found.append(f"{name}={value}")
        if after.attention:
            apart = [own for own in after.outer_lists if own not in after.attention.lists]
            names = [own.axis[0].name for own in apart]
            found += [f"no attention for {name}" for name in names if name not in old.named()]
    return list(dict.fromkeys(found))
