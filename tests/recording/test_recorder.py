import copy
import enum
import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from pettingzoo import ParallelEnv
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ext import Chain, Layout, Recorder, Select, register_space
from rllib_ext.errors import ActionError, FormatError, InputError, ObservationError, SettingError
from rllib_ext.ragged.custom import conversions
from tests.recording.support import (
    Shown,
    assert_same_actions,
    assert_same_batch,
    choices_of,
    play,
    read_all,
)
from tests.spaces import random_leaf, random_space
from tests.structured import Army, Legacy

POINT = Box(-1, 1, (2,))
Side = enum.Enum("Side", "LEFT RIGHT")


def assert_round_trip(env, folder, episodes=2, **options):
    choices = choices_of(env.observation_space, env.action_space, **options)
    with Recorder(env, folder, **options) as recorder:
        seen, actions = play(recorder, choices, episodes)
    steps = read_all(folder, choices)
    assert_same_batch(steps.observations, seen)
    np.testing.assert_equal(steps.observations.forbidden, seen.forbidden)
    assert_same_actions(steps, choices, actions)
    assert steps.fresh.sum() == len(set(steps.episodes)) == episodes and steps.agent_ids is None
    return steps


@pytest.mark.parametrize("seed", range(60))
def test_any_space_and_plain_action_round_trip(seed, tmp_path):
    rng = np.random.default_rng(seed)
    parts = [random_leaf(rng) for _ in range(3)]
    action = (parts[0], Dict(b=parts[0], a=Tuple(parts[1:])))[seed % 2]
    steps = assert_round_trip(Shown(random_space(rng), action), tmp_path)
    assert steps.rewards.tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    "space",
    [
        Dict({Side.LEFT: POINT, 3: Discrete(2), "a.b": Box(0, 1, (2,), bool)}),
        Dict(none=Dict(), rows=Sequence(Dict()), empty=Box(0, 1, (0, 2)), more=Box(0, 1, (2, 0))),
        Sequence(OneOf([OneOf([POINT, Text(3, charset="a𝄞")]), Dict(), Sequence(POINT)])),
        Box(0, 255, (4, 5, 3), np.uint8),
    ],
    ids=["keys", "nothing", "alternatives", "image"],
)
def test_rare_spaces_round_trip(space, tmp_path):
    assert_round_trip(Shown(space), tmp_path, episodes=4)


def test_a_registered_space_is_stored_as_its_standard_one(tmp_path):
    class Complex(gym.Space):
        def sample(self):
            return 1 + 2j

    register_space(Complex, lambda space: Box(-9, 9, (2,)), lambda z: [z.real, z.imag])
    try:
        assert_round_trip(Shown(Dict(z=Complex())), tmp_path)
    finally:
        del conversions[Complex.__qualname__]
    assert pd.read_parquet(tmp_path).observation[0]["z"].tolist() == [1, 2]


@pytest.mark.parametrize("task", [Army, Legacy])
def test_structured_actions_round_trip(task, tmp_path):
    assert_round_trip(task(), tmp_path, **task.options)


def flags(rng, *shape):
    return rng.random(shape) < 0.6


@pytest.mark.parametrize(
    ("action", "mask"),
    [
        (Select("", 4), lambda rng: flags(rng, 4).tolist() if rng.random() < 0.5 else None),
        (MultiDiscrete([2, 3]), lambda rng: (flags(rng, 2), flags(rng, 3) * 0.5)),
        (MultiBinary(3), lambda rng: rng.integers(3, size=3)),
        (Tuple([POINT, Discrete(3)]), lambda rng: (None, flags(rng, 3))),
        (Dict({0: Discrete(2), 1: Discrete(3)}), lambda rng: {int(rng.integers(1, 2)): [1, 0, 1]}),
        (Dict(a=Discrete(2), b=Discrete(2)), lambda rng: {"ab"[rng.integers(2)]: [0, 1]}),
        (Chain(b=Discrete(2), a=Discrete(3)), lambda rng: flags(rng, 2, 3)),
    ],
)
def test_masks_in_infos_round_trip(action, mask, tmp_path):
    steps = assert_round_trip(Shown(Sequence(POINT), action, mask), tmp_path, episodes=4)
    assert steps.observations.forbidden.any()


