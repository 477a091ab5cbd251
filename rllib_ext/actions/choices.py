"""Which discrete actions an observation allows: action masks and `Select`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from rllib_ext.errors import ObservationError, SpaceError
from rllib_ext.ragged.batch import RaggedBatch
from rllib_ext.ragged.layout import Layout, walk
from rllib_ext.ragged.lists import ListNode
from rllib_ext.ragged.node import BadValue
from rllib_ext.ragged.paths import ROWS, Path, column_name, field_name, subscripts
from rllib_ext.ragged.records import Record

from .kinds import ActionPart, DiscretePart, SelectPart
from .layout import ActionLayout
from .masks import MaskMatcher, MaskReader, MaskSlice, stacked_frames
from .restrictions import Restriction, SelectRestriction

#: The logit of a forbidden action: no chance, yet finite, so entropies and divergences are too.
FORBIDDEN = -1e9


class NoChoiceError(ObservationError):
    """Nobody who was asked for an action may choose anything."""


class Choices:
    """Matches an observation's mask and lists with the parts of an action."""

    def __init__(
        self, layout: Layout, actions: ActionLayout, mask_key: str, mask_order: str | None = None
    ) -> None:
        self.layout, self.actions, self.mask_key = layout, actions, mask_key
        fields = layout.root.children() if isinstance(layout.root, Record) else {}
        self.mask_path: Path | None = (mask_key,) if mask_key in fields else None
        masks, self._frames = {}, stacked_frames(layout.root)
        if self.mask_path:
            masks = MaskMatcher(actions, mask_order, "obs").match(
                fields[mask_key], self.mask_path, self._frames
            )
        spans = map(slice, actions.edges, actions.edges[1:])
        self.restrictions = [
            self._restriction(part, tuple(masks.get(part.path, ())), span)
            for part, span in zip(actions.parts, spans, strict=True)
        ]
        #: Each discrete part, with its number and its restriction.
        self.discrete = [
            (index, own.part, own)
            for index, own in enumerate(self.restrictions)
            if isinstance(own.part, DiscretePart)
        ]
        self._info_masks = MaskReader(actions, mask_order, f"info{subscripts([mask_key])}")
        self._has_choices = actions.has_choices
        self.limited = bool(masks) or any(
            restriction.target is not None for restriction in self.restrictions
        )

    def _restriction(
        self, part: ActionPart, masks: tuple[MaskSlice, ...], span: slice
    ) -> Restriction:
        if not isinstance(part, SelectPart):
            return Restriction(part, masks, span)
        name = field_name(part.leaf.target)
        if self._frames:  # In a stack, the list of the last frame.
            fields = {field_name(path): node for path, node in walk(self.layout.root)}
            if isinstance(fields.get(name), Record):
                name = field_name([*filter(None, [name]), self._frames - 1])
        path, _ = self.layout.find(name, ListNode, f"The Select at {part.name}")
        if ROWS in path:
            raise SpaceError(f"{part.name} selects from {column_name(path)}, inside another list.")
        return SelectRestriction(part, masks, span, path)

    @cached_property
    def floor(self) -> np.ndarray:
        """The logit of each choice where it is forbidden.

        A branch's first stands far above its others. So it is certain where nothing is allowed,
        with no entropy and no gradient.
        """
        floor = np.full(self.actions.width, 2 * FORBIDDEN, np.float32)
        for _, part, own in self.discrete:
            floor[own.span.start + part.firsts] = FORBIDDEN
        return floor

    def with_info_masks(
        self, batch: RaggedBatch, infos: Sequence[Any], source: Callable[[int], str]
    ) -> RaggedBatch:
        """`batch`, with the masks that its observations' `infos` hold, if any do."""
        key = self.mask_key
        masks = [info.get(key) for info in infos if info]
        if not self._has_choices or all(mask is None for mask in masks):
            return batch
        masks = [info.get(key) if info else None for info in infos]
        return replace(batch, forbidden=self._info_masks.forbidden(masks, source))

    def masked(self, logits: np.ndarray, forbidden: np.ndarray | None) -> np.ndarray:
        """`logits` that the observations' own masks have been applied to, with more ruled out."""
        ruled_out = logits <= FORBIDDEN
        return np.where(
            ruled_out if forbidden is None else ruled_out | forbidden, self.floor, logits
        )

    def allowed(self, batch: RaggedBatch, restriction: Restriction) -> np.ndarray:
        """A (batch, choices) array that is True for what one part may take.

        A branch with nothing allowed takes its first choice.
        """
        allowed = restriction.offered_on_host(self.layout, batch)
        if isinstance(part := restriction.part, DiscretePart):
            allowed[:, part.firsts] |= ~np.logical_or.reduceat(allowed, part.firsts, axis=1)
        return allowed

    def idle(self, batch: RaggedBatch) -> np.ndarray | None:
        """Which observations allow no choice in any part. None if there is no such one."""
        if not len(batch) or (self.mask_path is None and batch.forbidden is None):
            return None
        if len(self.discrete) < len(self.restrictions):  # Floats can always be chosen.
            return None
        idle = np.ones(len(batch), bool)
        for restriction in self.restrictions:
            idle &= ~restriction.offered_on_host(self.layout, batch).any(axis=1)
            if not idle.any():
                return None
        return idle

    def no_choice(self, source: str) -> NoChoiceError:
        name = f"obs{subscripts(self.mask_path)}" if self.mask_path else self.mask_key
        parts = ", ".join(part.name for part in self.actions.parts)
        return NoChoiceError(
            f"{name}: allows no choice for {parts}, and nobody else has one ({source})"
        )

    def check(self, batch: RaggedBatch, source: Callable[[int], str]) -> None:
        """Refuse a batch in which nobody can choose anything."""
        if (idle := self.idle(batch)) is not None and idle.all():
            raise self.no_choice(source(0))

    def first_choices(self, count: int) -> list[np.ndarray]:
        """The action of `count` agents that are `idle`, by parts, as a policy makes them."""
        return [np.zeros((count, part.leaf.size), np.int64) for part in self.actions.parts]

    def require_allowed(self, batch: RaggedBatch, actions: list[np.ndarray]) -> None:
        """Raise `BadValue` if an action, given by parts as environments take it, is not allowed.

        A branch with nothing allowed is set to its first choice, whatever it was.
        """
        for number, part, restriction in self.discrete:
            array = actions[number]
            is_free = (
                not restriction.masks and restriction.target is None and batch.forbidden is None
            )
            if is_free:
                continue
            offered, firsts = restriction.offered_on_host(self.layout, batch), part.firsts
            is_open = np.logical_or.reduceat(offered, firsts, axis=1)
            chosen = np.where(is_open, array.reshape(len(batch), -1) - part.starts, 0)
            fine = (np.take_along_axis(offered, chosen + firsts, axis=1) | ~is_open).all(axis=1)
            if not fine.all():
                index = int(fine.argmin())
                raise BadValue(index, f"{array[index]} is masked, or names no entity", part.path)
            array[...] = (chosen + part.starts).reshape(array.shape)
