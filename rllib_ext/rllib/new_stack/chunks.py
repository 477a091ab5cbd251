"""RLlib's single-agent episodes, as views of columns that a whole rollout shares."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import tree
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.ragged.batch import ranges
from rllib_ext.rollout.step_buffer import Trajectories

OUTPUTS = "extra_model_outputs"
#: These have an item more than an episode has steps.
_BY_OBSERVATION = ("observations", "infos")
#: RLlib's id of an episode, from its number in the episode table.
episode_id = "{:x}".format


@dataclass(eq=False)
class LazyRows:
    """The packed rows of `batch` at `places`. Only replay and code of the user's own need them."""

    batch: RaggedBatch
    places: np.ndarray

    @cached_property
    def _rows(self) -> np.ndarray:
        return self.batch.to_rows().take(self.places, axis=0)

    def __getitem__(self, part: Any) -> np.ndarray:
        return np.asarray(self._rows[part])

    def __reduce__(self) -> Any:
        return LazyRows, (self.batch, self.places)


@dataclass(eq=False)
class Shared:
    """What the chunks of one fragment refer to."""

    #: Under each buffer's name.
    columns: dict[str, Any]
    trajectories: Trajectories
    #: By trajectory.
    is_terminated: np.ndarray
    is_truncated: np.ndarray

    def entries(self, chunks: Iterable["Chunk"], name: str) -> np.ndarray:
        """Of these chunks' buffers `name`, without lookback."""
        own = self.trajectories.take(np.array([chunk.index for chunk in chunks]))
        return ranges(own.firsts, own.lengths + (name in _BY_OBSERVATION))


class Chunk(SingleAgentEpisode):
    """Trajectory `index` of `shared`.

    Makes each buffer only once it is asked for. Making all costs more than a short episode.
    """

    # These hide the base's slots, so that all state is in `__dict__`, and most needs no setting.
    agent_id = module_id = multi_agent_episode_id = None
    _observation_space = _action_space = _start_time = _last_step_time = None
    _last_added_observation = _last_added_infos = None
    t = t_started = 0

    def __init__(self, shared: Shared, index: int, t_started: int, t: int) -> None:
        self.shared, self.index, self.t_started, self.t = shared, index, t_started, t

    def _buffer(self, name: str, key: str | None = None) -> Any:
        start, first, last = (column.item(self.index) for column in self.shared.trajectories[:3])
        part = slice(start, last + (name in _BY_OBSERVATION))
        data = tree.map_structure(lambda leaf: leaf[part], _column(self.shared, name, key))
        made = InfiniteLookbackBuffer(data.tolist() if name == "infos" else data)
        made.lookback = first - start  # The constructor would cap it at a dict's number of keys.
        return made

    @property
    def number(self) -> int:
        """Its episode's id in the episode table."""
        return int(self.shared.trajectories.episode_ids[self.index])

    id_ = cached_property(lambda self: episode_id(self.number))
    is_terminated = cached_property(lambda self: self.shared.is_terminated.item(self.index))
    is_truncated = cached_property(lambda self: self.shared.is_truncated.item(self.index))
    observations = cached_property(lambda self: self._buffer("observations"))
    infos = cached_property(lambda self: self._buffer("infos"))
    actions = cached_property(lambda self: self._buffer("actions"))
    rewards = cached_property(lambda self: self._buffer("rewards"))
    extra_model_outputs = cached_property(
        lambda self: {key: self._buffer(OUTPUTS, key) for key in self.shared.columns[OUTPUTS]}
    )
    _custom_data = cached_property(lambda self: dict[str, Any]())

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __deepcopy__(self, memo: Any) -> Any:
        """Of its own steps alone."""
        alone = SingleAgentEpisode.__new__(SingleAgentEpisode)
        for name in SingleAgentEpisode.__slots__:
            setattr(alone, name, copy.deepcopy(getattr(self, name), memo))
        return alone


def joined(chunks: Sequence[Any], name: str, key: str | None = None) -> Any:
    """The buffer `name` of any episodes, end to end, without lookback. `key` is for `OUTPUTS`."""
    parts = []
    for shared, run in _runs(chunks, name):
        if shared:
            picker = itemgetter(shared.entries(run, name))
            parts.append(tree.map_structure(picker, _column(shared, name, key)))
            continue
        for chunk in run:
            buffer = getattr(chunk, name)[key] if key else getattr(chunk, name)
            parts.append(tree.map_structure(itemgetter(slice(buffer.lookback, None)), buffer.data))
    return tree.map_structure(lambda *leaves: np.concatenate(leaves), *parts)


def joined_observations(chunks: Sequence[Any], layout: Layout) -> tuple[RaggedBatch, np.ndarray]:
    """As `joined`, but in columns: a batch, and each observation's number in it."""
    starts: dict[RaggedBatch, int] = {}
    numbers, count = [], 0
    for shared, run in _runs(chunks, "observations"):
        if shared:
            lazy = shared.columns["observations"]
            batch, places = lazy.batch, lazy.places[shared.entries(run, "observations")]
        else:
            batch = layout.from_rows(joined(list(run), "observations"))
            places = np.arange(len(batch))
        if batch not in starts:
            starts[batch], count = count, count + len(batch)
        numbers.append(places + starts[batch])
    return RaggedBatch.concatenate(list(starts)), np.concatenate(numbers)


def grouped(chunks: Sequence[Any]) -> list[Any]:
    """Each fragment's side by side, which joins quickest. Sharing out to learners mixes them."""
    groups = defaultdict(list)
    for chunk in chunks:
        groups[getattr(chunk, "shared", None)].append(chunk)
    return [chunk for group in groups.values() for chunk in group]


def _runs(chunks: Sequence[Any], name: str) -> Iterator[tuple[Shared | None, Iterator[Any]]]:
    """Neighbours by what they share: None once the buffer is made, since it may have changed."""
    return groupby(chunks, lambda c: c.shared if type(c) is Chunk and name not in vars(c) else None)


def _column(shared: Shared, name: str, key: str | None) -> Any:
    return shared.columns[name][key] if key else shared.columns[name]
