"""Environments of one agent each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rllib_ext.ragged import RaggedBatch

from .groups import EnvGroup, EnvSettings, Step, require_step_result
from .infos import copied_infos
from .ledger import FAILED, RUNNING, TERMINATED, TRUNCATED
from .records import AgentTotals, Arrivals, Life, Orders, PolicyID, objects

POLICY_ID = "default_policy"


class SingleAgentGroup(EnvGroup):
    """The bookkeeping, in arrays with one item for each environment, whose index is its slot.

    Unless an observer watches, no episode has an object, and one `Life` serves for all of them.
    """

    def __init__(self, envs: list[Any], settings: EnvSettings, num_envs: int | None = None) -> None:
        super().__init__(envs, settings, num_envs)
        self._all = np.arange(self.num_envs)
        unused = AgentTotals(POLICY_ID)
        self._lives = objects([Life(i, None, POLICY_ID, i, unused) for i in range(self.num_envs)])
        self._ids, self._lengths, self._returns = (
            self.ledger.current[name] for name in ("id", "length", "total_reward")
        )
        self._ranks = np.zeros(self.num_envs, np.int64)

    def _begin_all(self, indices: np.ndarray) -> None:
        ids = self.ledger.begin(indices)
        if self.observer.watches_steps:
            self._lives = self._lives.copy()  # Earlier arrivals share it.
            for index, id_ in zip(indices.tolist(), ids.tolist(), strict=True):
                self._lives[index] = self._record(index, id_).add_life(None, POLICY_ID, index)

    def _first_arrivals(
        self,
        indices: np.ndarray,
        batch: RaggedBatch,
        raw: Sequence[Any] | None,
        infos: np.ndarray | None,
    ) -> Arrivals:
        no = np.zeros(len(indices), bool)
        return self._arrivals(indices, batch, raw, (np.zeros(len(indices)), no, no), infos)

    def _step_arrivals(
        self,
        indices: np.ndarray,
        batch: RaggedBatch,
        raw: Sequence[Any] | None,
        results: Sequence[Any],
        infos: np.ndarray | None,
        begun: np.ndarray | None = None,
    ) -> tuple[Arrivals, np.ndarray]:
        """From rewards, terminated and truncated. Also returns the environments that are done.

        Those that have only `begun` made no step, and their `results` must be zeros.
        """
        at = self._at(indices)
        rewards = self._rewards(results[0], self._lives[at])
        terminated, truncated = (np.asarray(f, bool).reshape(len(indices)) for f in results[1:])
        self._lengths[at] += 1
        self._returns[at] += rewards
        if begun is not None:
            self._lengths[begun] = 0
        arrivals = self._arrivals(indices, batch, raw, (rewards, terminated, truncated), infos)
        done = (terminated | truncated).nonzero()[0]
        ended = indices[done]
        if len(done):
            self._end(ended, np.where(terminated[done], TERMINATED, TRUNCATED))
        return arrivals, ended

    def _arrivals(
        self,
        indices: np.ndarray,
        batch: RaggedBatch,
        raw: Sequence[Any] | None,
        results: tuple[np.ndarray, np.ndarray, np.ndarray],
        infos: np.ndarray | None,
    ) -> Arrivals:
        lives, times = self._lives[self._at(indices)], self._lengths[indices]
        identity = (lives, indices, self._ids[indices], self._ranks[: len(indices)], times)
        arrivals = Arrivals(POLICY_ID, *identity, batch, raw, times, *results, infos)
        if self.observer.watches_steps:
            self._show(arrivals, self.lanes[POLICY_ID].layout.unpack(batch) if raw is None else raw)
        return arrivals

    def _at(self, indices: np.ndarray) -> np.ndarray | slice:
        return slice(None) if len(indices) == self.num_envs else indices

    def _show(self, a: Arrivals, observations: Sequence[Any]) -> None:
        assert a.infos is not None
        columns = (a.times, self._returns[a.slots], a.rewards, a.terminated, a.truncated, a.infos)
        rows = zip(a.lives, observations, *(column.tolist() for column in columns), strict=True)
        for life, observation, length, total, *results in rows:
            episode = self.ledger.records[life.episode_id]
            episode.length = life.steps = life.totals.steps = length
            life.totals.reward = total
            by_agent: list[Any] = [{None: value} for value in (observation, *results)]
            step = Step(*by_agent)
            if length:
                self.observer.stepped(episode, step)
            else:
                self.observer.started(episode, step.observations, step.infos)

    def _fail(self, indices: np.ndarray) -> None:
        self._end(indices[self.ledger.current["outcome"][indices] == RUNNING], FAILED)

    def _pack(self, indices: np.ndarray, observations: Sequence[Any]) -> RaggedBatch:
        return self.lanes[POLICY_ID].layout.pack(
            observations, lambda i: f"environment {indices[i]}"
        )


class GymGroup(SingleAgentGroup):
    """Gymnasium environments, stepped one by one."""

    def reset(self, seed: int | None) -> list[Arrivals]:
        return [self._reset(self._all, seed)]

    def _reset(self, indices: np.ndarray, seed: int | None = None) -> Arrivals:
        self._begin_all(indices)
        results = [self._reset_one(i, None if seed is None else seed + i) for i in indices.tolist()]
        observations, infos = map(list, zip(*results, strict=True))
        batch = self._pack(indices, observations)
        return self._first_arrivals(indices, batch, observations, copied_infos(infos))

    def step(self, orders: Mapping[PolicyID, Orders]) -> tuple[list[Arrivals], int]:
        results, failed = [], list[int]()
        for env, action in zip(self.envs, self._actions(POLICY_ID, orders[POLICY_ID]), strict=True):
            self.calls += 1
            try:
                results.append(env.step(action))
            except Exception as error:
                failed.append(len(results) + len(failed))
                self._replace(failed[-1], error)
        arrivals, to_reset = [], np.array(failed, np.int64)
        if failed:
            self._fail(to_reset)
        if results:
            indices = np.delete(self._all, failed) if failed else self._all
            try:
                observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
            except (TypeError, ValueError):
                for result in results:
                    require_step_result(result)
                raise
            # Before any reset, which may refill the very list that the last step returned.
            batch = self._pack(indices, list(observations))
            stepped, done = self._step_arrivals(
                indices, batch, observations, (rewards, terminated, truncated), copied_infos(infos)
            )
            arrivals, to_reset = [stepped], np.union1d(done, to_reset) if failed else done
        if len(to_reset):
            arrivals.append(self._reset(to_reset))
        return arrivals, len(results)