def test_masks_that_change_their_form_are_refused(tmp_path):
    forms = iter([[1] * 4] * 4 + [([1, 1], [1, 1])] * 4)
    env = Shown(POINT, MultiDiscrete([2, 2]), lambda rng: next(forms))
    choices = choices_of(POINT, env.action_space)
    with pytest.raises(ObservationError, match="same form"), Recorder(env, tmp_path) as recorder:
        play(recorder, choices, 2)
    assert len(read_all(tmp_path, choices)) == 3


def test_other_programs_and_other_options_read_the_fields(tmp_path):
    env = Legacy()
    seen = assert_round_trip(env, tmp_path, **env.options).observations
    frame = pd.read_parquet(tmp_path)
    assert list(frame) == [
        "episode",
        "step",
        "observation",
        "action",
        "reward",
        "terminated",
        "truncated",
        "info",
    ]
    assert frame.observation[0].keys() == {"hp", "alive", "jobs"}
    assert frame.step.tolist() == [0, 1, 2, 3, 4] * 2 and frame.truncated.sum() == 2
    stored = json.loads(pq.read_metadata(next(tmp_path.iterdir())).metadata[b"rllib_ext"])
    assert stored["version"] == 2
    assert Layout.from_schema(stored["spaces"]["observation"]).columns == seen.columns
    frame[["observation"]].assign(action=0).to_parquet(tmp_path / "plain.parquet")
    plain = read_all(tmp_path / "plain.parquet", choices_of(env.observation_space, ignore=["jobs"]))
    assert (plain.observations["obs.hp"][plain.observations["obs.alive"] > 0]).tolist() == (
        seen["obs.units[].hp"].tolist()
    )


def test_a_later_version_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("rllib_ext.recording.format.RECORDING_VERSION", 3)
    assert_round_trip(Shown(POINT), tmp_path)
    monkeypatch.undo()
    with pytest.raises(FormatError, match=r"version 3.*Upgrade"):
        read_all(tmp_path, choices_of(POINT))


def test_a_bad_action_is_refused_and_the_episode_goes_on(tmp_path):
    env = Recorder(Shown(POINT, mask=lambda rng: [1, 0, 1]), tmp_path)
    with pytest.raises(InputError, match=r"reset\(\) first"):
        env.step(0)
    env = gym.wrappers.TimeLimit(env, 2)
    env.reset()
    for action, words in ((1, "masked"), (7, "not in Discrete")):
        with pytest.raises(ActionError, match=rf"{words}.*\(step 0\)"):
            env.step(action)
    env.step(2), env.step(0), env.reset(), env.step(2), env.close()
    frame = pd.read_parquet(tmp_path)  # The reset ended one episode, and closing dropped another.
    assert frame.action.tolist() == [2, 0] and frame.truncated.tolist() == [False, True]


def test_what_the_environment_changes_afterwards_is_not_recorded(tmp_path):
    class Reusing(Shown):
        def observe(self):
            self.seen[:], self.allowed[:] = self.time, np.arange(3) != self.time
            return self.seen, {"action_mask": self.allowed}

        def step(self, action):
            action[:] = 0
            return super().step(action)

    env = Reusing(Box(0, 9, (1,)), MultiDiscrete([3]))
    env.seen, env.allowed = np.zeros(1, np.float32), np.zeros(3, bool)
    with Recorder(env, tmp_path) as recorder:
        recorder.reset()
        for action in (1, 2, 1):
            recorder.step(np.array([action]))
    steps = read_all(tmp_path, choices_of(env.observation_space, env.action_space))
    assert steps.observations["obs"].ravel().tolist() == [0, 1, 2]
    assert steps.actions[0].ravel().tolist() == [1, 2, 1]
    assert (steps.observations.forbidden == np.eye(3)).all()


def test_nothing_is_overwritten(tmp_path):
    choices, first = choices_of(POINT), Recorder(Shown(POINT), tmp_path)
    play(first, choices, 2)
    (path,) = tmp_path.iterdir()
    before = path.read_bytes()
    for other in (Recorder(Shown(POINT), tmp_path), copy.deepcopy(first)):
        play(other, choices, 1)
    assert path.read_bytes() == before and read_all(tmp_path, choices).fresh.sum() == 4
    with pytest.raises(SettingError, match="already holds other observations"):
        Recorder(Shown(Discrete(2)), tmp_path)


