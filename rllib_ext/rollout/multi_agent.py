"""Environments of many agents, with the interface of RLlib's `MultiAgentEnv`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ext.errors import InputError, SettingError, suggestion
from rllib_ext.ragged.node import brief

from .groups import EnvGroup, EnvSettings, Step, clipped, require_step_result
from .infos import copied_infos
from .ledger import FAILED, RUNNING, TERMINATED, TRUNCATED
from .records import AgentID, AgentTotals, Arrivals, Episode, Life, Orders, PolicyID, objects

ALL = "__all__"
#: How many steps in a row an environment may ask no agent for anything.
MAX_IDLE_STEPS = 100_000

#: A life, its observation, the episode's length, reward, terminated, truncated, info.
_Entry = tuple[Life, Any, int, float, bool, bool, Any]


class MultiAgentGroup(EnvGroup):
    def __init__(self, envs: list[Any], settings: EnvSettings) -> None:
        super().__init__(envs, settings)
        self._episodes: dict[int, Episode] = {}
        self._living: list[dict[AgentID, Life]] = [{} for _ in envs]
        self._idle_steps = 0
        self._free_slots: list[int] = []
        #: Freed in this step. They rest until the next, as one `Arrivals` has each slot once.
        self._resting_slots: list[int] = []
        self._slot_count = 0
        #: By policy, and by whether there is an observation.
        self._entries: dict[tuple[PolicyID, bool], list[_Entry]] = defaultdict(list)

    def reset(self, seed: int | None) -> list[Arrivals]:
        self._free_slots, self._resting_slots, self._slot_count = [], [], 0
        self._entries.clear()
        for index in range(self.num_envs):
            self._reset(index, None if seed is None else seed + index)
        return self._pack()

    def _reset(self, index: int, seed: int | None = None) -> None:
        episode = self._episodes[index] = self._record(index, self.ledger.begin([index]).item())
        self._living[index] = {}
        observations, infos = self._reset_one(index, seed)
        _require_dicts(observations)
        for agent_id, observation in observations.items():
            self._welcome(episode, agent_id, observation, infos.get(agent_id))
        if self.observer.watches_steps:
            self.observer.started(episode, observations, infos)

    def step(self, orders: Mapping[PolicyID, Orders]) -> tuple[list[Arrivals], int]:
        actions: list[dict[AgentID, Any]] = [{} for _ in self.envs]
        for policy_id, own in orders.items():
            for life, action in zip(own.waiting.lives, self._actions(policy_id, own), strict=True):
                actions[life.env_index][life.agent_id] = action
        self._idle_steps = 0 if orders else self._idle_steps + 1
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
                self._resting_slots += [life.slot for life in self._living[index].values()]
                continue
            require_step_result(result)
            _require_dicts(*result)
            steps[index] = Step(*result)
            if (outcome := self._read(self._episodes[index], steps[index])) != RUNNING:
                outcomes[index] = outcome
                if self.observer.watches_steps and not (result[2].get(ALL) or result[3].get(ALL)):
                    flags = "terminateds" if outcome == TERMINATED else "truncateds"
                    steps[index] = steps[index]._replace(
                        **{flags: {**getattr(steps[index], flags), ALL: True}}
                    )
        # Before any reset, which may refill the very lists that the last step returned.
        arrivals = self._pack()
        if self.observer.watches_steps:
            for index, step in steps.items():
                self.observer.stepped(self._episodes[index], step)
        tallies = self.ledger.current
        tallies["length"] = [episode.length for episode in self._episodes.values()]
        for index, outcome in outcomes.items():
            tallies["total_reward"][index] = self._episodes[index].total_reward
            self._end(np.array([index]), outcome)
            self._reset(index)
        self._free_slots += reversed(self._resting_slots)
        self._resting_slots = []
        return arrivals + self._pack(), len(steps)

    def _read(self, episode: Episode, step: Step) -> int:
        """Note what each agent got, and return the episode's outcome."""
        observations, rewards, terminateds, truncateds, infos = step
        living, entries = self._living[episode.env_index], self._entries
        clip = self.settings.clip_rewards
        episode.length = time = episode.length + 1
        for agent_id, reward in rewards.items():
            if life := living.get(agent_id):
                plain = type(reward) is float and reward - reward == 0
                life.pending_reward += reward if plain else self._reward(reward, life)
            elif reward or terminateds.get(agent_id) or truncateds.get(agent_id):
                self._note_uncredited(episode, agent_id, reward)
        if not any(terminateds.values()) and not any(truncateds.values()):
            for agent_id, observation in observations.items():
                if life := living.get(agent_id):
                    entry = (
                        life,
                        observation,
                        time,
                        _pay(life, clip),
                        False,
                        False,
                        infos.get(agent_id),
                    )
                    entries[life.policy_id, True].append(entry)
                else:
                    self._welcome(episode, agent_id, observation, infos.get(agent_id))
            return RUNNING
        all_terminated, all_truncated = bool(terminateds.get(ALL)), bool(truncateds.get(ALL))
        for agent_id in [*observations, *(key for key in living if key not in observations)]:
            terminated = all_terminated or bool(terminateds.get(agent_id))
            truncated = all_truncated or bool(truncateds.get(agent_id))
            life, seen, info = living.get(agent_id), agent_id in observations, infos.get(agent_id)
            if life and (seen or terminated or truncated):
                observation = observations.get(agent_id)
                entry = (life, observation, time, _pay(life, clip), terminated, truncated, info)
                entries[life.policy_id, seen].append(entry)
                if terminated or truncated:
                    life.over = True
                    self._resting_slots.append(living.pop(agent_id).slot)
            elif not life and not (terminated or truncated):
                self._welcome(episode, agent_id, observations[agent_id], info)
            elif agent_id not in episode.agents:
                self._note_uncredited(episode, agent_id, 0.0)
        if all_terminated or all_truncated:
            return TERMINATED if all_terminated else TRUNCATED
        is_silent = ALL not in terminateds and ALL not in truncateds
        if not living and (is_silent or self.settings.ends_with_last_agent):
            return TERMINATED if any(terminateds.values()) else TRUNCATED
        return RUNNING

    def _note_uncredited(self, episode: Episode, agent_id: AgentID, reward: Any) -> None:
        """A reward that no action of the agent's can be credited with still counts in its score."""
        if agent_id in (ALL, "__common__"):
            return
        if agent_id not in episode.agents:
            episode.agents[agent_id] = AgentTotals(self._policy_for(episode, agent_id))
        who = f"agent {agent_id!r} of environment {episode.env_index}"
        episode.agents[agent_id].uncredited += self._reward(reward, who)

    def _policy_for(self, episode: Episode, agent_id: AgentID) -> PolicyID:
        policy_id = self.observer.policy_for(episode, agent_id)
        if policy_id not in self.lanes:
            raise SettingError(
                f"policy_mapping_fn gave {policy_id!r} for the agent {agent_id!r}, which is no "
                f"policy. {suggestion(policy_id, self.lanes)}"
            )
        return policy_id

    def _welcome(self, episode: Episode, agent_id: AgentID, observation: Any, info: Any) -> None:
        policy_id = self._policy_for(episode, agent_id)
        if not self._free_slots:
            self._free_slots.append(self._slot_count)
            self._slot_count += 1
        life = episode.add_life(agent_id, policy_id, self._free_slots.pop())
        self._living[episode.env_index][agent_id] = life
        entry = (life, observation, episode.length, 0.0, False, False, info)
        self._entries[policy_id, True].append(entry)

    def _pack(self) -> list[Arrivals]:
        entries = dict(self._entries)
        self._entries.clear()
        return [self._arrivals(*key, own) for key, own in entries.items()]

    def _arrivals(self, policy_id: PolicyID, seen: bool, entries: list[_Entry]) -> Arrivals:
        lives, raw, times, rewards, terminated, truncated, infos = zip(*entries, strict=True)
        layout = self.lanes[policy_id].layout
        return Arrivals(
            policy_id,
            objects(lives),
            np.array([life.slot for life in lives]),
            np.array([life.episode_id for life in lives]),
            np.array([life.rank for life in lives]),
            np.array([life.steps for life in lives]),
            layout.pack(list(raw), lambda index: str(lives[index])) if seen else None,
            raw,
            np.array(times),
            np.array(rewards),
            np.array(terminated),
            np.array(truncated),
            copied_infos(infos),
        )


def _pay(life: Life, clip: bool | float | None) -> float:
    """End the agent's step, and return what it earned in it."""
    reward, life.pending_reward = life.pending_reward, 0.0
    if clip:
        life.totals.uncredited += reward - (reward := float(clipped(reward, clip)))
    life.totals.reward += reward
    life.totals.steps += 1
    life.steps += 1
    return reward


def _require_dicts(*values: Any) -> None:
    for value in values:
        if not isinstance(value, dict):
            raise InputError(
                f"A multi-agent environment returns dicts by agent, not {brief(value)}."
            )
