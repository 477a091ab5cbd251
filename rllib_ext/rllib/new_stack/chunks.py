"""RLlib's single-agent episodes, as views of columns that a whole rollout shares."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tree
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer

from rllib_ext.ragged import Layout, RaggedBatch

OUTPUTS = "extra_model_outputs"
#: These have an item more than an episode has steps.
_BY_OBSERVATION = ("observations", "infos")
#: RLlib's id of an episode, from its number in the ledger.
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


class Chunk(SingleAgentEpisode):
    """Makes each buffer only once it is asked for. Making all costs more than a short episode.

    `shared` has a column under each buffer's name. `bounds` are the entries at which the
    lookback starts, the steps start, and the last observation lies.
    """

    # These hide the base's slots, so that all state is in `__dict__`, and most needs no setting.
    agent_id = module_id = multi_agent_episode_id = None
    _observation_space = _action_space = _start_time = _last_step_time = None
    _last_added_observation = _last_added_infos = None
    t = t_started = 0
    is_terminated = is_truncated = False

    def __init__(
        self,
        shared: dict[str, Any],
        bounds: tuple[int, int, int],
        number: int,
        t_started: int,
        is_terminated: bool,
        is_truncated: bool,
    ) -> None:
        self.shared, self.bounds, self.number = shared, bounds, number
        self.t_started, self.t = t_started, t_started + bounds[2] - bounds[1]
        self.is_terminated, self.is_truncated = is_terminated, is_truncated

    def _buffer(self, column: Any, more: int = 0) -> Any:
        start, first, last = self.bounds
        data = tree.map_structure(lambda leaf: leaf[start : last + more], column)
        made = InfiniteLookbackBuffer(data.tolist() if column is self.shared["infos"] else data)
        made.lookback = first - start  # The constructor would cap it at a dict's number of keys.
        return made

    id_ = cached_property(lambda self: episode_id(self.number))
    observations = cached_property(lambda self: self._buffer(self.shared["observations"], 1))
    infos = cached_property(lambda self: self._buffer(self.shared["infos"], 1))
    actions = cached_property(lambda self: self._buffer(self.shared["actions"]))
    rewards = cached_property(lambda self: self._buffer(self.shared["rewards"]))
    extra_model_outputs = cached_property(
        lambda self: {key: self._buffer(data) for key, data in self.shared[OUTPUTS].items()}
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
    columns, parts, more = [], [], name in _BY_OBSERVATION
    for chunk in chunks:
        if _still_shares(chunk, name):
            columns.append(chunk.shared[name][key] if key else chunk.shared[name])
            parts.append(slice(chunk.bounds[1], chunk.bounds[2] + more))
        else:
            buffer = getattr(chunk, name)[key] if key else getattr(chunk, name)
            columns.append(buffer.data)
            parts.append(slice(buffer.lookback, None))

    def join(leaves: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([leaf[part] for leaf, part in zip(leaves, parts, strict=True)])

    if isinstance(columns[0], np.ndarray):
        return join(columns)
    by_leaf = zip(*map(tree.flatten, columns), strict=True)
    return tree.unflatten_as(columns[0], list(map(join, by_leaf)))


def joined_observations(chunks: Sequence[Any], layout: Layout) -> tuple[RaggedBatch, np.ndarray]:
    """As `joined`, but in columns: a batch, and each observation's number in it."""
    alone = [chunk for chunk in chunks if not _still_shares(chunk, "observations")]
    batches = [layout.from_rows(joined(alone, "observations"))] if alone else []
    numbers, taken, places = [], 0, {}
    for chunk in chunks:
        if not _still_shares(chunk, "observations"):
            numbers.append(np.arange(taken, taken := taken + len(chunk) + 1))
            continue
        if (lazy := chunk.shared["observations"]) not in places:
            places[lazy] = lazy.places + sum(map(len, batches))
            batches.append(lazy.batch)
        numbers.append(places[lazy][chunk.bounds[1] : chunk.bounds[2] + 1])
    return RaggedBatch.concatenate(batches), np.concatenate(numbers)


def _still_shares(chunk: Any, name: str) -> bool:
    """A buffer that has been made may also have been changed."""
    return type(chunk) is Chunk and name not in vars(chunk)
