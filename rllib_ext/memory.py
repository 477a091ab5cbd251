"""What agents remember."""

from collections.abc import Sequence

import numpy as np


class Memory:
    """Arrays that each agent carries from one decision to the next, such as an LSTM's state.

    An agent is known by its slot. One that is `fresh` reads the initial values.
    """

    def __init__(self, initial: Sequence[np.ndarray]) -> None:
        self.initial = [np.asarray(value) for value in initial]
        self._tables = [value[None][:0] for value in self.initial]

    def read(self, slots: np.ndarray, fresh: np.ndarray) -> list[np.ndarray]:
        values = []
        for index, initial in enumerate(self.initial):
            table = self._tables[index]
            if slots.max() >= len(table):
                more = np.repeat(initial[None], slots.max() + 1, axis=0)
                table = self._tables[index] = np.concatenate([table, more])
            values.append(table[slots])
            values[-1][fresh] = initial
        return values

    def write(self, slots: np.ndarray, values: Sequence[np.ndarray]) -> None:
        for table, value in zip(self._tables, values, strict=True):
            table[slots] = value
