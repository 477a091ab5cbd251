"""What a policy's agents have been shown and paid, for saying why it learns poorly."""

from collections import deque

import numpy as np

from rllib_ext.actions import Choices
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.paths import Path
from rllib_ext.ragged.tables import SLOTS

from .records import StepResults

#: The sample has this many parts, each of at most so many observations.
_PARTS, _PART_SIZE = 32, 8


class Survey:
    """Its cost falls to nearly nothing once all fields and the rewards have varied."""

    def __init__(self, choices: Choices) -> None:
        self.choices, self.layout = choices, choices.layout
        self.steps = self.observations = self._rounds = 0
        #: Up to two of the rewards, and of the lengths of episodes.
        self.rewards, self.lengths = set[float](), set[int]()
        #: By column, its value while it has had only one. None until it has had any.
        self.unchanged: dict[int, np.ndarray | None] = {
            index: None
            for index, column in enumerate(self.layout.columns)
            if column.size and not column.holds_lengths
        }
        #: By list that a `Select` picks from, the most rows that it has needed.
        self.longest: dict[Path, int] = {own.target: 0 for own in choices.reaches}
        self._parts: deque[RaggedBatch] = deque(maxlen=_PARTS)
        self._rng = np.random.default_rng(0)

    def note(self, results: StepResults) -> None:
        acted = results.steps > 0
        self.steps += int(np.count_nonzero(acted))
        if len(self.rewards) < 2:
            self.rewards.update(results.rewards[acted].tolist())
        if len(self.lengths) < 2:
            self.lengths.update(results.steps[results.terminated | results.truncated].tolist())
        if results.observations is not None and len(results.observations):
            self._note_observations(results.observations)

    def sample(self) -> RaggedBatch | None:
        """Of observations from all of its time."""
        return RaggedBatch.concatenate(list(self._parts)) if self._parts else None

    def _note_observations(self, batch: RaggedBatch) -> None:
        self.observations, self._rounds = self.observations + len(batch), self._rounds + 1
        for index, first in list(self.unchanged.items()):
            if len(values := batch.arrays[index]):
                self.unchanged[index] = first = values[0].copy() if first is None else first
                if (values != first).any():
                    del self.unchanged[index]
        for path, longest in self.longest.items():
            slots = self.layout.index.get((*path, SLOTS))
            if len(needed := batch.arrays[self.layout.index[path] if slots is None else slots]):
                self.longest[path] = max(longest, int(needed.max()) + (slots is not None))
        if self._rng.random() * self._rounds < _PARTS:
            if len(self._parts) == _PARTS:
                del self._parts[self._rng.integers(_PARTS)]
            self._parts.append(batch.take(self._rng.permutation(len(batch))[:_PART_SIZE]))
