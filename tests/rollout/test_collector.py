"""Rollouts against what the environments themselves say happened."""

import gc
from collections import Counter
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rllib_ext import HeuristicPolicy, Layout
from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.rollout.actors import Decision
from rllib_ext.rollout.collector import Collector
from rllib_ext.rollout.episode_table import FAILED, RUNNING, TERMINATED, TRUNCATED
from rllib_ext.rollout.groups import EnvSettings
from rllib_ext.rollout.heuristics import HeuristicSampler
from rllib_ext.rollout.records import AgentEpisode, Episode
from rllib_ext.rollout.samplers import ModelSampler
from rllib_ext.rollout.single_agent import GymGroup
from rllib_ext.rollout.step_buffer import StepBuffer
from rllib_ext.rollout.vector import VectorGroup

KINDS = ["single", *AutoresetMode]


class Diary(gym.Env):
    """Shows its episode's number and the time. `book` gets each episode's length and outcome."""

    observation_space, action_space = Box(0, 1e6, (2,)), Discrete(3)

    def __init__(self, book, rng, failure_rate):
        self.book, self.rng, self.failure_rate = book, rng, failure_rate

    def reset(self, *, seed=None, options=None):
        self.number = len(self.book)
        self.book.append([0, RUNNING])
        return np.float32([self.number, 0]), {}

    def step(self, action):
        page = self.book[self.number]
        assert action == (self.number + page[0]) % 3
        if self.rng.random() < self.failure_rate:
            page[1] = FAILED
            raise RuntimeError("The simulator crashed.")
        page[0] += 1
        page[1] = self.rng.choice([RUNNING, TERMINATED, TRUNCATED], p=[0.7, 0.15, 0.15])
        seen = np.float32([self.number, page[0]])
        return seen, page[0], page[1] == TERMINATED, page[1] == TRUNCATED, info_at(*seen)


def info_at(number, time):
    """None in the first rollouts, and seldom later."""
    return {"time": time} if number > 15 and time == 3 else {}


class BySum:
    def decide(self, waiting):
        return Decision([waiting.observations["obs"].sum(axis=1).astype(int) % 3], {})


CHOICES = Choices(Layout(Diary.observation_space), ActionLayout(Diary.action_space), "")


def diaries(kind, rng, sampler, copies=4):
    book = []
    make = partial(Diary, book, rng, 0.05 if kind == "single" else 0.0)
    if kind == "single":
        group = GymGroup([make() for _ in range(copies)], EnvSettings(restart=lambda _: make()))
    else:
        group = VectorGroup(SyncVectorEnv([make] * copies, autoreset_mode=kind), EnvSettings())
    return Collector(group, {"default_policy": sampler}), book


def logging_sampler(lookback=0, in_rows=False):
    return ModelSampler(
        CHOICES, BySum(), True, False, StepBuffer(CHOICES.layout, lookback, in_rows)
    )


@pytest.mark.parametrize("whole", [False, True], ids=["cut", "whole"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_each_step_is_handed_over_once_and_as_it_happened(seed, kind, whole, monkeypatch):
    monkeypatch.setattr("rllib_ext.rollout.step_buffer._LARGE_BATCH", 256 if seed % 2 else 1)
    rng, lookback, in_rows = np.random.default_rng(seed), seed % 3, seed >= 3
    collector, book = diaries(kind, rng, logging_sampler(lookback, in_rows))
    handed, numbers = Counter(), {}
    for wanted in rng.integers(1, 14, 25).tolist():
        rollout = (collector.collect_whole if whole else collector.collect_steps)(wanted)
        fragment = rollout.fragments["default_policy"]
        assert fragment.trajectories.lengths.sum() == rollout.env_steps >= wanted
        batch = (
            CHOICES.layout.from_rows(fragment.observations) if in_rows else fragment.observations
        )
        seen = batch["obs"][fragment.places].astype(int)
        for start, first, last, before, id_, _ in zip(*fragment.trajectories, strict=True):
            number = numbers.setdefault(id_, seen[first, 0])
            assert before == handed[number] and first - start == min(lookback, before)
            handed[number] += last - first
            times = np.arange(before - (first - start), handed[number] + 1)
            assert seen[start : last + 1].tolist() == [[number, time] for time in times]
            assert fragment.rewards[start : last + 1].tolist() == times.tolist()
            assert (
                fragment.decisions[0][start:last].tolist() == ((number + times[:-1]) % 3).tolist()
            )
            assert fragment.infos[start : last + 1].tolist() == [info_at(number, t) for t in times]
            outcome = book[number][1]
            assert not whole or outcome in (TERMINATED, TRUNCATED)
            assert outcome != FAILED
            assert fragment.terminated[last] == (outcome == TERMINATED)
            assert fragment.truncated[last] == (outcome == TRUNCATED)
        for tally in rollout.episodes:
            if tally["id"] in numbers:
                length, outcome = book[numbers[tally["id"]]]
                assert (tally["length"], tally["outcome"]) == (length, outcome)
                assert tally["total_reward"] == length * (length + 1) / 2
    kept = {number: length for number, (length, outcome) in enumerate(book) if outcome != FAILED}
    assert all(
        handed[number] == kept[number] for number in (kept.keys() & handed if whole else kept)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_takes_the_first_episodes_to_begin(kind):
    collector, book = diaries(kind, np.random.default_rng(0), logging_sampler())
    for _ in range(2):
        begun = len(book)
        episodes = collector.collect_episodes(20).episodes
        assert episodes[["length", "outcome"]].tolist() == list(
            map(tuple, book[begun : begun + len(episodes)])
        )
        assert np.count_nonzero(episodes["outcome"] != FAILED) == 20


@pytest.mark.parametrize("kind", KINDS)
def test_a_heuristic_has_a_new_instance_for_each_episode(kind):
    class Counts:
        time = -1

        def __call__(self, observation):
            self.time += 1
            return (int(observation[0]) + self.time) % 3  # `Diary` accepts no other.

    sampler = HeuristicSampler(CHOICES, HeuristicPolicy(Counts), "counts")
    collector, book = diaries(kind, np.random.default_rng(0), sampler)
    collector.envs.settings.restart = None
    for env in collector.envs.envs:
        env.failure_rate = 0
    assert len(collector.collect_steps(100).ended) == sum(page[1] != RUNNING for page in book) > 20


def test_unwatched_episodes_have_no_objects():
    def alive():
        return sum(type(thing) in (Episode, AgentEpisode) for thing in gc.get_objects())

    collector, _ = diaries(AutoresetMode.NEXT_STEP, np.random.default_rng(0), logging_sampler())
    before, rollout = alive(), collector.collect_steps(200)
    assert len(rollout.ended) > 40 and alive() <= before
