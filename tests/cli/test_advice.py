"""`check`, the progress lines and the report say why learning is poor."""

import io
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from rllib_ext import Select, evaluate
from rllib_ext.experiments.advice import on_learning
from rllib_ext.experiments.building import first_config
from rllib_ext.experiments.experiment import from_data
from rllib_ext.experiments.inspection import inspect
from rllib_ext.experiments.logs import loggers
from rllib_ext.experiments.run_folder import prune
from tests.cli.commands import figures, run

TIME = Box(0, np.inf, (), np.float64)


class Flawed(gym.Env):
    observation_space = Dict(now=TIME, level=Discrete(3), jobs=Sequence(Dict(due=TIME)))
    action_space = Select("jobs", 4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.now, self.time = self.np_random.uniform(1.7e9, 1.8e9), 0
        return self.observe(), {"time": 99}

    def observe(self):
        jobs = [{"due": self.now + wait} for wait in self.np_random.uniform(0, 60, 6)]
        return {"now": self.now, "level": 1, "jobs": jobs}

    def step(self, action):
        self.time += 1
        info = {"time": self.time, "<b>": {"won": np.bool_(True)}, "name": "x", "odd": np.nan}
        return self.observe(), 0.0, self.time == 5, False, info


FLAWS = (
    "obs.jobs has had 6 rows",
    "Every reward in",
    "Nothing changed in obs.level in",
    "relative: {jobs.due: now}",
)


def notes(env, **options):
    lines, _ = inspect(first_config(from_data({"env": env, "options": options})), 1000)
    return "\n".join(line for line in lines if line.startswith("Note"))


def test_check_names_each_flaw_until_it_is_mended():
    found = notes(f"{__name__}:Flawed")
    assert all(flaw in found for flaw in FLAWS), found
    found = notes(f"{__name__}:Flawed", relative={"jobs.due": "now"}, ignore=["level"])
    assert [flaw in found for flaw in FLAWS] == [True, True, False, False]


@pytest.mark.parametrize("env", ["CartPole-v1", "RPG-v0", "Pendulum-v1", "TeamRPG-v0"])
def test_check_has_nothing_to_say_of_a_sound_environment(env):
    assert not notes(env)


def test_a_run_shows_its_flaws_its_figures_and_its_settings(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"env: {__name__}:Flawed\nstop: {{training_iteration: 3}}")
    output = run(tmp_path, "train", "mine.yaml", "--out", "run", "--set", "gamma={choice: [0.5]}")
    page = (tmp_path / "run/report.html").read_text()
    assert all(output.count(flaw) == 1 and flaw in page for flaw in FLAWS), output
    assert "trial 0  gamma=0.5" in output
    assert "num_envs_per_env_runner=" in output
    assert json.loads((tmp_path / "run/run.json").read_text())["defaults"]["clip_param"] == 0.2
    for heading in ("Entropy", "Explained variance", "time in info", "&lt;b&gt;.won in info"):
        assert f"<h2>{heading}" in page
    assert figures(tmp_path, "run")["info"]["time"] == {"mean": 3, "final_mean": 5}


def test_evaluate_gives_the_numbers_in_info():
    assert evaluate("random", Flawed, episodes=7)["info"] == {
        "<b>.won": {"mean": 1, "final_mean": 1},
        "time": {"mean": 3, "final_mean": 5},
    }


HEALTHY = {"entropy": 0.5, "explained_variance": 0.6, "kl": 0.02, "value_loss": 0.4}


@pytest.mark.parametrize(
    ("change", "gain", "floats", "expected"),
    [
        ({}, 0, 0, set()),
        ({"kl": 0.5}, 1, 0, {"kl"}),
        ({"entropy": 0.001}, 0, 0, {"entropy"}),
        ({"entropy": 0.001}, 1, 0, set()),
        ({"entropy": -1}, 0, 2, set()),
        ({"entropy": -9}, 0, 2, {"entropy"}),
        ({"explained_variance": 0}, 0, 0, {"critic"}),
        ({"explained_variance": 0, "value_loss": 1e-4}, 0, 0, set()),
    ],
)
def test_learning_is_judged_by_its_figures(change, gain, floats, expected):
    history = [{"returns": {"": gain * n}, "learning": {"p": HEALTHY | change}} for n in range(30)]
    assert on_learning(history, "p", floats).keys() == expected


@pytest.mark.slow
def test_a_policy_that_jumps_is_named_on_modelv2(tmp_path):
    changes = ["enable_rl_module_and_learner=false", "lr=0.3", "clip_param=99", "seed=0"]
    (tmp_path / "mine.yaml").write_text("env: CartPole-v1\nstop: {training_iteration: 6}")
    output = run(tmp_path, "train", "mine.yaml", "--out", "run", "--set", *changes)
    assert "The policy jumps" in output
    assert "<h2>KL divergence" in (tmp_path / "run/report.html").read_text()


def test_the_best_checkpoint_is_kept_beside_the_last(tmp_path):
    for number, score in enumerate([1, 9, 3, 2, 4]):
        (folder := tmp_path / f"trial_0/checkpoint_{number:06d}").mkdir(parents=True)
        (folder / "rllib_ext.json").write_text(json.dumps({"score": score}))
        prune(tmp_path, 0, keep=2)
    assert sorted(path.name[-1] for path in tmp_path.glob("trial_0/*")) == ["1", "3", "4"]


def test_short_iterations_do_not_fill_the_disk():
    trial, logger, logged = type("Trial", (), {"trial_id": "0"}), loggers()[1], io.StringIO()
    logger._trial_files = {trial: logged}
    for number in range(1, 2001):
        logger.log_trial_result(0, trial, {"training_iteration": number, "done": number == 2000})
    numbers = [json.loads(line)["training_iteration"] for line in logged.getvalue().splitlines()]
    assert numbers[:200] == list(range(1, 201))
    assert numbers[-1] == 2000
    assert len(numbers) < 300
