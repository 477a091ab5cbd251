"""Which discrete actions an observation allows: action masks and `Select`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rllib_ext.errors import ObservationError, SpaceError
from rllib_ext.ragged.batch import RaggedBatch
from rllib_ext.ragged.layout import Layout, walk
from rllib_ext.ragged.lists import ListNode
from rllib_ext.ragged.node import BadValue, Column, Node
from rllib_ext.ragged.paths import ROWS, Path, column_name, field_name, subscripts
from rllib_ext.ragged.records import Record

from .kinds import ActionPart, DiscretePart, FloatPart, Generator, SelectPart
from .layout import ActionLayout
from .masks import MaskMatcher, MaskReader, stacked_frames
from .restrictions import Restriction, SelectRestriction

#: The logit of a forbidden action: no chance, yet finite, so entropies and divergences are too.
FORBIDDEN = -1e9


class NoChoiceError(ObservationError):
    """Nobody who was asked for an action may choose anything."""


class Reach(NamedTuple):
    """A `Select` that can pick only from the first `n` rows of its list."""

    name: str
    target: Path
    n: int


class Choices:
    """Matches an observation's mask and lists with the parts of an action."""

    #: Where a structured action is stored, and the log-probability of each who chose a part of it.
    action_columns: Sequence[Column] = ()
    logp_columns: Sequence[Column] = ()
    #: The names in an ONNX graph of what a model gives when it acts.
    outputs: Sequence[str] = ("logits",)

    def __init__(
        self, layout: Layout, actions: ActionLayout, mask_key: str, mask_order: str | None = None
    ) -> None:
        self.layout, self.actions, self.mask_key = layout, actions, mask_key
        mask = mask_in(layout, mask_key)
        self.mask_path: Path | None = (mask_key,) if mask else None
        #: That and the masks of rows.
        self.mask_paths: list[Path] = [(mask_key,)] if mask else []
        self._frames, matcher = stacked_frames(layout.root), MaskMatcher(actions, mask_order, "obs")
        self.masks = matcher.match(mask, (mask_key,), self._frames) if mask else {}
        self._info_masks = MaskReader(actions, mask_order, f"info{subscripts([mask_key])}")
        self._has_choices = actions.has_choices
        #: The arrays that are chosen, wherever they stand.
        self.leaf_parts = actions.parts
        self._restrict(mask_order)

    def _restrict(self, mask_order: str | None) -> None:
        self.restrictions = list(map(self._restriction, self.actions.parts))
        #: Each discrete part, with its number and its restriction.
        self.discrete = [
            (index, own.part, own)
            for index, own in enumerate(self.restrictions)
            if isinstance(own.part, DiscretePart)
        ]
        self.reaches = [
            Reach(own.part.name, own.target, own.part.width)
            for own in self.restrictions
            if own.target is not None
        ]
        self.limited = bool(self.masks or self.reaches)

    def _restriction(self, part: ActionPart) -> Restriction:
        masks, span = tuple(self.masks.get(part.path, ())), self.actions.spans[part.path]
        if not isinstance(part, SelectPart):
            return Restriction(part, masks, span)
        path, _ = self.find_list(field_name(part.leaf.target), f"The Select at {part.name}")
        if ROWS in path:
            raise SpaceError(f"{part.name} selects from {column_name(path)}, inside another list.")
        return SelectRestriction(part, masks, span, path)

    def find_list(self, name: str, wanted_by: str) -> tuple[Path, ListNode]:
        """In a stack of frames, that of the last."""
        fields = {field_name(path): node for path, node in walk(self.layout.root)}
        if self._frames and isinstance(fields.get(name), Record):
            name = field_name([*filter(None, [name]), self._frames - 1])
        return self.layout.find(name, ListNode, wanted_by)

    def is_mask(self, path: Path) -> bool:
        return any(path[: len(own)] == own for own in self.mask_paths)

    def with_noise(self, batch: RaggedBatch, rng: Generator) -> RaggedBatch:
        """As a model needs it to act. Only a structured action is drawn inside the model."""
        return batch

    def require_room(self, batch: RaggedBatch, source: Callable[[int], str]) -> None:
        """Refuse a list with more rows than its padded action."""

    def at_random(
        self, batch: RaggedBatch, normalized: bool, rng: np.random.Generator
    ) -> tuple[list[Any], list[np.ndarray]]:
        """Evenly among the allowed actions, and the columns of a structured one.

        `normalized` is how its floats will be read.
        """
        actions = []
        for own in self.restrictions:
            if isinstance(part := own.part, DiscretePart):
                actions.append(part.at_random(self.allowed(batch, own), rng))
            elif isinstance(part, FloatPart):
                scaled = normalized and self.actions.scales(part)
                actions.append(part.at_random(len(batch), scaled, rng))
        return actions, []

    def as_made(self, batch: RaggedBatch, actions: list[Any]) -> list[np.ndarray]:
        """From allowed actions as environments take them, an array for each of `leaf_parts`.

        They are as a policy would have made them, except that floats keep their units.
        """
        return [
            (array.reshape(len(batch), -1) - part.starts).reshape(-1, *part.made_shape)
            for part, array in zip(self.leaf_parts, actions, strict=True)
        ]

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
        self.require_room(batch, source)
        if (idle := self.idle(batch)) is not None and idle.all():
            raise self.no_choice(source(0))

    def first_choices(self, count: int) -> list[np.ndarray]:
        """The action of `count` agents that are `idle`, by parts, as a policy makes them."""
        return [np.zeros((count, part.leaf.size), np.int64) for part in self.actions.parts]

    def require_allowed(self, batch: RaggedBatch, actions: list[Any]) -> None:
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


def mask_in(layout: Layout, key: str) -> Node | None:
    return layout.root.children().get(key) if isinstance(layout.root, Record) else None
