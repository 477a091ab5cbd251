"""One policy's steps, logged as they come and regrouped by agent when a rollout ends."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rllib_ext.ragged import Layout, RaggedBatch

from .records import Arrivals, Episode, Life

_ARRIVAL_COLUMNS = ("lives", "slots", "times", "rewards", "terminated", "truncated", "infos")


class Trajectory(NamedTuple):
    """Entries `start` to `last` of a fragment. Those before `first` are lookback."""

    life: Life
    start: int
    first: int
    last: int
    #: The agent's steps before entry `first`.
    steps_before: int


@dataclass
class Fragment:
    """One entry for each observation, with what came with it and what was decided on it.

    So step `i` is `rows[i]` and `decisions[key][i]`, then `rewards[i + 1]` and `rows[i + 1]`.
    """

    trajectories: list[Trajectory]
    rows: np.ndarray
    times: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: np.ndarray
    decisions: dict[Any, np.ndarray]

    def steps(self) -> tuple[np.ndarray, np.ndarray]:
        """The entry at which each new step starts, and the number of steps in each trajectory."""
        firsts, lasts = np.array([(t.first, t.last) for t in self.trajectories]).reshape(-1, 2).T
        lengths = lasts - firsts
        return np.repeat(lasts - lengths.cumsum(), lengths) + np.arange(lengths.sum()), lengths


class Log:
    """`lookback` is how many of an agent's earlier steps each fragment repeats."""

    def __init__(self, layout: Layout, lookback: int = 0) -> None:
        self.layout, self.lookback = layout, lookback
        self.clear()

    def clear(self) -> None:
        self._arrivals: list[Arrivals] = []
        self._decisions: list[tuple[np.ndarray, dict[Any, np.ndarray]]] = []
        self._kept: dict[str, np.ndarray] = {}
        self._size = 0
        #: Each slot's newest entry.
        self._newest = np.zeros(0, np.int64)

    def observe(self, arrivals: Arrivals) -> None:
        slots = arrivals.slots
        entries = np.arange(self._size, self._size + len(slots))
        try:
            self._newest[slots] = entries
        except IndexError:
            self._newest = np.pad(self._newest, (0, slots.max() + 1))
            self._newest[slots] = entries
        self._size += len(slots)
        self._arrivals.append(arrivals)

    def decide(self, slots: np.ndarray, columns: dict[Any, np.ndarray]) -> None:
        self._decisions.append((self._newest[slots], columns))

    def cut(self, episodes: Container[Episode] | None = None) -> Fragment | None:
        """Hand over the new steps of `episodes`, by default of all, and keep what is needed."""
        if not self._decisions:
            return None
        table, decisions = self._sorted_entries()
        lives = table["lives"]
        bounds = [0, *(np.flatnonzero(lives[1:] != lives[:-1]) + 1).tolist(), len(lives)]
        trajectories = []
        keep = np.zeros(len(lives), bool)
        for start, stop in pairwise(bounds):
            life, last = lives[start], stop - 1
            if episodes is not None and life.episode not in episodes:
                keep[start:stop] = life.episode.outcome != "failed"
                continue
            first = start + life.lookback
            if last > first:
                trajectories.append(Trajectory(life, start, first, last, life.handed_over))
                life.handed_over += last - first
                table["truncated"][last] |= (
                    life.episode.outcome == "failed" and not table["terminated"][last]
                )
            if not life.over:
                life.lookback = min(self.lookback, last - start)
                keep[last - life.lookback : stop] = True
        self._keep(table, decisions, np.flatnonzero(keep))
        del table["lives"], table["slots"]
        return Fragment(trajectories, decisions=decisions, **table) if trajectories else None

    def _sorted_entries(self) -> tuple[dict[str, np.ndarray], dict[Any, np.ndarray]]:
        parts = {name: [getattr(a, name) for a in self._arrivals] for name in _ARRIVAL_COLUMNS}
        parts["rows"] = [self._new_rows()]
        table = {
            name: np.concatenate([self._kept[name], *arrays] if self._kept else arrays)
            for name, arrays in parts.items()
        }
        order = np.argsort(table["slots"], kind="stable")
        table = {name: column.take(order, axis=0) for name, column in table.items()}
        if any(arrivals.observations is None for arrivals in self._arrivals):
            unseen = np.flatnonzero(np.equal(table["rows"][:, 0], None))  # type: ignore[call-overload]
            table["rows"][unseen] = table["rows"][unseen - 1]
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        decisions = {}
        # An earlier rollout may have had other outputs, if it did not explore or played at random.
        for key, newest in self._decisions[-1][1].items():
            made = [
                (entries, columns[key]) for entries, columns in self._decisions if key in columns
            ]
            entries, values = map(np.concatenate, zip(*made, strict=True))
            decisions[key] = np.zeros((len(order), *newest.shape[1:]), newest.dtype)
            decisions[key][places[entries]] = values
        return table, decisions

    def _new_rows(self) -> np.ndarray:
        seen = [a.observations for a in self._arrivals if a.observations is not None]
        rows = RaggedBatch.concatenate(seen).to_rows() if seen else self.layout.blank_rows(0)
        if len(seen) == len(self._arrivals):
            return rows
        has_row = [np.full(len(a.slots), a.observations is not None) for a in self._arrivals]
        with_gaps = np.empty((sum(map(len, has_row)), rows.shape[1]), object)
        with_gaps[np.concatenate(has_row)] = rows
        return with_gaps

    def _keep(
        self, table: dict[str, np.ndarray], decisions: dict[Any, np.ndarray], kept: np.ndarray
    ) -> None:
        self._arrivals, self._size = [], len(kept)
        self._kept = {name: column[kept] for name, column in table.items()}
        entries = np.arange(len(kept))
        self._decisions = [(entries, {key: column[kept] for key, column in decisions.items()})]
        self._newest[:] = 0
        np.maximum.at(self._newest, self._kept["slots"], entries)
