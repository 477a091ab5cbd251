"""Batched environments of several agents. Python runs for each episode, but not for each step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.columns import pack_stacked

from .episode_table import FAILED, RUNNING, TERMINATED, TRUNCATED
from .groups import EnvGroup, EnvSettings, Step, clipped
from .multi_agent import ALL
from .records import EnvActions, Episode, PolicyID, StepResults
from .wins import judge


class AgentsVectorGroup(EnvGroup):
    """For one `envs.AgentsVectorEnv`. Arrays are (copies, agents), and a slot is a flat index."""

    def __init__(self, env: Any, settings: EnvSettings) -> None:
        super().__init__([env], settings, env.num_envs)
        self._agents = list(env.possible_agents)
        shape = (self.num_envs, len(self._agents))
        self._episodes: dict[int, Episode] = {}
        self._agent_episodes = np.empty(shape, object)
        self._names: list[PolicyID] = []
        #: Each agent's policy among `_names`, and its steps: -1 before its first observation.
        self._policies, self._steps = np.zeros((2, *shape), np.int64)
        #: Since its last decision; and in its episode, what was credited to it and what was not.
        self._pending, self._bonus, self._credited, self._uncredited = np.zeros((4, *shape))
        self._actions_by_agent = [
            np.zeros((self.num_envs, *space.shape), space.dtype)
            for space in map(env.action_spaces.get, self._agents)
        ]

    def reset(self, seed: int | None) -> list[StepResults]:
        return self._begin(np.ones(self.num_envs, bool), self._reset_one(0, seed)[0])

    def _begin(self, copies: np.ndarray, turn: Any) -> list[StepResults]:
        indices, count = copies.nonzero()[0], len(self._agents)
        for index, id_ in zip(
            indices.tolist(), self.episode_table.begin(indices).tolist(), strict=True
        ):
            episode = self._episodes[index] = self._record(index, id_)
            for rank, agent_id in enumerate(self._agents):
                policy_id = self._policy_for(episode, agent_id)
                self._names += [policy_id] * (policy_id not in self._names)
                self._policies[index, rank] = self._names.index(policy_id)
                own = episode.add_agent_episode(agent_id, policy_id, index * count + rank)
                self._agent_episodes[index, rank] = own
        self._steps[copies] = -1
        for table in (self._pending, self._bonus, self._credited, self._uncredited):
            table[copies] = 0.0
        no, shown = np.zeros(self.num_envs, bool), turn.asked & copies[:, None]
        for index in indices.tolist() if self.observer.watches_steps else ():
            self.observer.started(self._episodes[index], self._seen(turn, shown, index), {})
        return self._results(turn, shown, no, no)

    def step(self, env_actions: Mapping[PolicyID, EnvActions]) -> tuple[list[StepResults], int]:
        for own in env_actions.values():
            (values,), (copies, ranks) = own.arrays, np.divmod(own.waiting.slots, len(self._agents))
            for rank in np.unique(ranks).tolist():
                self._actions_by_agent[rank][copies[ranks == rank]] = values[ranks == rank]
        self.calls += 1
        tallies = self.episode_table.current
        try:
            turn, rewards, terminated, truncated, _ = self.envs[0].step(
                [own.copy() for own in self._actions_by_agent]
            )
        except Exception as error:
            self._replace(0, error)
            self._finish(tallies["outcome"] == RUNNING, FAILED)
            return self.reset(None), 0
        tallies["length"] += 1
        self._earn(rewards)
        done = terminated | truncated
        shown = np.where(done[:, None], self._steps >= 0, turn.asked)
        results = self._results(turn, shown, terminated, truncated & ~terminated)
        if self.observer.watches_steps:
            self._show(turn, shown, rewards, terminated, truncated)
        if done.any():
            self._finish(done, np.where(terminated[done], TERMINATED, TRUNCATED))
            results += self._begin(done, self.envs[0].reset(options={"reset_mask": done})[0])
        return results, self.num_envs

    def _earn(self, rewards: np.ndarray) -> None:
        for copy, rank in np.argwhere(~np.isfinite(rewards))[:1]:
            self._reward(rewards[copy, rank], self._agent_episodes[copy, rank])
        has_begun = self._steps >= 0
        self._pending += rewards * has_begun
        self._uncredited += rewards * ~has_begun
        for number in range(len(self._names)) if self.settings.team_reward else ():
            team = has_begun & (self._policies == number)
            mean = (rewards * team).sum(1, keepdims=True) / team.sum(1, keepdims=True).clip(min=1)
            self._bonus += self.settings.team_reward * (mean - rewards) * team

    def _results(
        self, turn: Any, shown: np.ndarray, terminated: np.ndarray, truncated: np.ndarray
    ) -> list[StepResults]:
        """Ends the step of each agent that is `shown` an observation."""
        paid, bonus = (
            clipped(self._pending, self.settings.clip_rewards) * shown,
            self._bonus * shown,
        )
        self._steps += shown
        self._credited += paid
        self._uncredited += self._pending * shown - paid
        self._pending[shown] = self._bonus[shown] = 0.0
        found, tallies = [], self.episode_table.current
        for number in np.unique(self._policies[shown]).tolist():
            ranks, copies = (shown & (self._policies == number)).T.nonzero()
            at, policy_id = (copies, ranks), self._names[number]
            agent_episodes, slots = self._agent_episodes[at], copies * len(self._agents) + ranks
            results = StepResults(
                policy_id,
                agent_episodes,
                slots,
                tallies["id"][copies],
                ranks,
                self._steps[at],
                self._pack(policy_id, turn.observations, copies, ranks),
                None,
                tallies["length"][copies],
                paid[at],
                terminated[copies],
                truncated[copies],
                None,
                bonus[at] if self.settings.team_reward else None,
            )
            found.append(results)
        return found

    def _pack(
        self, policy_id: PolicyID, observations: list[Any], copies: np.ndarray, ranks: np.ndarray
    ) -> RaggedBatch:
        """`ranks` are in order."""
        present = np.unique(ranks).tolist()
        rows = [copies[ranks == rank] for rank in present]
        stacked = tree.map_structure(
            lambda *arrays: np.concatenate([own[at] for own, at in zip(arrays, rows, strict=True)]),
            *(observations[rank] for rank in present),
        )
        layout = self.samplers[policy_id].layout
        return pack_stacked(layout, stacked, len(copies)) or layout.pack(  # To name the fault.
            [_item(stacked, index) for index in range(len(copies))],
            lambda index: str(self._agent_episodes[copies[index], ranks[index]]),
        )

    def update_records(self) -> None:
        self._update(np.arange(self.num_envs))

    def _update(self, indices: np.ndarray) -> None:
        tables = (self._agent_episodes, self._steps.clip(min=0), self._credited, self._uncredited)
        for own, steps, credited, uncredited in zip(
            *(t[indices].ravel().tolist() for t in tables), strict=True
        ):
            own.steps = own.totals.steps = steps
            own.totals.reward, own.totals.uncredited = credited, uncredited
        for index, length in zip(
            indices.tolist(), self.episode_table.current["length"][indices].tolist(), strict=True
        ):
            self._episodes[index].length = length

    def _finish(self, done: np.ndarray, outcomes: Any) -> None:
        indices = done.nonzero()[0]
        self._update(indices)
        self.episode_table.current["total_reward"][done] = self._credited[done].sum(axis=1)
        for own in self._agent_episodes[done].flat:
            own.over = True
        for index in indices.tolist() if self.settings.winner and outcomes is not FAILED else ():
            judge(self._episodes[index], {}, self.settings.winner)
        self._end(indices, outcomes)

    def _seen(self, turn: Any, shown: np.ndarray, index: int) -> dict[Any, Any]:
        ranks = shown[index].nonzero()[0].tolist()
        return {self._agents[rank]: _item(turn.observations[rank], index) for rank in ranks}

    def _show(self, turn: Any, shown: np.ndarray, rewards: np.ndarray, *flags: np.ndarray) -> None:
        self.update_records()
        for index, episode in self._episodes.items():
            seen = self._seen(turn, shown, index)
            ranks = (self._steps[index] >= 0).nonzero()[0].tolist()
            paid = {self._agents[rank]: float(rewards[index, rank]) for rank in ranks}
            terminateds, truncateds = (
                dict.fromkeys([*seen, ALL], bool(own[index])) for own in flags
            )
            self.observer.stepped(episode, Step(seen, paid, terminateds, truncateds, {}))


def _item(stacked: Any, index: int) -> Any:
    return tree.map_structure(lambda own: own[index], stacked)
