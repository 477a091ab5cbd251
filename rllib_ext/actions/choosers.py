"""A structured action as a tree of choosers, each written once for every framework.

One pass draws the action from noise, or scores one that is given. A model's layers come in through
a `Scorer`. Without one, all allowed choices are equally likely, as in random play.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import log, pi, prod
from typing import Any, Protocol

import numpy as np

from rllib_ext.ragged.paths import Path
from rllib_ext.ragged.tensors import Tensor, TensorColumns

from .categorical import Chosen, Offer, choose
from .kinds import ActionPart, DiscretePart
from .layout import JOINT, ActionLayout
from .masks import Slices
from .restrictions import allowed_by

#: By a part's path, (deciders, choices) with 1.0 for those that masks allow. Others are free.
Allowed = Mapping[Path, Tensor]


class Scorer(Protocol):
    """A `state` has a row for each decider. What later choosers see of a choice is added to it."""

    def scores(self, chooser: "Pick", state: Tensor, offer: Offer) -> Tensor: ...

    def gaussian(self, chooser: "Floats", state: Tensor) -> tuple[Tensor, Tensor]:
        """Means, and log deviations that broadcast to them."""

    def seen(self, chooser: "Single", action: Tensor, offer: Offer | None = None) -> Tensor:
        """With an `offer`, `action` says which of its choices were taken."""

    def of_rows(self, chooser: "Each") -> Tensor:
        """What each row of its list adds to the state."""


@dataclass
class Deciders:
    """Those who each take an action: the observations, or the rows of a `ForEach`'s list."""

    count: Any
    #: The number of each one's observation under None, and of its row under each list it is in.
    places: dict[Path | None, Tensor]
    #: 0, 1, 2 and so on.
    numbers: Tensor
    #: (count, 1): 0.0 for those that a mask makes idle as a whole. None where there is none.
    acts: Tensor | None = None
    #: For each part so far, three (count, 1) tensors: its logp, its entropy, and if it was open.
    terms: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)


@dataclass
class Pass:
    columns: TensorColumns
    scorer: Scorer | None
    #: By the number of a `Single`: its action, or if the pass `draws`, its noise.
    given: Sequence[Tensor]
    draws: bool
    actions: dict[int, Tensor] = field(default_factory=dict)
    #: The same, for discrete parts.
    chosen: dict[int, tuple[Deciders, Offer, Chosen]] = field(default_factory=dict)
    #: By `Each`, and under None for the observations.
    deciders: dict["Each | None", Deciders] = field(default_factory=dict)

    @property
    def ops(self) -> Any:
        return self.columns.ops


