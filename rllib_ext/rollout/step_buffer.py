"""One policy's steps, stored as they come and regrouped by agent when a rollout ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.ragged.batch import ranges
from rllib_ext.ragged.node import Column

from .records import StepResults, objects

_IDENTITY = ("slots", "episode_ids", "ranks", "steps")
_CONTENT = ("times", "rewards", "terminated", "truncated")
#: From this size on, converting each batch by itself costs less than joining them first.
_LARGE_BATCH = 256

Table = dict[str, np.ndarray]


class Trajectories(NamedTuple):
    """Each is entries `start` to `last` of a fragment. Those before `first` are lookback."""

    starts: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray
    #: The agent's steps before entry `first`.
    steps_before: np.ndarray
    episode_ids: np.ndarray
    ranks: np.ndarray

    def take(self, indices: Any) -> "Trajectories":
        return Trajectories(*(column[indices] for column in self))

    @property
    def lengths(self) -> np.ndarray:
        return np.asarray(self.lasts - self.firsts)

    def steps(self) -> np.ndarray:
        """The entry at which each new step starts."""
        return ranges(self.firsts, self.lengths)


@dataclass
class Fragment:
    """One entry for each observation, with what came with it and what was decided on it.

    So step `i` is `observations[places[i]]` and `decisions[key][i]`, then `rewards[i + 1]`.
    """

    trajectories: Trajectories
    #: Packed rows or a `RaggedBatch`, as the buffer keeps them, in the order in which they came.
    observations: Any
    places: np.ndarray
    times: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: np.ndarray
    decisions: dict[Any, np.ndarray]
    #: To be learned from on top of `rewards`.
    bonus: np.ndarray | float = 0.0


class StepBuffer:
    """`lookback` is how many of an agent's earlier steps each fragment repeats."""

    def __init__(self, layout: Layout, lookback: int = 0, in_rows: bool = False) -> None:
        self.layout, self.lookback, self._gives_rows = layout, lookback, in_rows
        #: The columns of a structured action. They join its observation's when a fragment is cut.
        self._decided: Sequence[Column] = getattr(layout, "decided", ())
        self.in_rows = in_rows and not self._decided
        self.clear()

    def clear(self) -> None:
        self._results: list[StepResults] = []
        self._decisions: list[tuple[np.ndarray, dict[Any, np.ndarray]]] = []
        self._drawn: list[tuple[np.ndarray, Sequence[np.ndarray]]] = []
        #: Entries from before the last cut, and which of them are only lookback.
        self._kept: Table = {}
        self._is_lookback = np.zeros(0, bool)
        none = self.layout.blank_rows(0)
        self._kept_observations: Any = none if self.in_rows else self.layout.from_rows(none)
        self._size = 0
        #: Each slot's newest entry.
        self._newest = np.zeros(0, np.int64)

    def observe(self, results: StepResults) -> None:
        slots = results.slots
        entries = np.arange(self._size, self._size + len(slots))
        try:
            self._newest[slots] = entries
        except IndexError:
            self._newest = np.pad(self._newest, (0, slots.max() + 1))
            self._newest[slots] = entries
        self._size += len(slots)
        self._results.append(results)

    def decide(
        self, slots: np.ndarray, columns: dict[Any, np.ndarray], drawn: Sequence[np.ndarray] = ()
    ) -> None:
        self._decisions.append((self._newest[slots], columns))
        if drawn:
            self._drawn.append((self._newest[slots], drawn))

    def cut(self, failed: np.ndarray, only: np.ndarray | None = None) -> Fragment | None:
        """Hand over the new steps, and keep what is needed.

        Both arguments are episodes' ids. The steps of those that `failed` are dropped.
        """
        if not self._decisions:
            return None
        table, order = self._sorted_entries()
        decisions = self._sorted_decisions(order)
        observations, places = self._observations(order)
        if self._drawn:
            self._fill_drawn(observations, places[order.argsort()])
        is_lookback = np.append(self._is_lookback, False).take(order, mode="clip")
        found = _trajectories(table, is_lookback)
        lasts = found.lasts
        has_failed, is_due = np.zeros(len(lasts), bool), np.ones(len(lasts), bool)
        if len(failed):
            has_failed = np.isin(found.episode_ids, failed)
        if only is not None:
            is_due = np.isin(found.episode_ids, only)
        is_over = table["terminated"][lasts] | table["truncated"][lasts]
        starts = np.where(is_due, np.maximum(found.starts, lasts - self.lookback), found.starts)
        kept = ranges(starts, np.where(has_failed | is_over & is_due, 0, lasts + 1 - starts))
        due = found.take(is_due & ~has_failed & (lasts > found.firsts))
        is_lookback[due.steps()] = True
        self._keep(table, decisions, kept)
        self._is_lookback = is_lookback[kept]
        self._kept_observations = (
            observations[places[kept]] if self.in_rows else observations.take(places[kept])
        )
        if self._gives_rows and not self.in_rows:
            observations = observations.to_rows()
        content = {name: table[name] for name in _CONTENT}
        content["infos"] = table["infos"] if "infos" in table else _no_infos(len(order))
        bonus = table.get("bonus", 0.0)
        fragment = Fragment(due, observations, places, decisions=decisions, bonus=bonus, **content)
        return fragment if len(due.lasts) else None

    def _sorted_entries(self) -> tuple[Table, np.ndarray]:
        """All entries by slot, and where in the buffer each was."""
        table = {}
        for name in _IDENTITY + _CONTENT:
            new = [getattr(results, name) for results in self._results]
            table[name] = np.concatenate([self._kept[name], *new] if self._kept else new)
        for name, blank in (("infos", _no_infos), ("bonus", np.zeros)):
            if name in self._kept or any(getattr(a, name) is not None for a in self._results):
                new = [
                    blank(len(a.slots)) if getattr(a, name) is None else getattr(a, name)
                    for a in self._results
                ]
                earlier = self._kept.get(name, blank(len(self._is_lookback)))
                table[name] = np.concatenate([earlier, *new])
        # numpy sorts small integers in linear time.
        order = table["slots"].astype(np.min_scalar_type(len(self._newest))).argsort(kind="stable")
        return {name: column.take(order) for name, column in table.items()}, order

    def _sorted_decisions(self, order: np.ndarray) -> dict[Any, np.ndarray]:
        """Zeros where nothing was decided, or an earlier rollout had other outputs."""
        entries = np.concatenate([entries for entries, _ in self._decisions])
        sources = np.full(len(order), len(entries))
        sources[entries] = np.arange(len(entries))
        sources = sources[order]
        decisions = {}
        for key, newest in self._decisions[-1][1].items():
            zero = np.zeros((1, *newest.shape[1:]), newest.dtype)
            parts = [
                columns[key] if key in columns else zero.repeat(len(own), axis=0)
                for own, columns in self._decisions
            ]
            values = np.concatenate([*parts, zero], dtype=newest.dtype, casting="unsafe")
            decisions[key] = values.take(sources, axis=0)
        return decisions

    def _observations(self, order: np.ndarray) -> tuple[Any, np.ndarray]:
        """All of them, and each sorted entry's place among those."""
        earlier = self._kept_observations
        new = [a.observations for a in self._results if a.observations is not None]
        are_all_seen = len(new) == len(self._results)
        if self._decided and new:
            batch = RaggedBatch.concatenate(new)
            zeros = [np.zeros((batch.items(c.within), *c.shape), c.dtype) for c in self._decided]
            new = [batch.extended(self._decided, zeros)]
        joined = _rows(earlier, new) if self.in_rows else RaggedBatch.concatenate([earlier, *new])
        if are_all_seen:
            return joined, order
        # An agent that ended with no observation repeats its last.
        is_seen = np.repeat(
            [True, *(a.observations is not None for a in self._results)],
            [len(earlier), *(len(a.slots) for a in self._results)],
        )
        places, unseen = (is_seen.cumsum() - 1)[order], np.flatnonzero(~is_seen[order])
        places[unseen] = places[unseen - 1]
        return joined, places

    def _fill_drawn(self, observations: RaggedBatch, places: np.ndarray) -> None:
        """`places` is by entry."""
        entries, drawn = zip(*self._drawn, strict=True)
        places, bounds = places[np.concatenate(entries)], observations.bounds()
        arrays = observations.arrays[-len(self._decided) :]
        for column, array, *parts in zip(self._decided, arrays, *drawn, strict=True):
            edges = bounds[column.within]
            array[ranges(edges[places], edges[places + 1] - edges[places])] = np.concatenate(parts)
        self._drawn = []

    def _keep(self, table: Table, decisions: dict[Any, np.ndarray], kept: np.ndarray) -> None:
        self._results, self._size = [], len(kept)
        self._kept = {name: column[kept] for name, column in table.items()}
        entries = np.arange(len(kept))
        self._decisions = [(entries, {key: column[kept] for key, column in decisions.items()})]
        self._newest[:] = 0
        np.maximum.at(self._newest, self._kept["slots"], entries)


def _trajectories(table: Table, is_lookback: np.ndarray) -> Trajectories:
    """One for each agent episode among the sorted entries."""
    slots, steps = table["slots"], table["steps"]
    is_start = steps == 0
    is_start[:1] = True
    is_start[1:] |= slots[1:] != slots[:-1]
    starts = np.flatnonzero(is_start)
    lasts = np.append(starts, len(slots))[1:] - 1
    firsts = starts + np.add.reduceat(is_lookback, starts, dtype=np.int64)
    return Trajectories(
        starts, firsts, lasts, steps[firsts], table["episode_ids"][starts], table["ranks"][starts]
    )


def _rows(earlier: np.ndarray, batches: list[RaggedBatch]) -> np.ndarray:
    count, start = sum(map(len, batches)), len(earlier)
    if count < _LARGE_BATCH * len(batches):
        batches = [RaggedBatch.concatenate(batches)]
    rows = np.empty((start + count, earlier.shape[1]), object)
    rows[:start] = earlier
    for batch in batches:
        batch.to_rows(out=rows[start : (start := start + len(batch))])
    return rows


def _no_infos(count: int) -> np.ndarray:
    return objects([{}]).repeat(count)
