"""Environments of one agent each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rllib_ext.ragged import RaggedBatch

from .groups import EnvGroup, EnvSettings, Step, require_step_result
from .records import Arrivals, Life, Orders, PolicyID, objects

POLICY_ID = "default_policy"


class SingleAgentGroup(EnvGroup):
    """The bookkeeping, in arrays with one item for each environment, whose index is its slot."""

    def __init__(self, envs: list[Any], settings: EnvSettings, num_envs: int | None = None) -> None:
        super().__init__(envs, settings, num_envs)
        self._all = np.arange(self.num_envs)
        self._lives = np.empty(self.num_envs, object)
        self._lengths = np.zeros(self.num_envs, np.int64)
        self._returns = np.zeros(self.num_envs)

    def update_episodes(self, indices: np.ndarray | None = None) -> None:
        indices = self._all if indices is None else indices
        totals = (self._lengths[indices].tolist(), self._returns[indices].tolist())
        for life, length, total in zip(self._lives[indices], *totals, strict=True):
            life.episode.length, life.steps, life.total_reward = length, length, total

    def _begin_all(self, indices: np.ndarray) -> None:
        for index in indices.tolist():
            episode = self._begin(index)
            self._lives[index] = Life(episode, None, POLICY_ID, index)
            episode.lives.append(self._lives[index])
        self._lengths[indices], self._returns[indices] = 0, 0.0

    def _first_arrivals(
        self, indices: np.ndarray, batch: RaggedBatch, raw: Sequence[Any] | None, infos: np.ndarray
    ) -> Arrivals:
        count, lives = len(indices), self._lives[indices]
        if self.observer.watches_steps:
            for life, observation, info in zip(lives, self._raw(batch, raw), infos, strict=True):
                self.observer.started(life.episode, {None: observation}, {None: info})
        no, times = np.zeros(count, bool), np.zeros(count, np.int64)
        return Arrivals(
            POLICY_ID, lives, indices, batch, raw, times, ~no, np.zeros(count), no, no, infos
        )

    def _step_arrivals(
        self,
        indices: np.ndarray,
        batch: RaggedBatch,
        raw: Sequence[Any] | None,
        results: Sequence[Any],
        infos: np.ndarray,
    ) -> tuple[Arrivals, np.ndarray]:
        """From rewards, terminated and truncated. Also returns the environments that are done."""
        count, lives = len(indices), self._lives[indices]
        rewards = self._rewards(results[0], lives)
        terminated, truncated = (np.array(flags, bool).reshape(count) for flags in results[1:])
        self._lengths[indices] += 1
        self._returns[indices] += rewards
        if self.observer.watches_steps:
            self.update_episodes(indices)
            columns = (rewards.tolist(), terminated.tolist(), truncated.tolist(), infos)
            for life, *values in zip(lives, self._raw(batch, raw), *columns, strict=True):
                by_agent: list[Any] = [{None: value} for value in values]
                self.observer.stepped(life.episode, Step(*by_agent))
        done = (terminated | truncated).nonzero()[0]
        if len(done):
            self.update_episodes(indices[done])
            for life, is_terminal in zip(lives[done], terminated[done].tolist(), strict=True):
                self._end(life.episode, "terminated" if is_terminal else "truncated")
        times, fresh = self._lengths[indices], np.zeros(count, bool)
        arrivals = Arrivals(
            POLICY_ID,
            lives,
            indices,
            batch,
            raw,
            times,
            fresh,
            rewards,
            terminated,
            truncated,
            infos,
        )
        return arrivals, indices[done]

    def _fail(self, indices: np.ndarray) -> None:
        self.update_episodes(indices)
        for life in self._lives[indices]:
            if not life.over:
                self._end(life.episode, "failed")

    def _raw(self, batch: RaggedBatch, raw: Sequence[Any] | None) -> Sequence[Any]:
        return self.lanes[POLICY_ID].layout.unpack(batch) if raw is None else raw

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


def copied_infos(infos: Sequence[Any]) -> np.ndarray:
    """Copied, since an environment may refill one dict."""
    return objects([{**info} if info else {} for info in infos])
