"""Lessons from recorded play."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rllib_ext.errors import InputError
from rllib_ext.ragged.node import Column
from rllib_ext.recording.reading import RecordedSteps, read_steps
from rllib_ext.rollout.actors import Recalled
from rllib_ext.rollout.lessons import Lessons, Pool
from rllib_ext.rollout.records import Waiting

from ..mapper import Mapper
from ..stacks import stack_of
from .teachers import notebook_for

#: One episode in so many is held out. The loss is measured on so many of their latest steps.
_HOLD_OUT, _HELD_STEPS = 10, 4096
_CHUNK = 2048
#: A mapping may be random, so each agent is asked this often whether it meets a policy.
_MAPPING_TRIES = 32


class RecordedLessons:
    """Streams one policy's recording, over and over."""

    def __init__(self, algo: Any, policy_id: str, source: str) -> None:
        self.algo, self.policy_id, self.source = algo, policy_id, source
        config, stack = algo.config, stack_of(algo.config)
        self.rng = np.random.default_rng(config.seed)
        self.sampler = stack.sampler(stack.live_policy(algo, policy_id), config, True, 0, False)
        self.actor: Any = self.sampler.actor
        self.notebook = notebook_for(self.sampler, self.actor)
        self.held_out, self.passes = Pool(_HELD_STEPS), 0
        if (first := next(self._read(None), None)) is None:
            raise InputError(f"{source} holds no steps for the policy {policy_id!r}.")
        #: It is never held out, so that there is always something to learn from.
        self._first_episode = first.episodes[0]
        self._chunks = self._all_chunks()
        #: Of the episode that the last chunk ended in.
        self._slot, self._reward = 0, 0.0

    def _read(self, rng: np.random.Generator | None) -> Iterator[RecordedSteps]:
        choices = self.sampler.choices
        return iter(read_steps(self.source, choices, rng=rng, size=_CHUNK, wanted=self._is_wanted))

    def _is_wanted(self, agent_id: Any, policy_name: str | None) -> bool:
        config = self.algo.config
        if agent_id is None or len(config.policies) == 1:
            return True
        if policy_name in config.policies:
            return policy_name == self.policy_id
        mapper = Mapper(config, 0)
        tries = (mapper.map(agent_id, mapper.new_view()) for _ in range(_MAPPING_TRIES))
        return self.policy_id in tries

    def _all_chunks(self) -> Iterator[RecordedSteps]:
        while True:
            yield from self._read(self.rng)
            self.passes += 1

    def take(self, steps: int) -> Lessons:
        """At least so many to learn from. Those that are held out meanwhile go to their pool."""
        parts: list[Lessons] = []
        self.actor.refresh()
        while sum(map(len, parts)) < steps:
            chunk = next(self._chunks)
            is_held = (chunk.episodes % _HOLD_OUT == 0) & (chunk.episodes != self._first_episode)
            slots = (self._slot + chunk.fresh.cumsum()) % (_CHUNK + 1)
            rewards = np.append([self._reward], chunk.rewards[:-1]) * ~chunk.fresh
            self._slot, self._reward = slots[-1], chunk.rewards[-1]
            ids = np.full(len(slots), None) if chunk.agent_ids is None else chunk.agent_ids
            waiting = Waiting(ids, slots, chunk.observations, None, chunk.fresh, rewards)
            if own := self._lessons(waiting, chunk.actions, np.flatnonzero(~is_held)):
                parts.append(own)
            if own := self._lessons(waiting, chunk.actions, np.flatnonzero(is_held)):
                self.held_out.add(own)
        return Lessons.concatenate(parts)

    def _lessons(self, chunk: Waiting, actions: list[Any], steps: np.ndarray) -> Lessons | None:
        if not len(steps):
            return None
        notebook, actor, history = self.notebook, self.actor, self.sampler.history
        # As columns of the observations, the actions of some steps are as easily taken.
        labels = notebook.as_made(batch := chunk.observations, actions)
        columns = notebook.choices.action_columns or [
            Column((f"@action_{n}",), own.dtype, own.shape[1:], None)
            for n, own in enumerate(labels)
        ]
        labelled, width = batch.extended(columns, labels), len(batch.columns)
        has_memory = history or any(actor.recall(chunk.take(steps[:1])))
        for rows in _by_time(chunk.slots[steps]) if has_memory else [slice(None)]:
            waiting = replace(chunk, observations=labelled).take(steps[rows])
            taken = waiting.observations
            waiting.observations = replace(
                taken, columns=batch.columns, arrays=taken.arrays[:width]
            )
            labels = list(taken.arrays[width:])
            if history:
                waiting.observations = history.observe(
                    waiting.observations,
                    waiting.slots,
                    waiting.fresh,
                    waiting.rewards,
                    waiting.agent_episodes.__getitem__,
                )
                history.act(waiting.slots, labels)
            recalled = actor.recall(waiting) if has_memory else Recalled([], {})
            notebook.note(waiting, recalled, labels)
            if recalled.states:
                actor.decide(waiting)
            actor.overrule(waiting.slots, labels)
        return notebook.take()


def _by_time(slots: np.ndarray) -> list[np.ndarray]:
    """The first step of each run of equal slots, then their second, and so on."""
    numbers = np.arange(len(slots))
    times = numbers - np.maximum.accumulate(numbers * (np.diff(slots, prepend=-1) != 0))
    return np.split(times.argsort(kind="stable"), np.bincount(times).cumsum()[:-1])
