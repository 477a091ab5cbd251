"""The account of episodes, in arrays: thousands may end in one rollout."""

import secrets
import time
from typing import Any

import numpy as np

from .records import Episode

RUNNING, TERMINATED, TRUNCATED, FAILED = range(4)

#: One episode. Earlier rollouts hold its first `handed_over` steps.
TALLY = np.dtype(
    [
        *((name, np.int64) for name in ("id", "outcome", "length", "handed_over")),
        *((name, np.float64) for name in ("total_reward", "started_at", "ended_at")),
    ]
)


class EpisodeTable:
    """Ids count up in the order in which episodes begin."""

    def __init__(self, num_envs: int) -> None:
        #: Each environment's latest episode. Its group keeps the length and the reward.
        self.current = np.zeros(num_envs, TALLY)
        #: Batches of episodes in the order in which they ended, until they are taken.
        self.ended: list[np.ndarray] = []
        #: By id, where the group keeps an object for each episode.
        self.records: dict[int, Episode] = {}
        self.next_id = secrets.randbits(60)  # Not seeded: workers must never repeat an id.

    def clear(self) -> None:
        self.ended, self.records = [], {}

    def begin(self, indices: np.ndarray | list[int]) -> np.ndarray:
        """Start an episode in each of these environments, and return their ids."""
        begun = np.zeros(len(indices), TALLY)
        ids = begun["id"] = np.arange(self.next_id, self.next_id + len(indices))
        begun["started_at"] = time.perf_counter()
        self.current.put(indices, begun)
        self.next_id += len(indices)
        return ids

    def end(self, indices: np.ndarray, outcomes: Any) -> None:
        self.current["outcome"][indices] = outcomes
        self.ended.append(self.current.take(indices))
        self.ended[-1]["ended_at"] = time.perf_counter()

    def agent_steps(self, tally: np.void) -> int:
        if record := self.records.get(int(tally["id"])):
            return sum(totals.steps for totals in record.agents.values())
        return int(tally["length"])

    def take_ended(self, count: int | None = None) -> np.ndarray:
        """The first `count` episodes to have ended, by default all."""
        ended = joined_tallies(self.ended)
        self.ended = [] if count is None else [ended[count:]]
        return ended[:count]

    def take_running(self) -> np.ndarray:
        """The episodes that go on, whose steps so far now count as handed over."""
        running = self.current.compress(self.current["outcome"] == RUNNING)
        self.current["handed_over"] = self.current["length"]
        return running

    def take_records(self, tallies: np.ndarray) -> dict[int, Episode]:
        """The objects of these episodes. Those of the ones that ended are forgotten."""
        if not self.records:
            return {}
        return {
            id_: self.records[id_] if outcome == RUNNING else self.records.pop(id_)
            for id_, outcome in tallies[["id", "outcome"]].tolist()
        }


def joined_tallies(parts: list[np.ndarray]) -> np.ndarray:
    # As bytes, since `np.concatenate` compares the fields of every part.
    return np.frombuffer(bytearray().join([part.tobytes() for part in parts]), TALLY)


def completed(tallies: np.ndarray) -> np.ndarray:
    """Those that the environment itself brought to an end."""
    outcomes = tallies["outcome"]
    return tallies.compress((outcomes == TERMINATED) | (outcomes == TRUNCATED))