PLAYER = """
import os, signal, sys, gymnasium as gym, pyarrow.parquet as pq
from rllib_ext import Recorder
env = Recorder(gym.make("CartPole-v1", max_episode_steps=4), "out", every_s={every_s})
for step in range(16):
    if step % 4 == 0:
        env.reset()
    if step == 15:
        assert not {{"ray", "torch"}} & set(sys.modules)
        {ending}
    env.step(step % 2)
"""


@pytest.mark.parametrize(
    ("every_s", "ending"),
    [
        (0, "pq.ParquetWriter.close = lambda self: os.kill(os.getpid(), signal.SIGKILL)"),
        (99, "raise KeyboardInterrupt"),
    ],
    ids=["killed while writing", "Ctrl-C"],
)
def test_an_interrupted_recording_keeps_its_finished_episodes(every_s, ending, tmp_path):
    code = PLAYER.format(every_s=every_s, ending=ending)
    ended = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert ended.returncode < 0, ended.stderr
    assert len(pd.read_parquet(tmp_path / "out")) == 12
    assert read_all(tmp_path / "out", choices_of(Box(-9, 9, (4,)))).fresh.sum() == 3


class Turns(MultiAgentEnv):
    """7 and "b" take turns, and both earn at each. "b" leaves after its first, and comes back."""

    def __init__(self):
        self.possible_agents = self.agents = [7, "b"]
        self.observation_spaces = {7: Discrete(9), "b": POINT}
        self.action_spaces = dict.fromkeys(self.agents, Discrete(3))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {7: 0}, {}

    def step(self, actions):
        self.time += 1
        seen = {"b": [0, 0]} if self.time % 2 else {7: self.time}
        rewards, is_over = dict.fromkeys(self.agents, self.time), self.time == 4
        return seen, rewards, {"b": self.time == 2, "__all__": False}, {"__all__": is_over}, {}


def assert_turns(folder, episodes, policy):
    numbers = read_all(folder, choices_of(Discrete(9)), wanted=lambda *who: who == (7, policy))
    assert numbers.agent_ids.tolist() == [7, 7] * episodes
    assert numbers.observations["obs"].tolist() == [0, 2] * episodes
    assert numbers.rewards.tolist() == [1 + 2, 3 + 4] * episodes
    points = read_all(folder, choices_of(POINT), wanted=lambda agent, policy: agent == "b")
    assert points.rewards.tolist() == [2, 4] * episodes and points.fresh.all()
    assert (points.episodes == numbers.episodes).all()
    for own in folder.iterdir():  # Each is a table by itself.
        assert pd.read_parquet(own).truncated.tolist() == [False, True] * episodes


def test_agents_that_take_turns_and_have_other_spaces(tmp_path):
    with Recorder(Turns(), tmp_path, policy_of="team_{}".format) as env:
        for _ in range(2):
            seen, _ = env.reset()
            with pytest.raises(ActionError, match=r"no observation.*agent 'b'"):
                env.step({"b": 0})
            for _ in range(4):
                seen, *_ = env.step(dict.fromkeys(seen, 1))
    assert_turns(tmp_path, 2, "team_7")


class Race(ParallelEnv):
    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return Discrete(9)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.time, playing, self.agents = self.time + 1, self.agents, self.agents[1:]
        done = {agent: agent not in self.agents for agent in playing}
        seen, no = dict.fromkeys(playing, self.time), dict.fromkeys(playing, False)
        return seen, dict(actions), done, no, {agent: {} for agent in playing}


def test_pettingzoos_parallel_api(tmp_path):
    env = Recorder(Race(), tmp_path)
    env.reset()
    while env.agents:
        env.step({agent: ord(agent) - 96 for agent in env.agents})
    steps = read_all(tmp_path, choices_of(Discrete(9)))
    assert steps.agent_ids.tolist() == ["a", "b", "b"] and steps.rewards.tolist() == [1, 2, 2]
    assert steps.fresh.tolist() == [True, True, False]


def test_other_kinds_of_environment_are_refused(tmp_path):
    with pytest.raises(SettingError, match="wrap each copy"):
        Recorder(gym.make_vec("CartPole-v1", 2), tmp_path)