class Chooser(ABC):
    """`path` leads to it from the whole action, or from the action of a row."""

    children: Sequence["Chooser"] = ()

    def __init__(self, path: Path, is_seen: bool) -> None:
        self.path, self.is_seen = path, is_seen

    def walk(self) -> Iterator["Chooser"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @abstractmethod
    def decide(self, run: Pass, deciders: Deciders, state: Tensor, allowed: Allowed) -> Tensor:
        """Returns what later parts see of the choice, if it `is_seen` by a `Scorer`, or None."""


class Single(Chooser):
    """One array of the action. It is column `number`, for the rows of the list `within`."""

    def __init__(self, part: ActionPart, is_seen: bool, number: int, within: Path | None) -> None:
        super().__init__(part.path, is_seen)
        self.part, self.number, self.within = part, number, within

    def _note(self, run: Pass, deciders: Deciders, action: Tensor, *terms: Tensor) -> None:
        ops, size = run.ops, self.part.leaf.size
        action = ops.reshape(action, (-1, size))
        run.actions[self.number] = action if deciders.acts is None else action * deciders.acts
        columns = (ops.reshape(term, (-1, size)) for term in terms)
        deciders.terms.append(tuple(ops.row_sum(own) if size > 1 else own for own in columns))


class Floats(Single):
    def decide(self, run: Pass, deciders: Deciders, state: Tensor, allowed: Allowed) -> Tensor:
        ops, given = run.ops, run.given[self.number]
        zeros = given * 0.0
        means, log_deviations = run.scorer.gaussian(self, state) if run.scorer else (zeros, zeros)
        deviations = ops.exp(log_deviations)
        action = means + deviations * given if run.draws else given
        noise, spread = (action - means) / deviations, zeros + log_deviations + log(2 * pi) / 2
        self._note(run, deciders, action, noise * noise * -0.5 - spread, spread + 0.5, zeros + 1.0)
        if run.scorer and self.is_seen:
            return run.scorer.seen(self, run.actions[self.number])
        return None


class Pick(Single):
    """A fixed number of choices, in one branch or several."""

    part: DiscretePart

    def offer(self, run: Pass, deciders: Deciders, mask: Tensor | None) -> Offer:
        ops = run.ops
        lengths = ops.reshape(deciders.numbers * 0, (-1, 1)) + ops.constant(self.part.counts.copy())
        segments = ops.segments(ops.reshape(lengths, (-1,)), deciders.count * self.part.width)
        return Offer(
            segments, segments.position, None if mask is None else ops.reshape(mask, (-1,))
        )

    def possible(self, run: Pass, deciders: Deciders, mask: Tensor | None) -> Tensor | None:
        """`mask`, less the choices that do not exist."""
        return mask

    def decide(self, run: Pass, deciders: Deciders, state: Tensor, allowed: Allowed) -> Tensor:
        ops, scorer = run.ops, run.scorer
        offer = self.offer(run, deciders, allowed.get(self.path))
        scores = (
            scorer.scores(self, state, offer) if scorer else ops.cast(offer.values * 0, "float32")
        )
        chosen = choose(ops, offer, scores, ops.reshape(run.given[self.number], (-1,)), run.draws)
        run.chosen[self.number] = deciders, offer, chosen
        self._note(run, deciders, *chosen[:4])
        return scorer.seen(self, chosen.taken, offer) if scorer and self.is_seen else None


@dataclass(frozen=True)
class Target:
    """A list that a `Select` picks from."""

    path: Path
    #: The list that it is in.
    within: Path | None
    #: A table's rows, present or not.
    capacity: int | None


class Point(Pick):
    """A `Select`. Its choices are the entities that are there."""

    targets: Sequence[Target]

    def offer(self, run: Pass, deciders: Deciders, mask: Tensor | None) -> Offer:
        ops, columns = run.ops, run.columns
        lists = [
            (own, columns.segments(own.path), deciders.places[own.within]) for own in self.targets
        ]
        counts = [ops.gather(segments.lengths, places) for _, segments, places in lists]
        choices = ops.segments(sum(counts[1:], counts[0]), None)

        def by_choice(x: Tensor) -> Tensor:
            return ops.gather(x, choices.owner)

        # Of the earlier lists: each decider's choices and action numbers, and all their rows.
        before = numbered = counts[0] * 0
        base = rows = shift = 0
        for index, ((target, segments, places), count) in enumerate(
            zip(lists, counts, strict=True)
        ):
            own = choices.position + by_choice(ops.gather(segments.starts, places) - before + base)
            if index:
                is_earlier = choices.position < by_choice(before)
                own = ops.where(is_earlier, rows, own)
                shift = ops.where(is_earlier, own * 0 + shift, by_choice(numbered))
            rows, before, base = own, before + count, ops.count(segments.owner) + base
            numbered = numbered + (target.capacity or count)
        slots = ops.concat([columns.slots(own.path) for own in self.targets], axis=0)
        values, allowed, width = ops.gather(slots, rows) + shift, None, self.part.width
        if width:
            allowed = ops.cast(values < width, "float32")
        if mask is not None:
            cells = choices.owner * width + ops.clip(values, None, width - 1)
            allowed = allowed * ops.gather(ops.reshape(mask, (-1,)), cells)
        return Offer(choices, values, allowed, rows)

    def possible(self, run: Pass, deciders: Deciders, mask: Tensor | None) -> Tensor:
        ops, offer, width = run.ops, self.offer(run, deciders, mask), self.part.width
        cells = offer.segments.owner * width + ops.clip(offer.values, None, width - 1)
        return ops.reshape(ops.histogram(cells, deciders.count * width, offer.allowed), (-1, width))


class Group(Chooser):
    """Parts side by side, or if `in_turn`, a chain. They may be the branches of an `array`."""

    def __init__(
        self,
        path: Path,
        is_seen: bool,
        children: Sequence[Chooser],
        in_turn: bool,
        array: ActionPart | None,
    ) -> None:
        super().__init__(path, is_seen)
        self.children, self.in_turn, self.array = children, in_turn, array

    def decide(self, run: Pass, deciders: Deciders, state: Tensor, allowed: Allowed) -> Tensor:
        ops, allowed, seen = run.ops, dict(allowed), None
        picks: Sequence[Any] = self.children
        if isinstance(self.array, DiscretePart) and self.path in allowed:
            for pick in picks:
                start = int(self.array.firsts[pick.path[-1]])
                allowed[pick.path] = ops.columns(allowed[self.path], start, start + pick.part.width)
        joint = self._joint(run, deciders, allowed)
        for index, child in enumerate(picks):
            if joint is not None:  # A choice is allowed if some way to go on from it is.
                joint = ops.reshape(joint, (-1, prod(own.part.width for own in picks[index + 1 :])))
                ways = ops.reshape(ops.row_sum(joint), (-1, child.part.width))
                allowed[child.path] = ops.cast(ways > 0.5, "float32")
            sees = self.in_turn and seen is not None
            own = child.decide(run, deciders, state + seen if sees else state, allowed)
            if own is not None:
                seen = own if seen is None else seen + own
            if joint is not None:
                choice = ops.cast(ops.reshape(run.actions[child.number], (-1,)), "int64")
                joint = ops.gather(joint, deciders.numbers * child.part.width + choice)
        return seen if self.is_seen else None

    def _joint(self, run: Pass, deciders: Deciders, allowed: Allowed) -> Tensor | None:
        """Less what each part's own mask and list rule out, so that no choice is a dead end."""
        ops, joint = run.ops, allowed.get((*self.path, JOINT))
        picks: Sequence[Any] = () if joint is None else self.children
        sizes = [pick.part.width for pick in picks]
        for index, pick in enumerate(picks):
            if (own := pick.possible(run, deciders, allowed.get(pick.path))) is not None:
                # With nothing of its own to choose, a part takes its first choice.
                first = ops.constant(np.eye(1, sizes[index], dtype=np.float32))
                own = own + ops.cast(ops.row_sum(own) < 0.5, "float32") * first
                shape = (-1, prod(sizes[:index]), sizes[index], prod(sizes[index + 1 :]))
                joint = ops.reshape(joint, shape) * ops.reshape(own, (-1, 1, sizes[index], 1))
        return joint


class Each(Chooser):
    """A `ForEach` over the list `target`. It may be the first axis of a padded `array`."""

    #: Of the rows' field `action_mask`: what it says of each part, or its path if it is one flag.
    masks: Slices
    flag: Path | None = None
    #: The most rows that the action has room for.
    limit: int | None = None

    def __init__(
        self,
        path: Path,
        is_seen: bool,
        target: Path,
        actions: ActionLayout,
        array: ActionPart | None,
    ) -> None:
        super().__init__(path, is_seen)
        self.target, self.actions, self.array, self.masks = target, actions, array, {}

    def decide(self, run: Pass, deciders: Deciders, state: Tensor, allowed: Allowed) -> Tensor:
        ops, columns = run.ops, run.columns
        segments = columns.segments(self.target)
        owner, count = segments.owner, ops.count(segments.owner)
        numbers = ops.arange(count)
        places = {path: ops.gather(own, owner) for path, own in deciders.places.items()}
        rows = run.deciders[self] = Deciders(count, places | {self.target: numbers}, numbers)
        rows.acts = None if deciders.acts is None else ops.gather(deciders.acts, owner)
        if self.flag:
            is_set = ops.cast(ops.reshape(columns.column(self.flag), (-1, 1)), "float32") > 0.0
            acts = ops.cast(is_set, "float32")
            rows.acts = acts if rows.acts is None else rows.acts * acts
        own = {path: allowed_by(masks, columns) for path, masks in self.masks.items()}
        if self.array and self.limit and self.path in allowed:
            by_slot = ops.reshape(allowed[self.path], (-1, self.array.width // self.limit))
            slots = ops.clip(columns.slots(self.target), None, self.limit - 1)
            mask = ops.gather(by_slot, owner * self.limit + slots)
            own[()] = own[()] * mask if () in own else mask
        if run.scorer:
            state = ops.gather(state, owner) + run.scorer.of_rows(self)
        if (seen := self.children[0].decide(run, rows, state, own)) is None:
            return None
        lengths = ops.reshape(ops.cast(segments.lengths, "float32"), (-1, 1))
        total = ops.segment_sum(ops.relu(state + seen), owner, deciders.count)
        return total / ops.clip(lengths, 1.0, None)
