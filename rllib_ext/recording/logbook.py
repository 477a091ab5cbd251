"""Keeps the steps of a loop that someone else runs, by agent, until their episode ends."""

import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from rllib_ext.actions import Choices
from rllib_ext.errors import ActionError, InputError
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.node import BadValue, brief
from rllib_ext.ragged.paths import subscripts
from rllib_ext.rollout.groups import Step
from rllib_ext.rollout.infos import copied
from rllib_ext.rollout.multi_agent import ALL

from .format import Header
from .writing import Finished, Folders, Writer, action_columns, column_types


class _Seen(NamedTuple):
    observation: RaggedBatch
    mask: Any


@dataclass
class Move:
    time: int
    seen: _Seen
    action: list[np.ndarray]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


@dataclass
class _Life:
    """One agent, from its first observation until it is done."""

    agent_id: Hashable
    episode: int
    seen: _Seen
    moves: list[Move] = field(default_factory=list)


class Logbook:
    """An environment of one agent calls it None. `agents` are those known beforehand."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        choices_of: Callable[[Hashable], Choices],
        agents: Iterable[Hashable],
        policy_of: Callable[[Hashable], str] | None,
    ) -> None:
        self._choices_of, self._policy_of = choices_of, policy_of
        known = {agent_id: choices_of(agent_id) for agent_id in agents}
        types = (column_types(own.layout, own.actions) for own in known.values())
        self._folders = Folders(folder, types)
        self._writers: dict[str, Writer] = {}
        self._agents = {agent_id: self._admit(agent_id, own) for agent_id, own in known.items()}
        self._finished: dict[Writer, list[_Life]] = defaultdict(list)
        #: All of the episode under way, those among them that go on, and the ids of the others.
        self._lives: list[_Life] = []
        self._living: dict[Hashable, _Life] = {}
        self._done: set[Hashable] = set()
        self._episode = self._time = 0
        self.is_playing = False

    def _admit(self, agent_id: Hashable, choices: Choices) -> tuple[Choices, Writer]:
        layout, actions = choices.layout, choices.actions
        if (spaces := str(Header.of(layout, actions))) not in self._writers:
            folder = self._folders.of(agent_id, column_types(layout, actions))
            self._writers[spaces] = Writer(folder, layout, actions, choices.mask_key)
        return choices, self._writers[spaces]

    def begin(self, observations: Mapping[Hashable, Any], infos: Mapping[Hashable, Any]) -> None:
        self.drop()
        self._episode, self._time = secrets.randbits(60), 0
        for agent_id, observation in observations.items():
            self._see(agent_id, observation, infos.get(agent_id))
        self.is_playing = True

    def moves(self, actions: Mapping[Hashable, Any]) -> dict[Hashable, Move]:
        """Check and copy actions, before the environment gets them. Nothing is noted yet."""
        if not self.is_playing:
            raise InputError("No episode is being recorded. Call reset() first.")
        moves = {}
        for agent_id, action in actions.items():
            if agent_id in self._done:  # Loops often answer a final observation too.
                continue
            if agent_id not in self._living:
                raise ActionError(
                    f"There is an action, but no observation ({self._where(agent_id)})"
                )
            choices, seen = self._agents[agent_id][0], self._living[agent_id].seen
            try:
                parts = choices.actions.stack([action])
                # As the environment gets it: the check rewrites the parts that do not count.
                columns = list(map(np.copy, action_columns(choices.actions, parts)))
                choices.require_allowed(seen.observation, parts)
            except BadValue as fault:
                reason = f"{fault.reason} ({self._where(agent_id)})"
                raise ActionError(f"action{subscripts(fault.keys)}: {reason}") from None
            moves[agent_id] = Move(self._time, seen, columns)
        return moves

    def note(self, moves: Mapping[Hashable, Move], step: Step) -> None:
        """What the environment answered to `moves`."""
        self._time += 1
        for agent_id, move in moves.items():
            self._living[agent_id].moves.append(move)
        all_flags = bool(step.terminateds.get(ALL)), bool(step.truncateds.get(ALL))
        for agent_id, life in list(self._living.items()):
            terminated = all_flags[0] or bool(step.terminateds.get(agent_id))
            truncated = all_flags[1] or bool(step.truncateds.get(agent_id))
            for last in life.moves[-1:]:  # An agent that waits for its turn goes on earning.
                last.reward += self._reward(step.rewards.get(agent_id, 0.0), agent_id)
                last.terminated, last.truncated = terminated, truncated
            if terminated or truncated:
                del self._living[agent_id]
                self._done.add(agent_id)
        for agent_id, observation in step.observations.items():
            flags = (*all_flags, step.terminateds.get(agent_id), step.truncateds.get(agent_id))
            if not any(flags):
                self._see(agent_id, observation, step.infos.get(agent_id))
        is_silent = ALL not in step.terminateds and ALL not in step.truncateds
        if any(all_flags) or (is_silent and not self._living):
            self.end()

    def end(self) -> None:
        """Agents that are not done count as truncated."""
        for life in self._living.values():
            for last in life.moves[-1:]:
                last.truncated = True
        for life in self._lives:
            if life.moves:
                self._finished[self._agents[life.agent_id][1]].append(life)
        self.drop()

    def drop(self) -> None:
        """Forget the episode under way."""
        self._lives, self._living, self._done, self.is_playing = [], {}, set(), False

    @property
    def has_unwritten(self) -> bool:
        return bool(self._finished)

    def write(self) -> None:
        for writer in list(self._finished):
            try:
                writer.add(self._joined(self._finished[writer]))
            except InputError:  # They would fail again. After Ctrl-C, they stay for the next try.
                del self._finished[writer]
                raise
            del self._finished[writer]
        for writer in self._writers.values():
            writer.flush()

    def _see(self, agent_id: Hashable, observation: Any, info: Any) -> None:
        if agent_id not in self._agents:
            self._agents[agent_id] = self._admit(agent_id, self._choices_of(agent_id))
        choices = self._agents[agent_id][0]

        def source(index: int) -> str:
            return self._where(agent_id)

        batch = choices.layout.pack([observation], source)
        choices.require_room(batch, source)
        mask = copied(info.get(choices.mask_key)) if info else None
        seen = _Seen(choices.with_info_masks(batch, [info], source), mask)
        if agent_id not in self._living:
            self._done.discard(agent_id)
            self._living[agent_id] = _Life(agent_id, self._episode, seen)
            self._lives.append(self._living[agent_id])
        self._living[agent_id].seen = seen

    def _where(self, agent_id: Hashable) -> str:
        return f"step {self._time}" + ("" if agent_id is None else f" of agent {agent_id!r}")

    def _reward(self, value: Any, agent_id: Hashable) -> float:
        with suppress(TypeError, ValueError):
            if isfinite(reward := float(np.asarray(value).item())):
                return reward
        where = self._where(agent_id)
        raise InputError(f"The reward must be a finite number, not {brief(value)} ({where}).")

    def _joined(self, lives: list[_Life]) -> Finished:
        moves = list(chain.from_iterable(life.moves for life in lives))
        ids = [life.agent_id for life in lives]
        is_alone = ids[0] is None
        return Finished(
            np.array([len(life.moves) for life in lives]),
            np.array([life.episode for life in lives]),
            None if is_alone else ids,
            list(map(self._policy_of, ids)) if self._policy_of else None,
            np.array([move.time for move in moves]),
            RaggedBatch.concatenate([replace(m.seen.observation, forbidden=None) for m in moves]),
            list(map(np.concatenate, zip(*(move.action for move in moves), strict=True))),
            np.array([move.reward for move in moves]),
            np.array([move.terminated for move in moves]),
            np.array([move.truncated for move in moves]),
            [move.seen.mask for move in moves],
        )
