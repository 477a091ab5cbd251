"""What a critic sees beyond its policy's observations, as further columns of those."""

from dataclasses import replace

import numpy as np

from .batch import RaggedBatch
from .layout import Layout
from .lists import Entities
from .node import Column
from .paths import ROWS, SHARED, Path


class CriticLayout:
    """`acting` is the policy's layout, and `whole` also has the fields of `critic_only`.

    The agents of one step have one item of `shared` in common: the `state`, or else for a `team`,
    the list of their whole observations.
    """

    def __init__(self, acting: Layout, whole: Layout, state: Layout | None, team: bool) -> None:
        self.acting, self.whole, self.state, self.is_team = acting, whole, state, team
        self.hidden = tuple(own for own in whole.columns if own.path not in acting.index)
        self.shared = Layout(Entities(whole.root, "list")) if team else state
        self.columns = self.hidden
        if self.shared:
            self.columns += (Column(SHARED, np.dtype(np.int64), (), None),)
            self.columns += tuple(map(_as_shared, self.shared.columns))

    def split(self, whole: RaggedBatch) -> tuple[RaggedBatch, list[np.ndarray]]:
        """The policy's observations, and the `hidden` columns."""
        acting, hidden = (
            [whole.arrays[self.whole.index[own.path]] for own in columns]
            for columns in (self.acting.columns, self.hidden)
        )
        return replace(whole, columns=self.acting.columns, arrays=acting), hidden

    def blanks(self, batch: RaggedBatch) -> list[np.ndarray]:
        """Zeros and empty lists for all `columns`, where only the policy is asked."""
        counts: dict[Path | None, int] = {SHARED: 1}
        counts |= {own.path: 0 for own in self.columns if own.holds_lengths}
        return [
            np.zeros((counts.get(own.within, batch.items(own.within)), *own.shape), own.dtype)
            for own in self.columns
        ]


def _as_shared(column: Column) -> Column:
    within = SHARED if column.within is None else (*SHARED, ROWS, *column.within)
    return replace(column, path=(*SHARED, ROWS, *column.path), within=within)
