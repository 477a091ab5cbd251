"""What is stored for a step where a model sees more than the newest observation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rllib_ext.errors import ObservationError, SettingError, suggestion

from .batch import RaggedBatch
from .critic_layout import CriticLayout
from .layout import Layout
from .lists import Entities
from .node import LENGTH_DTYPE, Column
from .paths import column_name

#: The list of earlier observations, newest first.
PAST = ("@past",)
PREV_REWARD, AGENT = "prev_reward", "agent"
MAX_HISTORY = 1000
NEEDS_A_RUNNER = (
    "The policy has memory or sees its agent's id, which one call cannot give it. Export it, and "
    "use a ModelRunner."
)


class StepLayout(Layout):
    """The columns of `newest`, then those of up to `history - 1` earlier observations.

    Then come the last action's parts, of the `action_sizes`, and the last reward, if asked for,
    and the agent's number among the `agents`. All those are `seen`. The `critic`'s own follow.
    Last is a structured action, which so is as ragged as the lists that it is for: its `actions`,
    and then its `logps`. To act, a model gets noise in place of both.
    """

    def __init__(
        self,
        newest: Layout,
        history: int = 1,
        action_sizes: Sequence[int] = (),
        has_reward: bool = False,
        actions: Sequence[Column] = (),
        logps: Sequence[Column] = (),
        critic: CriticLayout | None = None,
        agents: Sequence[str] = (),
    ) -> None:
        self.critic, self.agents = critic, list(agents)
        #: The same without the critic's columns, which acting does not need.
        self.acting = self
        if critic:
            self.acting = StepLayout(
                newest, history, action_sizes, has_reward, actions, logps, None, agents
            )
        self.newest, self.root, self.depth = newest, newest.root, history - 1
        past = list(Entities(newest.root, "list").columns(PAST, None)) if self.depth else []
        #: By name, the shape of each column about the step before.
        self.previous: dict[str, tuple[int, ...]] = {
            f"prev_action_{i}": (size,) for i, size in enumerate(action_sizes)
        }
        self.previous |= {PREV_REWARD: ()} if has_reward else {}
        self.previous |= {AGENT: ()} if agents else {}
        previous = [
            Column((f"@{name}",), np.dtype(np.float32), shape, None)
            for name, shape in self.previous.items()
        ]
        self.seen = (*newest.columns, *past, *previous)
        hidden = critic.columns if critic else ()
        self.observed, self.decided = (*self.seen, *hidden), (*actions, *logps)
        self.inputs, self.columns = (*self.observed, *actions), (*self.observed, *self.decided)
        #: Of the `inputs`.
        self.names = (
            *newest.names,
            *(column_name(own.path) for own in past),
            *self.previous,
            *(column_name(own.path) for own in hidden),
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
            raise SettingError(NEEDS_A_RUNNER)
        return self.newest.pack(observations, source)

    def split(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """The columns of the newest observations, the past, the step before, critic and action."""
        end, last = len(self.seen), len(self.observed)
        start, stop = len(self.newest.columns), end - len(self.previous)
        return arrays[:start], arrays[start:stop], arrays[stop:end], arrays[end:last], arrays[last:]

    def completed(self, batch: RaggedBatch) -> RaggedBatch:
        """With blanks for the critic, if `batch` holds only what is `seen`."""
        if self.critic and len(batch.columns) == len(self.seen):
            return batch.extended(self.critic.columns, self.critic.blanks(batch))
        return batch

    def agent_numbers(self, agent_ids: Sequence[Any]) -> np.ndarray:
        for unknown in (own for own in agent_ids if str(own) not in self.agents):
            raise ObservationError(
                f"The policy sees its agent's id, and knows no {unknown!r}. "
                f"{suggestion(str(unknown), self.agents)}"
            )
        return np.array([self.agents.index(str(own)) for own in agent_ids], np.float32)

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
