"""What is stored for a step where a model sees more than the newest observation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rllib_ext.errors import SettingError

from .batch import RaggedBatch
from .layout import Layout
from .lists import Entities
from .node import LENGTH_DTYPE, Column
from .paths import column_name

#: The list of earlier observations, newest first.
PAST = ("@past",)
PREV_REWARD = "prev_reward"
MAX_HISTORY = 1000


class StepLayout(Layout):
    """The columns of `newest`, then those of up to `history - 1` earlier observations.

    Then come the last action's parts, of the `action_sizes`, and the last reward, if asked for.
    Those are `seen`. A structured action follows, which so is as ragged as the lists that it is
    for: its `actions`, and then its `logps`. To act, a model gets noise in place of both.
    """

    def __init__(
        self,
        newest: Layout,
        history: int = 1,
        action_sizes: Sequence[int] = (),
        has_reward: bool = False,
        actions: Sequence[Column] = (),
        logps: Sequence[Column] = (),
    ) -> None:
        self.newest, self.root, self.depth = newest, newest.root, history - 1
        past = list(Entities(newest.root, "list").columns(PAST, None)) if self.depth else []
        #: By name, the shape of each column about the step before.
        self.previous: dict[str, tuple[int, ...]] = {
            f"prev_action_{i}": (size,) for i, size in enumerate(action_sizes)
        }
        self.previous |= {PREV_REWARD: ()} if has_reward else {}
        previous = [
            Column((f"@{name}",), np.dtype(np.float32), shape, None)
            for name, shape in self.previous.items()
        ]
        self.seen = (*newest.columns, *past, *previous)
        self.inputs, self.decided = (*self.seen, *actions), (*actions, *logps)
        self.columns = (*self.seen, *self.decided)
        #: Of the `inputs`.
        self.names = (
            *newest.names,
            *(column_name(own.path) for own in past),
            *self.previous,
            *(f"noise_{index}" for index in range(len(actions))),
        )
        self.index = {column.path: index for index, column in enumerate(self.columns)}

    @property
    def remembers(self) -> bool:
        return len(self.seen) > len(self.newest.columns)

    def pack(
        self, observations: Sequence[Any], source: Callable[[int], str] | None = None
    ) -> RaggedBatch:
        if self.remembers:
            raise SettingError(
                "The policy has memory, which one call cannot keep. Export it, and use a "
                "ModelRunner."
            )
        return self.newest.pack(observations, source)

    def split(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """The columns of the newest observations, the past, the step before, and the action."""
        end = len(self.seen)
        start, stop = len(self.newest.columns), end - len(self.previous)
        return arrays[:start], arrays[start:stop], arrays[stop:end], arrays[end:]

    def blank_past(self) -> list[np.ndarray]:
        """What a new agent remembers: packed rows, and how many of them hold an observation."""
        rows = np.zeros((self.depth, len(self.newest.columns)), object)
        return [rows, np.zeros((), LENGTH_DTYPE)] if self.depth else []

    def recall(
        self, batch: RaggedBatch, rows: np.ndarray, counts: np.ndarray
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """From what the agents of `batch` remember: the past's columns, and their new memory."""
        past = self.newest.from_rows(rows[np.arange(self.depth) < counts[:, None]])
        newest = replace(batch, forbidden=None).to_rows()
        rows = np.concatenate([newest[:, None], rows[:, :-1]], axis=1)
        return [counts, *past.arrays], [rows, np.minimum(counts + 1, self.depth)]
