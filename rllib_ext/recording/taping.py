"""Records what a collector plays. Each round only notes its arrays, which are sorted out later."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rllib_ext.ragged import RaggedBatch
from rllib_ext.rollout.collector import Collector
from rllib_ext.rollout.episode_table import joined_tallies
from rllib_ext.rollout.records import EnvActions, PolicyID, StepResults
from rllib_ext.rollout.samplers import PolicySampler
from rllib_ext.rollout.step_buffer import Fragment, StepBuffer

from .writing import Finished, Folders, Writer, action_columns, column_types

#: The longest that a finished episode waits to be written, unless one step takes longer.
_SECONDS_TO_WRITE = 1.0
#: Observations of this size are written sooner.
_BYTES_TO_WRITE = 1 << 23
_ROWS, _WHO = "rows", "who"


class _Track:
    """One policy's steps."""

    def __init__(self, policy_id: PolicyID, sampler: PolicySampler, writer: Writer) -> None:
        self.policy_id, self.actions, self.writer = policy_id, sampler.actions, writer
        self.buffer = StepBuffer(sampler.layout)
        self._columns = tuple(self.actions.root.columns((), None))

    def decide(self, taken: EnvActions) -> None:
        slots = taken.waiting.slots
        columns: dict[Any, np.ndarray] = {_WHO: taken.waiting.agent_episodes}
        if self.actions.lists:  # The buffer needs one item for each step.
            arrays = action_columns(self.actions, taken.arrays)
            columns[_ROWS] = RaggedBatch(self._columns, arrays, len(slots)).to_rows()
        else:  # An environment may change its actions.
            columns.update(enumerate(map(np.ndarray.copy, taken.arrays)))
        self.buffer.decide(slots, columns)

    def hand_over(self, ended: np.ndarray, unwanted: np.ndarray) -> None:
        if fragment := self.buffer.cut(unwanted, ended):
            self.writer.add(self._finished(fragment))

    def _finished(self, fragment: Fragment) -> Finished:
        found, decisions = fragment.trajectories, fragment.decisions
        found = found.take(np.lexsort((found.ranks, found.episode_ids)))
        steps, key = found.steps(), self.writer.mask_key
        if self.actions.lists:
            actions = RaggedBatch.from_rows(self._columns, decisions[_ROWS][steps]).arrays
        else:
            parts = [decisions[number][steps] for number in range(len(self.actions.parts))]
            actions = action_columns(self.actions, parts)
        agents = decisions[_WHO][found.firsts]
        is_alone = agents[0].agent_id is None
        return Finished(
            found.lengths,
            found.episode_ids,
            None if is_alone else [own.agent_id for own in agents],
            None if is_alone else [self.policy_id] * len(agents),
            fragment.times[steps],
            fragment.observations.take(fragment.places[steps]),
            actions,
            fragment.rewards[steps + 1],
            fragment.terminated[steps + 1],
            fragment.truncated[steps + 1],
            [info.get(key) for info in fragment.infos[steps].tolist()],
        )


@dataclass(frozen=True)
class Written:
    """How much of a recording is on the disk."""

    episodes: int = 0
    steps: int = 0
    total_reward: float = 0.0


class Tape:
    """Records the first `episodes` that a new collector begins, as `collect_episodes` has them."""

    def __init__(self, collector: Collector, episodes: int, folder: str | os.PathLike[str]) -> None:
        self.collector, self.episodes = collector, episodes
        self.written = self._handed_over = Written()
        samplers = collector.samplers
        types = {key: column_types(own.layout, own.actions) for key, own in samplers.items()}
        folders, self._tracks = Folders(folder, types.values()), dict[PolicyID, _Track]()
        for key, own in samplers.items():
            writer = Writer(
                folders.of(key, types[key]), own.layout, own.actions, own.choices.mask_key
            )
            self._tracks[key] = _Track(key, own, writer)
        self._first_unwanted = collector.episode_table.next_id + episodes
        #: The episodes that had ended when the latest round began, and are not yet written.
        self._ended: list[np.ndarray] = []
        self._written_ids = [np.zeros(0, np.int64)]
        self._noted, self._new_bytes, self._due_at = 0, 0, 0.0
        # Encoding is most of the work, and pyarrow does it without Python's lock.
        self._thread = ThreadPoolExecutor(1)
        self._flushes: list[Future[None]] = []

    def observe(self, results: StepResults) -> None:
        # A copy, as its sampler goes on to change it.
        self._tracks[results.policy_id].buffer.observe(replace(results, raw=None))
        self._new_bytes += 0 if results.observations is None else results.observations.nbytes

    def decide(self, policy_id: PolicyID, taken: EnvActions) -> None:
        self._tracks[policy_id].decide(taken)

    def play(self, between_rounds: Callable[[], None] = lambda: None) -> None:
        """Episodes that have ended are kept, whatever a round or `between_rounds` raises."""
        collector, table = self.collector, self.collector.episode_table

        def before_round() -> None:
            self._ended += table.ended[self._noted :]
            self._noted = len(table.ended)
            is_due = self._new_bytes > _BYTES_TO_WRITE or time.monotonic() >= self._due_at
            if self._ended and is_due:
                self._write()
            between_rounds()

        collector.tap, collector.heartbeat = self, before_round
        collector.envs.settings.restart = None  # It would leave gaps among the first episodes.
        try:
            ended = collector.collect_episodes(self.episodes).episodes
            self._ended = [ended[~np.isin(ended["id"], np.concatenate(self._written_ids))]]
        finally:
            with self._thread:
                self._write()
                self._await_flushes()

    def _await_flushes(self) -> None:
        for flush in self._flushes:
            flush.result()
        self.written = self._handed_over

    def _write(self) -> None:
        self._await_flushes()
        ended, self._ended = joined_tallies(self._ended), []
        is_wanted = ended["id"] < self._first_unwanted
        if len(ended):
            for track in self._tracks.values():
                track.hand_over(ended["id"][is_wanted], ended["id"][~is_wanted])
        self._flushes = [self._thread.submit(own.writer.flush) for own in self._tracks.values()]
        self._written_ids.append(ended["id"][is_wanted])
        self._handed_over = Written(
            self.written.episodes + int(is_wanted.sum()),
            self.written.steps + int(ended["length"][is_wanted].sum()),
            self.written.total_reward + float(ended["total_reward"][is_wanted].sum()),
        )
        self._new_bytes, self._due_at = 0, time.monotonic() + _SECONDS_TO_WRITE
