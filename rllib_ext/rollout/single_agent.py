"""Environments of one agent each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rllib_ext.ragged import RaggedBatch

from .episode_table import FAILED, RUNNING, TERMINATED, TRUNCATED
from .groups import EnvGroup, EnvSettings, Step, require_step_result
from .infos import copied_infos
from .records import AgentEpisode, AgentTotals, EnvActions, PolicyID, StepResults, objects

POLICY_ID = "default_policy"


class SingleAgentGroup(EnvGroup):
    """The bookkeeping, in arrays with one item for each environment, whose index is its slot.

    Unless an observer watches, no episode has an object, and one `AgentEpisode` serves for all.
    """

    def __init__(self, envs: list[Any], settings: EnvSettings, num_envs: int | None = None) -> None:
        super().__init__(envs, settings, num_envs)
        self._all = np.arange(self.num_envs)
        unused = AgentTotals(POLICY_ID)
        self._agent_episodes = objects(
            [AgentEpisode(i, None, POLICY_ID, i, unused) for i in range(self.num_envs)]
        )
        self._ids, self._lengths, self._returns = (
            self.episode_table.current[name] for name in ("id", "length", "total_reward")
        )
        self._ranks = np.zeros(self.num_envs, np.int64)

    def _begin_all(self, indices: np.ndarray) -> None:
        ids = self.episode_table.begin(indices)
        if self.observer.watches_steps:
            self._agent_episodes = self._agent_episodes.copy()  # Earlier results share it.
            for index, id_ in zip(indices.tolist(), ids.tolist(), strict=True):
                self._agent_episodes[index] = self._record(index, id_).add_agent_episode(
                    None, POLICY_ID, index
                )

    def _reset_results(
        self,
        indices: np.ndarray,
        batch: RaggedBatch,
        raw: Sequence[Any] | None,
        infos: np.ndarray | None,
    ) -> StepResults:
        no = np.zeros(len(indices), bool)
        return self._results(indices, batch, raw, (np.zeros(len(indices)), no, no), infos)

    def _step_results(
        self,
        indices: np.ndarray,
        batch: RaggedBatch,
        raw: Sequence[Any] | None,
        outcomes: Sequence[Any],
        infos: np.ndarray | None,
        begun: np.ndarray | None = None,
    ) -> tuple[StepResults, np.ndarray]:
        """From rewards, terminated and truncated. Also returns the environments that are done.

        Those that have only `begun` made no step, and their `outcomes` must be zeros.
        """
        at = self._at(indices)
        rewards = self._rewards(outcomes[0], self._agent_episodes[at])
        terminated, truncated = (np.asarray(f, bool).reshape(len(indices)) for f in outcomes[1:])
        self._lengths[at] += 1
        self._returns[at] += rewards
        if begun is not None:
            self._lengths[begun] = 0
        results = self._results(indices, batch, raw, (rewards, terminated, truncated), infos)
        done = (terminated | truncated).nonzero()[0]
        ended = indices[done]
        if len(done):
            self._end(ended, np.where(terminated[done], TERMINATED, TRUNCATED))
        return results, ended

    def _results(
        self,
        indices: np.ndarray,
        batch: RaggedBatch,
        raw: Sequence[Any] | None,
        outcomes: tuple[np.ndarray, np.ndarray, np.ndarray],
        infos: np.ndarray | None,
    ) -> StepResults:
        agent_episodes, times = self._agent_episodes[self._at(indices)], self._lengths[indices]
        identity = (agent_episodes, indices, self._ids[indices], self._ranks[: len(indices)], times)
        results = StepResults(POLICY_ID, *identity, batch, raw, times, *outcomes, infos)
        if self.observer.watches_steps:
            self._show(
                results, self.samplers[POLICY_ID].layout.unpack(batch) if raw is None else raw
            )
        self._add_states(results, indices)
        return results

    def _at(self, indices: np.ndarray) -> np.ndarray | slice:
        return slice(None) if len(indices) == self.num_envs else indices

    def _show(self, a: StepResults, observations: Sequence[Any]) -> None:
        assert a.infos is not None
        columns = (a.times, self._returns[a.slots], a.rewards, a.terminated, a.truncated, a.infos)
        rows = zip(
            a.agent_episodes, observations, *(column.tolist() for column in columns), strict=True
        )
        for agent_episode, observation, length, total, *outcomes in rows:
            episode = self.episode_table.records[agent_episode.episode_id]
            episode.length = agent_episode.steps = agent_episode.totals.steps = length
            agent_episode.totals.reward = total
            by_agent: list[Any] = [{None: value} for value in (observation, *outcomes)]
            step = Step(*by_agent)
            if length:
                self.observer.stepped(episode, step)
            else:
                self.observer.started(episode, step.observations, step.infos)

    def _fail(self, indices: np.ndarray) -> None:
        self._end(indices[self.episode_table.current["outcome"][indices] == RUNNING], FAILED)

    def _pack(self, indices: np.ndarray, observations: Sequence[Any]) -> RaggedBatch:
        return self.samplers[POLICY_ID].layout.pack(
            observations, lambda i: f"environment {indices[i]}"
        )


class GymGroup(SingleAgentGroup):
    """Gymnasium environments, stepped one by one."""

    def reset(self, seed: int | None) -> list[StepResults]:
        return [self._reset(self._all, seed)]

    def _reset(self, indices: np.ndarray, seed: int | None = None) -> StepResults:
        self._begin_all(indices)
        resets = [self._reset_one(i, None if seed is None else seed + i) for i in indices.tolist()]
        observations, infos = map(list, zip(*resets, strict=True))
        batch = self._pack(indices, observations)
        return self._reset_results(indices, batch, observations, copied_infos(infos))

    def step(self, env_actions: Mapping[PolicyID, EnvActions]) -> tuple[list[StepResults], int]:
        returned, failed = [], list[int]()
        for env, action in zip(
            self.envs, self._actions(POLICY_ID, env_actions[POLICY_ID]), strict=True
        ):
            self.calls += 1
            try:
                returned.append(env.step(action))
            except Exception as error:
                failed.append(len(returned) + len(failed))
                self._replace(failed[-1], error)
        results, to_reset = [], np.array(failed, np.int64)
        if failed:
            self._fail(to_reset)
        if returned:
            indices = np.delete(self._all, failed) if failed else self._all
            try:
                observations, rewards, terminated, truncated, infos = zip(*returned, strict=True)
            except (TypeError, ValueError):
                for result in returned:
                    require_step_result(result)
                raise
            # Before any reset, which may refill the very list that the last step returned.
            batch = self._pack(indices, list(observations))
            stepped, done = self._step_results(
                indices, batch, observations, (rewards, terminated, truncated), copied_infos(infos)
            )
            results, to_reset = [stepped], np.union1d(done, to_reset) if failed else done
        if len(to_reset):
            results.append(self._reset(to_reset))
        return results, len(returned)
