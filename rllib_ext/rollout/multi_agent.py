"""Environments of many agents, with the interface of RLlib's `MultiAgentEnv`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ext.errors import InputError
from rllib_ext.ragged.node import brief

from .episode_table import FAILED, RUNNING, TERMINATED, TRUNCATED
from .groups import EnvGroup, EnvSettings, Step, clipped, require_step_result
from .infos import copied_info
from .records import (
    AgentEpisode,
    AgentID,
    AgentTotals,
    EnvActions,
    Episode,
    PolicyID,
    StepResults,
    objects,
)
from .teams import Fallen, share_rewards
from .wins import judge

ALL = "__all__"
#: How many steps in a row an environment may ask no agent for anything.
MAX_IDLE_STEPS = 100_000

#: An agent, its observation, the episode's length, reward, terminated, truncated, a copied info.
_Entry = tuple[AgentEpisode, Any, int, float, bool, bool, Any]


class MultiAgentGroup(EnvGroup):
    def __init__(self, envs: list[Any], settings: EnvSettings) -> None:
        super().__init__(envs, settings)
        self._episodes: dict[int, Episode] = {}
        self._living: list[dict[AgentID, AgentEpisode]] = [{} for _ in envs]
        self._fallen: list[list[Fallen]] = [[] for _ in envs]
        #: Each environment's latest infos.
        self._infos: list[Any] = [{} for _ in envs]
        self._shares = bool(settings.team_reward) or settings.fallen_discount is not None
        self._idle_steps = 0
        self._free_slots: list[int] = []
        #: Freed in this step. They rest until the next, as one `StepResults` has each slot once.
        self._resting_slots: list[int] = []
        self._slot_count = 0
        #: By policy, and by whether there is an observation.
        self._entries: dict[tuple[PolicyID, bool], list[_Entry]] = defaultdict(list)

    def reset(self, seed: int | None) -> list[StepResults]:
        self._free_slots, self._resting_slots, self._slot_count = [], [], 0
        self._entries.clear()
        self._first_seed = (seed or 0) - self.episode_table.next_id
        for index in range(self.num_envs):
            self._reset(index, None if seed is None else seed + index)
        return self._pack()

    def _reset(self, index: int, seed: int | None = None) -> None:
        episode = self._episodes[index] = self._record(
            index, self.episode_table.begin([index]).item()
        )
        self._living[index], self._fallen[index] = {}, []
        seed = self._first_seed + episode.id if self.settings.seeds_each_episode else seed
        observations, infos = self._reset_one(index, seed)
        self._infos[index] = infos
        _require_dicts(observations)
        for agent_id, observation in observations.items():
            self._welcome(episode, agent_id, observation, copied_info(infos.get(agent_id)))
        if self.observer.watches_steps:
            self.observer.started(episode, observations, infos)

    def step(self, env_actions: Mapping[PolicyID, EnvActions]) -> tuple[list[StepResults], int]:
        actions: list[dict[AgentID, Any]] = [{} for _ in self.envs]
        for policy_id, own in env_actions.items():
            for agent_episode, action in zip(
                own.waiting.agent_episodes, self._actions(policy_id, own), strict=True
            ):
                actions[agent_episode.env_index][agent_episode.agent_id] = action
        self._idle_steps = 0 if env_actions else self._idle_steps + 1
        if self._idle_steps > MAX_IDLE_STEPS:
            raise InputError(
                f'No agent has acted for {MAX_IDLE_STEPS} steps, yet "{ALL}" is not done.'
            )
        steps, outcomes = {}, {}
        for index, env in enumerate(self.envs):
            self.calls += 1
            try:
                result = env.step(actions[index])
            except Exception as error:
                self._replace(index, error)
                outcomes[index] = FAILED
                fallen = (own.agent_episode for own in self._fallen[index])
                for agent_episode in (*self._living[index].values(), *fallen):
                    self._close(agent_episode)
                continue
            require_step_result(result)
            _require_dicts(*result)
            steps[index] = Step(*result)
            outcome = self._read(self._episodes[index], steps[index])
            if self._fallen[index]:
                self._close_fallen(self._episodes[index], all_=outcome != RUNNING)
            if outcome != RUNNING:
                outcomes[index] = outcome
                judge(self._episodes[index], result[4], self.settings.winner)
                if self.observer.watches_steps and not (result[2].get(ALL) or result[3].get(ALL)):
                    flags = "terminateds" if outcome == TERMINATED else "truncateds"
                    steps[index] = steps[index]._replace(
                        **{flags: {**getattr(steps[index], flags), ALL: True}}
                    )
        # Before any reset, which may refill the very lists that the last step returned.
        results = self._pack()
        if self.observer.watches_steps:
            for index, step in steps.items():
                self.observer.stepped(self._episodes[index], step)
        tallies = self.episode_table.current
        tallies["length"] = [episode.length for episode in self._episodes.values()]
        for index, outcome in outcomes.items():
            tallies["total_reward"][index] = self._episodes[index].total_reward
            self._end(np.array([index]), outcome)
            self._reset(index)
        self._free_slots += reversed(self._resting_slots)
        self._resting_slots = []
        return results + self._pack(), len(steps)

    def _read(self, episode: Episode, step: Step) -> int:
        """Note what each agent got, and return the episode's outcome."""
        observations, rewards, terminateds, truncateds, infos = step
        living, entries = self._living[episode.env_index], self._entries
        clip = self.settings.clip_rewards
        episode.length = time = episode.length + 1
        for agent_id, reward in rewards.items():
            if agent_episode := living.get(agent_id):
                plain = type(reward) is float and reward - reward == 0
                agent_episode.pending_reward += (
                    reward if plain else self._reward(reward, agent_episode)
                )
            elif reward or terminateds.get(agent_id) or truncateds.get(agent_id):
                self._note_uncredited(episode, agent_id, reward)
        self._infos[episode.env_index], fallen = infos, self._fallen[episode.env_index]
        discount = self.settings.fallen_discount
        if self._shares:
            share_rewards(living.values(), fallen, rewards, self.settings.team_reward, discount)
        if not any(terminateds.values()) and not any(truncateds.values()):
            for agent_id, observation in observations.items():
                info = copied_info(infos.get(agent_id))
                if agent_episode := living.get(agent_id):
                    entry = (
                        agent_episode,
                        observation,
                        time,
                        _pay(agent_episode, clip),
                        False,
                        False,
                        info,
                    )
                    entries[agent_episode.policy_id, True].append(entry)
                else:
                    self._welcome(episode, agent_id, observation, info)
            return RUNNING
        all_terminated, all_truncated = bool(terminateds.get(ALL)), bool(truncateds.get(ALL))
        for agent_id in [*observations, *(key for key in living if key not in observations)]:
            terminated = all_terminated or bool(terminateds.get(agent_id))
            truncated = all_truncated or bool(truncateds.get(agent_id))
            agent_episode, seen, info = (
                living.get(agent_id),
                agent_id in observations,
                copied_info(infos.get(agent_id)),
            )
            if agent_episode and terminated and not all_terminated and discount is not None:
                agent_episode.has_fallen = True
                fallen.append(Fallen(living.pop(agent_id), _pay(agent_episode, clip), info))
            elif agent_episode and (seen or terminated or truncated):
                observation = observations.get(agent_id)
                entry = (
                    agent_episode,
                    observation,
                    time,
                    _pay(agent_episode, clip),
                    terminated,
                    truncated,
                    info,
                )
                entries[agent_episode.policy_id, seen].append(entry)
                if terminated or truncated:
                    self._close(living.pop(agent_id))
            elif not agent_episode and not (terminated or truncated):
                self._welcome(episode, agent_id, observations[agent_id], info)
            elif agent_id not in episode.agents:
                self._note_uncredited(episode, agent_id, 0.0)
            if info:
                episode.agents[agent_id].last_info = info
        if all_terminated or all_truncated:
            return TERMINATED if all_terminated else TRUNCATED
        is_silent = ALL not in terminateds and ALL not in truncateds
        if not living and (is_silent or self.settings.ends_with_last_agent):
            return TERMINATED if any(terminateds.values()) else TRUNCATED
        return RUNNING

    def _close(self, agent_episode: AgentEpisode) -> None:
        agent_episode.over = True
        self._resting_slots.append(agent_episode.slot)

    def _close_fallen(self, episode: Episode, all_: bool) -> None:
        fallen = self._fallen[episode.env_index]
        for own in fallen:
            if all_ or own.is_due:
                entry = (own.agent_episode, None, episode.length, own.reward, True, False, own.info)
                self._entries[own.agent_episode.policy_id, False].append(entry)
                self._close(own.agent_episode)
        fallen[:] = [own for own in fallen if not own.agent_episode.over]

    def _note_uncredited(self, episode: Episode, agent_id: AgentID, reward: Any) -> None:
        """A reward that no action of the agent's can be credited with still counts in its score."""
        if agent_id in (ALL, "__common__"):
            return
        if agent_id not in episode.agents:
            episode.agents[agent_id] = AgentTotals(self._policy_for(episode, agent_id))
        who = f"agent {agent_id!r} of environment {episode.env_index}"
        episode.agents[agent_id].uncredited += self._reward(reward, who)

    def _welcome(self, episode: Episode, agent_id: AgentID, observation: Any, info: Any) -> None:
        policy_id = self._policy_for(episode, agent_id)
        if not self._free_slots:
            self._free_slots.append(self._slot_count)
            self._slot_count += 1
        agent_episode = episode.add_agent_episode(agent_id, policy_id, self._free_slots.pop())
        self._living[episode.env_index][agent_id] = agent_episode
        entry = (agent_episode, observation, episode.length, 0.0, False, False, info)
        self._entries[policy_id, True].append(entry)

    def _pack(self) -> list[StepResults]:
        entries = dict(self._entries)
        self._entries.clear()
        return [self._results(*key, own) for key, own in entries.items()]

    def _results(self, policy_id: PolicyID, seen: bool, entries: list[_Entry]) -> StepResults:
        agent_episodes, raw, times, rewards, terminated, truncated, infos = zip(
            *entries, strict=True
        )
        layout = self.samplers[policy_id].layout
        results = StepResults(
            policy_id,
            objects(agent_episodes),
            np.array([agent_episode.slot for agent_episode in agent_episodes]),
            np.array([agent_episode.episode_id for agent_episode in agent_episodes]),
            np.array([agent_episode.rank for agent_episode in agent_episodes]),
            np.array([agent_episode.steps for agent_episode in agent_episodes]),
            layout.pack(list(raw), lambda index: str(agent_episodes[index])) if seen else None,
            raw,
            np.array(times),
            np.array(rewards),
            np.array(terminated),
            np.array(truncated),
            objects(infos),
        )
        if self._shares:
            results.bonus = np.array([own.bonus for own in agent_episodes])
            for own in agent_episodes:
                own.bonus = 0.0
        if self.samplers[policy_id].state_layout:
            self._add_states(
                results, np.array([own.env_index for own in agent_episodes]), self._infos
            )
        return results


def _pay(agent_episode: AgentEpisode, clip: bool | float | None) -> float:
    """End the agent's step, and return what it earned in it."""
    reward, agent_episode.pending_reward = agent_episode.pending_reward, 0.0
    if clip:
        agent_episode.totals.uncredited += reward - (reward := float(clipped(reward, clip)))
    agent_episode.totals.reward += reward
    agent_episode.totals.steps += 1
    agent_episode.steps += 1
    return reward


def _require_dicts(*values: Any) -> None:
    for value in values:
        if not isinstance(value, dict):
            raise InputError(
                f"A multi-agent environment returns dicts by agent, not {brief(value)}."
            )
