"""Whose step each row of a file is, and of which episode."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rllib_ext.ragged.node import BadValue
from rllib_ext.rollout.records import objects

from .arrays import Array, misfit, numbers, plain, require_values
from .format import AGENT, EPISODE, POLICY, STEP, TERMINATED, TRUNCATED, Header
from .stretches import Cast, episode_hashes, text_hash

KEY_COLUMNS = (EPISODE, STEP, AGENT, POLICY, TERMINATED, TRUNCATED)


class Keys(NamedTuple):
    """Each has an item for each row."""

    rows: np.ndarray
    episodes: np.ndarray
    #: Numbers among `KeyReader.agent_ids`.
    agents: np.ndarray
    steps: np.ndarray
    done: np.ndarray

    def take(self, chosen: np.ndarray) -> "Keys":
        return Keys(*(own[chosen] for own in self))


class KeyReader:
    """For one pass over one file. Episodes with one id are the same one within a `scope`."""

    def __init__(self, scope: str, header: Header | None, cast: Cast) -> None:
        self.scope, self.header, self.cast = scope, header, cast
        self._agents: dict[Hashable, int] = {}
        #: Where episodes have no ids: by agent, its latest row's episode, step and flag.
        self._latest: dict[int, tuple[int, Any, bool]] = {}

    @property
    def agent_ids(self) -> np.ndarray:
        return objects(list(self._agents))

    def read(self, columns: Mapping[str, Array], rows: np.ndarray) -> tuple[Keys, np.ndarray]:
        """The keys of these rows, and which of them are wanted. Raises `BadValue`."""
        found: dict[str, Any] = {}
        for name in KEY_COLUMNS:
            try:
                if name in columns:
                    found[name] = _READERS[name](plain(columns[name]))
            except BadValue as fault:
                raise fault.under(name) from None
        nobody = [None], np.zeros(len(rows), np.int64)
        agents, is_wanted = self._players(found.get(AGENT, nobody), found.get(POLICY, nobody))
        done = (
            np.zeros(len(rows), bool) | found.get(TERMINATED, False) | found.get(TRUNCATED, False)
        )
        steps = found.get(STEP, rows)
        if EPISODE in found:
            episodes = found[EPISODE]
        elif found.keys() & {STEP, TERMINATED, TRUNCATED}:
            episodes = self._counted(agents, steps, done)
        else:
            episodes = rows
        return Keys(rows, episode_hashes(episodes, self.scope), agents, steps, done), is_wanted

    def _players(
        self, agents: tuple[list[Any], np.ndarray], policies: tuple[list[Any], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        ids = list(map(self.header.agent_id, agents[0])) if self.header else agents[0]
        names = [None if name is None else str(name) for name in policies[0]]
        pairs, places = np.unique(agents[1] * len(names) + policies[1], return_inverse=True)
        wanted = [
            self.cast.wants(ids[pair // len(names)], names[pair % len(names)]) for pair in pairs
        ]
        own = [self._agents.setdefault(agent_id, len(self._agents)) for agent_id in ids]
        return np.array(own)[agents[1]], np.array(wanted)[places]

    def _counted(self, agents: np.ndarray, steps: np.ndarray, done: np.ndarray) -> np.ndarray:
        """An agent's next episode begins after it is done, or where its steps start again."""
        episodes = np.zeros(len(agents), np.int64)
        for agent in np.unique(agents).tolist():
            own = np.flatnonzero(agents == agent)
            episode, step, was_done = self._latest.get(agent, (-1, steps[0], True))
            begins = np.append(was_done, done[own[:-1]])
            begins |= steps[own] <= np.append(step, steps[own[:-1]])
            episodes[own] = episode + begins.cumsum()
            self._latest[agent] = episodes[own[-1]], steps[own[-1]], done[own[-1]]
        return episodes


def _names(array: Array) -> tuple[list[Any], np.ndarray]:
    """The distinct values, and each row's number among them."""
    if array.null_count == len(array):
        return [None], np.zeros(len(array), np.int64)
    if pa.types.is_nested(array.type):
        raise misfit(array, "a name or a number")
    coded = array.dictionary_encode(null_encoding="encode")
    return coded.dictionary.to_pylist(), coded.indices.to_numpy().astype(np.int64)


def _episodes(array: Array) -> np.ndarray:
    require_values(array)
    if pa.types.is_integer(array.type):
        return numbers(array)
    names, places = _names(array)
    return np.array([text_hash(str(name)) for name in names], np.uint64).take(places)


def _steps(array: Array) -> np.ndarray:
    steps = numbers(array.cast(pa.int64()) if pa.types.is_timestamp(array.type) else array)
    for index in np.flatnonzero(np.isnan(steps))[:1]:
        raise BadValue(index, "is nan")
    return steps


def _flags(array: Array) -> np.ndarray:
    values = numbers(array)
    for index in np.flatnonzero((values != 0) & (values != 1))[:1]:
        raise BadValue(index, f"expected true or false, got {values[index]}")
    return values.astype(bool)


_READERS: dict[str, Any] = {
    EPISODE: _episodes,
    STEP: _steps,
    AGENT: _names,
    POLICY: _names,
    TERMINATED: _flags,
    TRUNCATED: _flags,
}
