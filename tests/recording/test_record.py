"""`rllib-ext record`, in this process. It starts no Ray."""

import os
import shutil
import signal
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete

from rllib_ext import evaluate
from rllib_ext.cli.main import main
from rllib_ext.envs import RPG, rpg_heuristic
from rllib_ext.envs.tasks import KeyHolder
from rllib_ext.experiments.evaluation import lineup_of
from rllib_ext.experiments.experiment import from_data
from rllib_ext.recording.taping import Tape
from tests.conftest import ROOT
from tests.recording.support import assert_same_actions, choices_of, read_all
from tests.recording.test_recorder import assert_turns
from tests.structured import Army, Legacy

STORED = ROOT / "tests/stored/2"


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("rllib_ext.cli.main.silence_libraries", lambda: None)
    return lambda *arguments: main(["record", *map(str, arguments), "--out", "out"])


class Counting(gym.Env):
    """Episodes of 1 to 3 steps. It may fail, or send a signal, at its `stops_at`-th step."""

    observation_space, action_space = Discrete(4), Box(0, 9, (1,))

    def __init__(self, config):
        self.config, self.steps = config, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(1, 4))
        return self.left, {}

    def step(self, action):
        reward, action[:] = action.item(), 0
        self.left, self.steps = self.left - 1, self.steps + 1
        if self.steps == self.config.get("stops_at") and self.config.vector_index == 20:
            if "signal" not in self.config:
                raise OSError("It broke.")
            os.kill(os.getpid(), self.config["signal"])
        return self.left, reward, not self.left, False, {}


def echo(left):
    return [left]


COUNTING = f"{__name__}:Counting", "--heuristic", f"{__name__}:echo"


def whole_episodes(folder):
    steps = read_all(folder, choices_of(Counting.observation_space, Counting.action_space))
    left = steps.observations["obs"].astype(int)
    assert (steps.rewards == left).all() and (steps.actions[0][:, 0] == left).all()
    assert (steps.fresh == np.append(True, left[:-1] == 1)).all() and left[-1] == 1
    assert (np.diff(left)[~steps.fresh[1:]] == -1).all()
    return steps.fresh.sum()


def test_exactly_the_episodes_asked_for_are_added(record, monkeypatch, capfd):
    monkeypatch.setattr("rllib_ext.recording.taping._SECONDS_TO_WRITE", 0)
    monkeypatch.setattr("rllib_ext.recording.writing._FULL_BYTES", 2000)
    monkeypatch.setattr("rllib_ext.recording.writing._GROUP_ROWS", 16)
    assert record(*COUNTING, "--episodes", 150) == 0 and whole_episodes("out") == 150
    assert "Recorded 150 of 150 episodes" in capfd.readouterr().out
    assert record(*COUNTING, "--episodes", 1) == 0 and whole_episodes("out") == 151
    assert pd.read_parquet("out").episode.nunique() == 151 and len(os.listdir("out")) > 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, None])
def test_an_interruption_keeps_what_has_ended(number, record, capfd):
    settings = ["env_config.stops_at=7", *([f"env_config.signal={number:d}"] if number else [])]
    assert record(*COUNTING, "--episodes", 999, "--set", *settings) == (130 if number else 1)
    assert (kept := whole_episodes("out")) >= 64
    assert f"Recorded {kept} of 999" in capfd.readouterr().out


def test_the_play_is_that_which_evaluate_scores(record):
    assert record("rpg_ppo", "--heuristic", "--episodes", 3, "--seed", 5) == 0
    steps = read_all("out", choices := choices_of(RPG().observation_space, RPG().action_space))
    seen = choices.layout.unpack(steps.observations)
    assert steps.actions[0].tolist() == list(map(rpg_heuristic, seen))
    scored = evaluate(rpg_heuristic, "rpg_ppo", episodes=3, seed=5)["episode_return_mean"]
    assert steps.rewards.sum() / 3 == pytest.approx(scored)


def test_an_export_and_a_run_are_recorded(record):
    env = "rllib_ext.envs.tasks:KeyHolder"
    shutil.unpack_archive(STORED / "checkpoint.tar.xz", "saved")
    for source in ((STORED / "policy.onnx", "--env", env), ("saved",)):
        assert record(*source, "--episodes", 4, "--deterministic") == 0
    steps = read_all("out", choices_of(KeyHolder().observation_space, KeyHolder().action_space))
    assert steps.fresh.sum() == 8 and steps.rewards.mean() > 0.9


@pytest.mark.parametrize("task", [Army, Legacy])
def test_structured_actions_are_recorded_as_they_were_taken(task, tmp_path):
    experiment = from_data({"env": f"tests.structured:{task.__name__}", "options": task.options})
    collector = lineup_of("random", experiment).collector(3, seed=0)
    Tape(collector, 3, tmp_path).play()
    choices = choices_of(task.observation_space, task.action_space, **task.options)
    steps = read_all(tmp_path, choices)
    taken = [action for env in collector.envs.envs for action in env.taken]
    assert_same_actions(steps, choices, taken)
    assert (steps.observations.forbidden is None) == (task is Army)


def test_many_agents_are_recorded_by_policy(record, tmp_path):
    (tmp_path / "turns.yaml").write_text(
        "env: tests.recording.test_recorder:Turns\n"
        "config: {policy_mapping_fn: {'7': numbers, b: points}}"
    )
    assert record("turns.yaml", "--random", "--episodes", 5) == 0
    assert sorted(os.listdir("out")) == ["for-numbers", "for-points"]
    assert_turns(tmp_path / "out", 5, "numbers")
