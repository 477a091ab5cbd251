"""Reads recorded play for a policy: its own files, those of other programs, and Minari's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rllib_ext.actions import Choices
from rllib_ext.actions.layout import RowActions
from rllib_ext.errors import ActionError, InputError, ObservationError, SettingError
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.node import BadValue, brief
from rllib_ext.ragged.paths import subscripts

from .arrays import numbers
from .format import ACTION, OBSERVATION, REWARD
from .from_arrow import from_arrow
from .masks import masks_from_arrow
from .minari_source import is_minari, minari_stretches
from .parquet_source import parquet_stretches
from .stretches import Cast, Stretch


@dataclass
class RecordedSteps:
    """Each agent's episode is contiguous and in time order. The last may go on in the next."""

    #: In the policy's layout, with `forbidden` from the masks that were in infos.
    observations: RaggedBatch
    #: By part, as `ActionLayout.stack` gives them. All are allowed.
    actions: list[Any]
    #: What each step's action earned. Zeros where a file has no rewards.
    rewards: np.ndarray
    #: Whether it is the first step of an agent's episode.
    fresh: np.ndarray
    #: None for an environment of one agent.
    agent_ids: np.ndarray | None
    #: A hash of the episode's identity, the same for all its agents and in every pass.
    episodes: np.ndarray

    def __len__(self) -> int:
        return len(self.fresh)


def read_steps(
    source: str,
    choices: Choices,
    *,
    rng: np.random.Generator | None = None,
    size: int = 2048,
    wanted: Callable[[Any, str | None], bool] | None = None,
) -> Iterator[RecordedSteps]:
    """One pass over recorded play, which holds little more than the episodes under way.

    Args:
        source: A Parquet file or a folder of them, or a Minari dataset's folder or `minari:ID`.
        choices: How the policy reads observations and actions.
        rng: Shuffles the files, and their row groups where no episode crosses those.
        size: The most steps in one result.
        wanted: From an agent's id and its policy's name, whether to keep its steps. It is asked
            once for each pair. Either is None where the files have no such column.

    Raises:
        InputError: If there is no step to read, or a row does not fit. The message then names
            its file, its number from 0, and the field.
    """
    if size < 1:
        raise SettingError(f"size must be a positive integer, not {size!r}.")
    source, cast = str(source), Cast(wanted)
    if is_minari(source):
        stretches = minari_stretches(source, choices.mask_key, cast, rng)
    else:
        stretches = parquet_stretches(Path(source), choices.mask_key, cast, size, rng)
    held: list[RecordedSteps] = []
    room = size
    for stretch in stretches:
        while len(stretch):
            if not room:
                yield _joined(held)
                held, room = [], size
            held.append(_checked(stretch[:room], choices))
            stretch, room = stretch[room:], room - len(held[-1])
    if not held:
        pairs = f" of a wanted agent. Its agents and policies are {brief(list(cast.seen))}"
        is_filtered = cast.seen and not any(cast.seen.values())
        raise InputError(f"{source} holds no steps{pairs if is_filtered else ''}.")
    yield _joined(held)


def _checked(stretch: Stretch, choices: Choices) -> RecordedSteps:
    layout, count, key = choices.layout, len(stretch), choices.mask_key
    kind: type[InputError]
    name, kind = OBSERVATION, ObservationError
    try:
        batch = RaggedBatch(layout.columns, from_arrow(layout.root, stretch.observations), count)
        choices.require_room(batch, stretch.source)
        if stretch.masks is not None:
            name = key
            infos = [{key: own} for own in masks_from_arrow(stretch.masks, choices.actions.root)]
            batch = choices.with_info_masks(batch, infos, stretch.source)
        name, kind = ACTION, ActionError
        columns = from_arrow(choices.actions.root, stretch.actions)
        actions = choices.actions.from_columns(iter(columns))
        choices.require_allowed(batch, actions)
        name, kind = REWARD, InputError
        rewards = np.zeros(count) if stretch.rewards is None else numbers(stretch.rewards)
        for index in np.flatnonzero(~np.isfinite(rewards))[:1]:
            raise BadValue(index, f"{rewards[index]} is not finite")
    except BadValue as fault:
        where = stretch.source(fault.index)
        raise kind(f"{name}{subscripts(fault.keys)}: {fault.reason} ({where})") from None
    return RecordedSteps(
        batch, actions, rewards.astype(float), stretch.fresh, stretch.agent_ids, stretch.episodes
    )


def _joined(parts: Sequence[RecordedSteps]) -> RecordedSteps:
    if len(parts) == 1:
        return parts[0]
    agent_ids = [
        np.full(len(own), None) if own.agent_ids is None else own.agent_ids for own in parts
    ]
    return RecordedSteps(
        RaggedBatch.concatenate([own.observations for own in parts]),
        _joined_actions([own.actions for own in parts]),
        np.concatenate([own.rewards for own in parts]),
        np.concatenate([own.fresh for own in parts]),
        None if all(own.agent_ids is None for own in parts) else np.concatenate(agent_ids),
        np.concatenate([own.episodes for own in parts]),
    )


def _joined_actions(batches: Sequence[list[Any]]) -> list[Any]:
    return [
        RowActions(
            np.concatenate([own.lengths for own in parts]),
            _joined_actions([own.values for own in parts]),
        )
        if isinstance(parts[0], RowActions)
        else np.concatenate(parts)
        for parts in zip(*batches, strict=True)
    ]
