"""`Choices` for an action that is structured: a `ForEach`, a `Chain`, or a `Select` with no `n`.

A model draws such an action itself, from noise that comes as further columns of the observations.
The action then takes the noise's place, so it is stored, cut and sent as ragged as they are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rllib_ext.errors import ObservationError
from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.ragged.node import BadValue, Column
from rllib_ext.ragged.numpy_ops import NUMPY
from rllib_ext.ragged.paths import Path, column_name
from rllib_ext.ragged.tensors import Tensor, TensorColumns

from .assembly import assembled, in_columns
from .categorical import LIKELIEST
from .choices import Choices, Reach
from .choosers import Deciders, Floats, Pass, Point, Scorer, Single
from .kinds import FloatPart, Generator
from .layout import ActionLayout
from .restrictions import allowed_by
from .tree import Tree

_FLOAT = np.dtype(np.float32)


class StructuredChoices(Choices):
    def _restrict(self, mask_order: str | None) -> None:
        self.tree = tree = Tree(self, mask_order)
        self.mask_paths += tree.mask_paths
        self.action_columns = [
            Column((f"@action_{own.number}",), _FLOAT, (own.part.leaf.size,), own.within)
            for own in tree.singles
        ]
        self.logp_columns = [
            Column((f"@logp_{index}",), _FLOAT, (), level.target if level else None)
            for index, level in enumerate(tree.levels)
        ]
        decided = (*self.action_columns, *self.logp_columns)
        self.outputs = ("summary", *(str(own.path[0]).lstrip("@") for own in decided))
        self.reaches = [
            Reach(own.part.name, own.targets[0].path, own.part.width)
            for own in tree.singles
            if isinstance(own, Point) and own.part.width and len(own.targets) == 1
        ]
        self.leaf_parts = [own.part for own in tree.singles]

    def run(
        self,
        columns: TensorColumns,
        given: Sequence[Tensor],
        draws: bool,
        scorer: Scorer | None = None,
        state: Tensor = None,
    ) -> Pass:
        ops, count = columns.ops, columns.count(None)
        allowed = {path: allowed_by(masks, columns) for path, masks in self.masks.items()}
        if columns.forbidden is not None:
            free = 1.0 - ops.cast(columns.forbidden, "float32")
            for path, span in self.actions.spans.items():
                if span.stop > span.start and not self._is_float(path):
                    own = ops.columns(free, span.start, span.stop)
                    allowed[path] = allowed[path] * own if path in allowed else own
        run, numbers = Pass(columns, scorer, given, draws), ops.arange(count)
        run.deciders[None] = Deciders(count, {None: numbers}, numbers)
        self.tree.root.decide(run, run.deciders[None], state, allowed)
        return run

    def _is_float(self, path: Path) -> bool:
        return any(own.path == path and isinstance(own, FloatPart) for own in self.actions.parts)

    def levels(self, run: Pass) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Each level's deciders: their logp and entropy, 1.0 unless idle, and their observation."""
        ops, found = run.ops, []
        for level in self.tree.levels:
            deciders = run.deciders[level]
            logp, entropy, opened = (
                sum(own[1:], own[0]) for own in zip(*deciders.terms, strict=True)
            )
            acts = ops.cast(opened > 0.5, "float32")
            acts = acts if deciders.acts is None else acts * deciders.acts
            logp, entropy, acts = (ops.reshape(own, (-1,)) for own in (logp, entropy, acts))
            found.append((logp, entropy, acts, deciders.places[None]))
        return found

    def with_noise(self, batch: RaggedBatch, rng: Generator) -> RaggedBatch:
        """As a model needs it to act. Without `rng`, that takes the likeliest choices."""
        if self.action_columns[0] in batch.columns:
            end = batch.columns.index(self.action_columns[0])
            batch = RaggedBatch(
                batch.columns[:end], batch.arrays[:end], len(batch), batch.forbidden
            )
        noise = [noise_for(own, batch.items(own.within), rng) for own in self.tree.singles]
        return batch.extended(self.action_columns, noise)

    def assemble(self, batch: RaggedBatch, drawn: Sequence[np.ndarray]) -> list[Any]:
        """From a column for each `Single`, to the parts of the action as a policy makes them."""
        found = assembled(self.tree.root, self._on_host(batch), drawn)
        return [found[path] for path in self.actions.paths]

    def _on_host(self, batch: RaggedBatch) -> TensorColumns:
        return TensorColumns(NUMPY, self.layout, batch.arrays, batch.forbidden)

    def at_random(
        self, batch: RaggedBatch, normalized: bool, rng: np.random.Generator
    ) -> tuple[list[Any], list[np.ndarray]]:
        noise = [
            own.part.at_random(batch.items(own.within), normalized, rng)
            if isinstance(own.part, FloatPart)
            else noise_for(own, batch.items(own.within), rng)
            for own in self.tree.singles
        ]
        run = self.run(self._on_host(batch), noise, draws=True)
        drawn = [run.actions[own.number] for own in self.tree.singles]
        return self.assemble(batch, drawn), drawn + [own[0] for own in self.levels(run)]

    def require_room(self, batch: RaggedBatch, source: Callable[[int], str]) -> None:
        limited = [(each, each.limit) for each in self.tree.eaches if each.limit is not None]
        if not limited:
            return
        columns = self._on_host(batch)
        for each, limit in limited:
            if (slots := columns.slots(each.target)).max(initial=0) >= limit:
                ends = batch.bounds()[each.target][1:]
                index = int(ends.searchsorted(slots.argmax(), side="right"))
                raise ObservationError(
                    f"{column_name(each.target)}: has {slots.max() + 1} rows, but the action has "
                    f"room for {each.limit} ({source(index)})"
                )

    def idle(self, batch: RaggedBatch) -> np.ndarray | None:
        """A list of actions may be empty, so with one an agent is never idle."""
        if not len(batch) or self.tree.eaches or (not self.masks and batch.forbidden is None):
            return None
        if batch.forbidden is None:
            first = next(iter(self.masks.values()))[0]
            if first.allowed(batch.arrays[self.layout.index[first.path]]).any(axis=1).all():
                return None
        noise = [noise_for(own, len(batch), None) for own in self.tree.singles]
        idle: np.ndarray = self.levels(self.run(self._on_host(batch), noise, draws=True))[0][2] == 0
        return idle if idle.any() else None

    def as_made(self, batch: RaggedBatch, actions: list[Any]) -> list[np.ndarray]:
        by_path = dict(zip(self.actions.paths, actions, strict=True))
        found = in_columns(self.tree.root, self._on_host(batch), by_path)
        return [found[own.number] for own in self.tree.singles]

    def require_allowed(self, batch: RaggedBatch, actions: list[Any]) -> None:
        columns, singles = self._on_host(batch), self.tree.singles
        given = self.as_made(batch, actions)
        run = self.run(columns, given, draws=False)
        for number, (deciders, offer, chosen) in run.chosen.items():
            taken = NUMPY.histogram(offer.segments.owner, len(chosen.is_open), chosen.taken)
            is_wrong = (taken < chosen.is_open).reshape(given[number].shape)
            is_wrong &= deciders.acts is None or deciders.acts > 0
            for row in np.flatnonzero(is_wrong.any(axis=1))[:1]:
                single = singles[number]
                value = (given[number][row] + single.part.starts).reshape(single.part.leaf.shape)
                where = ""
                if single.within is not None:
                    where = f" in row {columns.slots(single.within)[row]}"
                reason = f"{value} for {single.part.name}{where} is masked, or names no entity"
                raise BadValue(deciders.places[None][row], reason)
        drawn = [run.actions[n] if n in run.chosen else own for n, own in enumerate(given)]
        actions[:] = self.actions.to_env(self.assemble(batch, drawn), normalize=False, clip=True)


def noise_for(single: Single, count: int, rng: Generator) -> np.ndarray:
    shape = (count, single.part.leaf.size)
    if rng is None:
        return np.full(shape, 0.0 if isinstance(single, Floats) else LIKELIEST, _FLOAT)
    return (rng.standard_normal if isinstance(single, Floats) else rng.random)(shape, np.float32)


def choices_for(
    layout: Layout, actions: ActionLayout, mask_key: str, mask_order: str | None = None
) -> Choices:
    kind = StructuredChoices if actions.is_structured else Choices
    return kind(layout, actions, mask_key, mask_order)
