"""What every source of recorded play gives: steps in order, not yet checked against any space."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from hashlib import blake2b
from typing import Any

import numpy as np

from .arrays import Array


@dataclass
class Stretch:
    """Each agent's episode is contiguous and in time order. Arrays have an item for each step."""

    observations: Array
    actions: Array
    masks: Array | None
    rewards: Array | None
    fresh: np.ndarray
    agent_ids: np.ndarray | None
    episodes: np.ndarray
    #: Each step's number in its file, and the words that come before that in an error.
    rows: np.ndarray
    origin: str

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "Stretch":
        values = (getattr(self, own.name) for own in fields(self))
        parts: list[Any] = [v if v is None or isinstance(v, str) else v[part] for v in values]
        return Stretch(*parts)

    def source(self, index: int) -> str:
        return f"{self.origin} {self.rows[index]}"


class Cast:
    """The pairs of an agent and a policy that a source has shown, and which of them are wanted."""

    def __init__(self, wanted: Callable[[Any, str | None], bool] | None) -> None:
        self._wanted = wanted
        self.seen: dict[tuple[Hashable, str | None], bool] = {}

    def wants(self, agent_id: Hashable, policy: str | None) -> bool:
        if (agent_id, policy) not in self.seen:
            self.seen[agent_id, policy] = not self._wanted or bool(self._wanted(agent_id, policy))
        return self.seen[agent_id, policy]


def text_hash(text: str) -> int:
    """The same in every process, which `hash` is not."""
    digest = blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def episode_hashes(numbers: np.ndarray, scope: str) -> np.ndarray:
    """Evenly spread by SplitMix64, and distinct for the distinct integers of one `scope`."""
    mixed = numbers.astype(np.uint64) + np.uint64(text_hash(scope))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return np.asarray(mixed ^ mixed >> np.uint64(31))
