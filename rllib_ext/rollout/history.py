"""Adds to each observation what its agent saw and did before."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rllib_ext.memory import Memory
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.steps import AGENT, PREV_REWARD, StepLayout


class History:
    """For one policy. An agent is known by its slot, and one that is `fresh` has no past."""

    def __init__(self, layout: StepLayout) -> None:
        self.layout, self._past = layout, Memory(layout.blank_past())
        shapes = [
            shape for name, shape in layout.previous.items() if name not in (PREV_REWARD, AGENT)
        ]
        self._agents = Memory([np.zeros((), np.float32)])
        self._actions = Memory([np.zeros(shape, np.float32) for shape in shapes])

    def observe(
        self,
        batch: RaggedBatch,
        slots: np.ndarray,
        fresh: np.ndarray,
        rewards: np.ndarray,
        agent_ids: Callable[[int], Any] | None = None,
    ) -> RaggedBatch:
        """`batch` in the columns that `layout` has `seen`. It is remembered from now on.

        `agent_ids` gives the id for an index. Without it, all are the first agent.
        """
        arrays = list(batch.arrays)
        if self.layout.depth:
            past, memory = self.layout.recall(batch, *self._past.read(slots, fresh))
            self._past.write(slots, memory)
            arrays += past
        arrays += self._actions.read(slots, fresh)
        if PREV_REWARD in self.layout.previous:
            arrays.append(np.where(fresh, 0, rewards).astype(np.float32))
        if self.layout.agents:
            (numbers,) = self._agents.read(slots, fresh)
            if agent_ids:
                numbers[fresh] = self.layout.agent_numbers(
                    list(map(agent_ids, fresh.nonzero()[0].tolist()))
                )
            self._agents.write(slots, [numbers])
            arrays.append(numbers)
        return RaggedBatch(self.layout.seen, arrays, len(batch), batch.forbidden)

    def act(self, slots: np.ndarray, actions: Sequence[np.ndarray]) -> None:
        if self._actions.initial:
            self._actions.write(slots, [part.reshape(len(slots), -1) for part in actions])


def history_for(layout: StepLayout) -> History | None:
    return History(layout) if layout.remembers else None
