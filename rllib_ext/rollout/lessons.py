"""Observations with the actions that a teacher took on them, for a model to learn from."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tree

from rllib_ext.actions import Choices
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.batch import ranges
from rllib_ext.ragged.steps import StepLayout

from .actors import Recalled
from .records import Waiting


@dataclass
class Lessons:
    """Sequences of one agent's steps, end to end. Without recurrent states, each has one step."""

    #: With all columns that a model learns from. A structured action is among them.
    observations: RaggedBatch
    #: By step: an array for each part of an action that is not structured, and `Recalled.inputs`.
    actions: list[np.ndarray]
    inputs: dict[str, Any]
    #: By sequence: its steps, and the states before its first.
    lengths: np.ndarray
    states: list[np.ndarray]

    def __len__(self) -> int:
        return len(self.observations)

    @staticmethod
    def concatenate(parts: Sequence["Lessons"]) -> "Lessons":
        rest = ([own.actions, own.inputs, own.lengths, own.states] for own in parts)
        return Lessons(
            RaggedBatch.concatenate([own.observations for own in parts]),
            *tree.map_structure(lambda *arrays: np.concatenate(arrays), *rest),
        )

    def labels(self, place: int) -> Sequence[np.ndarray]:
        """The `actions`, or for a structured one, the observations' columns from `place` on."""
        return self.actions or self.observations.arrays[place:]

    def relabelled(self, place: int, labels: list[np.ndarray]) -> "Lessons":
        if self.actions:
            return replace(self, actions=labels)
        arrays = list(self.observations.arrays)
        arrays[place : place + len(labels)] = labels
        return replace(self, observations=replace(self.observations, arrays=arrays))

    def take(self, sequences: np.ndarray) -> "Lessons":
        lengths, firsts = self.lengths[sequences], sequences
        if self.states:
            firsts = (self.lengths.cumsum() - self.lengths)[sequences]
        return self._of(ranges(firsts, lengths), lengths, sequences)

    def _of(self, steps: np.ndarray, lengths: np.ndarray, states: np.ndarray) -> "Lessons":
        actions, inputs = tree.map_structure(lambda own: own[steps], [self.actions, self.inputs])
        return Lessons(
            self.observations.take(steps),
            actions,
            inputs,
            lengths,
            [own[states] for own in self.states],
        )

    def in_sequences(self, slots: np.ndarray, fresh: np.ndarray, longest: int) -> "Lessons":
        """From single steps in the order of time, whose agents had these `slots`."""
        order = slots.argsort(kind="stable")
        numbers = np.arange(len(order))
        begins = fresh[order] | (np.diff(slots[order], prepend=-1) != 0)
        places = numbers - np.maximum.accumulate(numbers * begins)
        firsts = np.flatnonzero(places % longest == 0)
        return self._of(order, np.diff(firsts, append=len(order)), order[firsts])


class Notebook:
    """Makes the lessons of one model."""

    def __init__(self, choices: Choices, steps: StepLayout, normalized: bool, longest: int) -> None:
        """`normalized` is how the model's floats are read, and `longest` its `max_seq_len`."""
        self.choices, self.steps, self.normalized = choices, steps, normalized
        self.longest = longest
        self._notes: list[tuple[Lessons, np.ndarray, np.ndarray]] = []

    def as_made(self, batch: RaggedBatch, actions: list[Any]) -> list[np.ndarray]:
        """Actions as environments take them, as the model would have made them."""
        actions = self.choices.actions.unscaled(actions) if self.normalized else actions
        return [
            own.astype(np.float32) if own.dtype.kind == "f" else own
            for own in self.choices.as_made(batch, actions)
        ]

    def note(self, waiting: Waiting, recalled: Recalled, actions: list[np.ndarray]) -> None:
        """`actions` are from `as_made`."""
        batch, steps, count = waiting.observations, self.steps, len(waiting.slots)
        seen = batch.arrays[: len(steps.seen)]  # The critic's own inputs would only cost time.
        batch = steps.completed(RaggedBatch(steps.seen, seen, count, batch.forbidden))
        if steps.decided:
            logps = [np.zeros(batch.items(own.within)) for own in steps.decided[len(actions) :]]
            columns = [own.astype(np.float32) for own in (*actions, *logps)]
            batch, actions = batch.extended(steps.decided, columns), []
        lessons = Lessons(batch, actions, recalled.inputs, np.ones(count, int), recalled.states)
        self._notes.append((lessons, waiting.slots, waiting.fresh))

    def take(self) -> Lessons | None:
        """All since the last call."""
        if not self._notes:
            return None
        (parts, slots, fresh), self._notes = zip(*self._notes, strict=True), []
        lessons = Lessons.concatenate(parts)
        if not lessons.states:
            return lessons
        return lessons.in_sequences(np.concatenate(slots), np.concatenate(fresh), self.longest)


class Pool:
    """The latest lessons, up to so many steps and bytes."""

    def __init__(self, most_steps: int, most_bytes: int = 1 << 28) -> None:
        self.most_steps, self.most_bytes = most_steps, most_bytes
        self._parts: deque[Lessons] = deque()
        self._joined: Lessons | None = None

    def add(self, lessons: Lessons) -> None:
        self._parts.append(lessons)
        self._joined = None
        while len(self._parts) > 1 and (
            sum(map(len, self._parts)) > self.most_steps
            or sum(own.observations.nbytes for own in self._parts) > self.most_bytes
        ):
            self._parts.popleft()

    def all(self) -> Lessons | None:
        if self._joined is None and self._parts:
            self._joined = Lessons.concatenate(self._parts)
        return self._joined

    def draw(self, steps: int, rng: np.random.Generator) -> Lessons | None:
        """About so many, at random."""
        if not (lessons := self.all()):
            return None
        count = len(lessons.lengths)
        return lessons.take(rng.integers(count, size=-(-steps * count // len(lessons))))
