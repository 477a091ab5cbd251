"""Which discrete actions an observation allows: action masks and `Select`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rllib_ext.errors import ObservationError, SpaceError

from .actions import ActionLayout, ActionPart
from .batch import RaggedBatch
from .layout import Layout
from .leaves import Leaf, Selection
from .lists import ListNode
from .node import BadValue, Node
from .paths import ROWS, Path, column_name, subscripts
from .records import Record
from .tables import SLOTS

#: The logit of a forbidden action: no chance, yet finite, so entropies and divergences are too.
FORBIDDEN = -1e9


@dataclass(frozen=True)
class MaskSlice:
    """Values `start` to `stop` of the flattened field at `path`."""

    path: Path
    start: int
    stop: int


@dataclass(frozen=True)
class Limits:
    """What narrows one part of the action: masks that cover it, and a list to pick from."""

    part: ActionPart
    masks: tuple[MaskSlice, ...]
    target: Path | None


class Choices:
    """Matches an observation's mask and lists with the parts of an action."""

    def __init__(self, layout: Layout, actions: ActionLayout, mask_key: str) -> None:
        self.layout, self.actions = layout, actions
        fields = layout.root.children() if isinstance(layout.root, Record) else {}
        self.mask_path: Path | None = (mask_key,) if mask_key in fields else None
        masks: dict[Path, list[MaskSlice]] = {}
        if self.mask_path:
            _match(fields[mask_key], self.mask_path, actions.parts, 0, masks)
        self.limits = [
            Limits(part, tuple(masks.get(part.path, ())), self._target(part))
            for part in actions.parts
        ]
        self.limited = bool(masks) or any(limits.target is not None for limits in self.limits)

    def _target(self, part: ActionPart) -> Path | None:
        if not isinstance(part.leaf, Selection):
            return None
        path, _ = self.layout.find(part.leaf.target, ListNode, f"The Select at {part.name}")
        if ROWS in path:
            raise SpaceError(f"{part.name} selects from {column_name(path)}, inside another list.")
        return path

    def allowed(self, batch: RaggedBatch, limits: Limits) -> np.ndarray:
        """A (batch, choices) array that is True for what one discrete part may take."""
        if limits.masks:
            columns = [(batch.arrays[self.layout.index[m.path]], m) for m in limits.masks]
            pieces = [a.reshape(len(batch), -1)[:, m.start : m.stop] > 0 for a, m in columns]
            allowed = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        else:
            allowed = np.ones((len(batch), limits.part.width), bool)
        if limits.target is not None:
            present = self._present(batch, limits.target, limits.part.width)
            allowed &= present
            allowed[~present.any(axis=1), 0] = True
        return allowed

    def _present(self, batch: RaggedBatch, target: Path, width: int) -> np.ndarray:
        lengths = batch.arrays[self.layout.index[target]]
        if (*target, SLOTS) not in self.layout.index:
            return np.asarray(np.arange(width) < lengths[:, None])
        slots = batch.arrays[self.layout.index[(*target, SLOTS)]].astype(np.int64)
        present = np.zeros((len(batch), width + 1), bool)
        present[np.repeat(np.arange(len(batch)), lengths), slots.clip(max=width)] = True
        return present[:, :width]

    def check(self, batch: RaggedBatch, source: Callable[[int], str]) -> None:
        """Refuse observations that ask for a decision and allow none."""
        for limits in self.limits:
            counts = limits.part.counts
            if not limits.masks or counts is None or not len(batch):
                continue
            is_open = np.logical_or.reduceat(
                self.allowed(batch, limits), counts.cumsum() - counts, axis=1
            )
            if not is_open.all():
                index, branch = np.argwhere(~is_open)[0].tolist()
                mask = limits.masks[branch if len(limits.masks) > 1 else 0]
                choice = limits.part.name + (f"[{branch}]" if len(counts) > 1 else "")
                raise ObservationError(
                    f"obs{subscripts(mask.path)}: allows no choice for {choice} ({source(index)})"
                )

    def require_allowed(self, batch: RaggedBatch, actions: list[np.ndarray]) -> None:
        """Raise `BadValue` if an action, given by parts as environments take it, is not allowed."""
        for limits, array in zip(self.limits, actions, strict=True):
            part = limits.part
            if part.counts is None or (not limits.masks and limits.target is None):
                continue
            taken = array.reshape(len(batch), -1) - part.starts + part.counts.cumsum() - part.counts
            fine = np.take_along_axis(self.allowed(batch, limits), taken, axis=1).all(axis=1)
            if not fine.all():
                index = int(fine.argmin())
                raise BadValue(index, f"{array[index]} is masked, or names no entity", part.path)


def _match(
    mask: Node, path: Path, parts: list[ActionPart], depth: int, out: dict[Path, list[MaskSlice]]
) -> None:
    """Share out `mask` among `parts`, whose paths agree in their first `depth` keys."""
    discrete = [part for part in parts if part.counts is not None]
    if isinstance(mask, Leaf) and mask.size == sum(part.width for part in discrete):
        start = 0
        for part in discrete:
            out[part.path] = [MaskSlice(path, start, start + part.width)]
            start += part.width
        return
    if isinstance(mask, Record) and parts and len(parts[0].path) > depth:
        for key, field in mask.children().items():
            under = [part for part in parts if part.path[depth] == key]
            _match(field, (*path, key), under, depth + 1, out)
        return
    if isinstance(mask, Record) and discrete:
        sizes = {key: getattr(field, "size", None) for key, field in mask.children().items()}
        if list(sizes.values()) == np.asarray(discrete[0].counts).tolist():
            out[discrete[0].path] = [MaskSlice((*path, k), 0, n or 0) for k, n in sizes.items()]
            return
    wanted = ", ".join(f"{part.width} for {part.name}" for part in discrete) or "none"
    raise SpaceError(
        f"obs{subscripts(path)} does not match the action space. A mask needs one value for each "
        f"discrete choice ({wanted}). If it is no mask, set action_mask_key to another name."
    )
