"""What the commands report is true, and a run is not lost."""

import os
import signal
from types import SimpleNamespace

import pytest

from rllib_ext import evaluate
from rllib_ext.cli.main import main
from rllib_ext.errors import InputError
from rllib_ext.experiments.experiment import from_data
from rllib_ext.experiments.history import thinned
from rllib_ext.experiments.progress import Progress
from rllib_ext.experiments.run_folder import require_free_space
from rllib_ext.experiments.search import search_space, tune_config
from rllib_ext.experiments.trial import Plan, Trial
from rllib_ext.rllib.checkpoints import checkpoints_by_trial, find_checkpoint
from rllib_ext.rllib.probing import Probe
from tests.cli.commands import iterations, run, started, wait_for, write_files
from tests.cli.test_commands import ENDLESS, WAYS, is_alive

DUEL = """
import numpy as np
from gymnasium.spaces import Box, Discrete
from ray.rllib.env.multi_agent_env import MultiAgentEnv

class Duel(MultiAgentEnv):
    "First may fold, which costs it 1 before second has seen anything. Else first wins 3."
    possible_agents = ["first", "second"]
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return {"first": [0.0]}, {}

    def step(self, actions):
        if actions.get("first"):
            return {"second": [1.0]}, {}, {"__all__": False}, {"__all__": False}, {}
        prize = -1.0 if "first" in actions else 3.0
        return {}, {"first": prize, "second": -prize}, {"__all__": True}, {"__all__": False}, {}

def fold(observation):
    return 0
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "duel.py").write_text(DUEL)
    monkeypatch.syspath_prepend(tmp_path)
    return write_files(tmp_path)


def test_games_that_end_before_an_agent_acts_count_for_the_trained_side(folder, build):
    data = {
        "env": "duel:Duel",
        "self_play": {"sides": ["first", "second"], "snapshots": 1, "opponents": "even"},
        "heuristics": {"folder": "duel:fold"},
        "config": {"num_env_runners": 0, "train_batch_size": 2048, "num_epochs": 1, "lr": 1e-9},
    }
    trial = Trial.for_plan(Plan(from_data(data), True, {"duel:Duel": Probe()}, [], {}))
    trial.trial_id = "own_0"
    trial = trial({})
    result = trial.train()
    trial.stop()
    # At random, main earns 1 as first; as second, 1 from the folder and -1 from the snapshot.
    assert result["score"] == result["policy_returns"]["main"] == pytest.approx(0.5, abs=0.2)
    assert result["league"]["folder"]["main_win_rate"] > 0.6
    main_side = evaluate("random", from_data(data), opponent="folder", episodes=1000)["policies"][
        "main"
    ]
    assert main_side["episodes"] == 1000 and main_side["win_rate"] == pytest.approx(0.75, abs=0.05)


def test_a_long_history_is_kept_evenly():
    kept = []
    for iteration in range(1, 9001):
        kept = thinned([*kept, iteration])
    assert kept == [1, *range(8, 9001, 8)]


def test_the_progress_line_keeps_the_last_known_return(capfd):
    progress, trial = Progress(False), SimpleNamespace(trial_id="own_0", config={})
    for step, mean in enumerate([None, 2.5, float("nan")], 1):
        counts = dict.fromkeys(
            ("training_iteration", "time_total_s", "num_env_steps_sampled_lifetime"), step
        )
        progress.on_trial_result(0, [], trial, counts | {"trained_return_mean": mean, "done": True})
    lines = capfd.readouterr().out.splitlines()
    assert [line.rpartition("   ")[2] for line in lines] == [
        "no episode has ended yet",
        *["return 2.50"] * 2,
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stop: {training_iterations: 5}", "no metric 'training_iterations'"),
        ("stop: {env_runners/episode_retrun_mean: 5}", "episode_return_mean"),
        ("stop: {evaluation/env_runners/episode_return_mean: 5}", "evaluation_interval"),
        ("tune: {num_sample: 3}", "num_samples"),
        ("checkpoints: {every: 3}", "every_s"),
        ("run: SAC\nconfig: {model: {use_lstm: true}}", "'use_lstm'"),
        ("config: {model: {conv_filters: [[8, [4, 4], 2]]}}", "'conv_filters'"),
        ("config: {evaluation_config: {render_env: true}}", "'render_env'"),
        ("options: {width: {grid_search: [8, 0]}}", "'width'"),
        ("config: {env_config: {gravity: 2}}", "env_config does not fit"),
    ],
)
def test_check_fails_on_what_train_would_refuse(tmp_path, capsys, line, message):
    (path := tmp_path / "mine.yaml").write_text(f"env: CartPole-v1\n{line}\n")
    with pytest.raises(InputError, match=message):
        main(["check", str(path), "--steps", "5", "--verbose"])


def test_set_and_searches_take_names_with_dots():
    data = {"env": "-", "config": {"env_config": {"a.b": {"c": 1}}}}
    changes = [
        "options.relative.others.at=me",
        "options.tables.world.cars.presence_column=0",
        "env_config.a.b.c=2",
    ]
    experiment = from_data(data, changes)
    assert experiment.options == {
        "relative": {"others.at": "me"},
        "tables": {"world.cars": {"presence_column": 0}},
    }
    assert experiment.config == {"env_config": {"a.b": {"c": 2}}}


@pytest.mark.slow
def test_a_search_over_environments_and_dates_is_checkpointed(folder):
    changes = ["env={grid_search: [game:Game, RPG-v0]}", "env_config={}", "baseline=''"]
    assert (
        run(folder, "check", "mine.yaml", "--steps", "9", "--set", *changes).count("Environment ")
        == 2
    )
    run(folder, "train", "mine.yaml", "--out", "envs", "--set", *changes)
    assert iterations(folder / "envs") == {0: [1, 2], 1: [1, 2]}
    dates = "env_config={start: {choice: [2020-01-01]}, by_day: {2020-01-02: 1}}"
    run(folder, "train", "mine.yaml", "--out", "dates", "--set", dates)
    assert find_checkpoint(folder / "dates")[1]["values"] == {
        "config.env_config.start": "2020-01-01"
    }


@pytest.mark.slow
def test_divergence_names_the_last_good_checkpoint_and_damage_is_never_silent(folder):
    out, rates = folder / "run", "lr=[[0, 1e-3], [1024, 1e-3], [1025, 1e38], [9999, 1e38]]"
    arguments = [*ENDLESS, rates, "checkpoints.every_s=0"]
    last_line = run(folder, *arguments, status=1).splitlines()[-1]
    newest, *older = checkpoints_by_trial(out)[0]
    assert "diverged" in last_line and last_line.endswith(f"last good checkpoint is {newest}.")
    (newest / "algorithm_state.pkl").write_bytes(b"")
    assert f"{newest} is damaged" in run(folder, "export", "run")
    for checkpoint in older:
        (checkpoint / "algorithm_state.pkl").write_bytes(b"")
    report = (out / "report.html").read_bytes()
    assert "cannot be resumed" in run(folder, *arguments, "--resume", status=1)
    assert (out / "report.html").read_bytes() == report


@pytest.mark.slow
def test_failures_show_in_the_progress_line_and_the_report_and_keep_counts_on(folder):
    (folder / "game.py").write_text(
        (folder / "game.py")
        .read_text()
        .replace('observation[0]["colour"] = 7', "raise KeyError('<my bug>')")
    )
    arguments = [
        "train",
        "mine.yaml",
        "--out",
        "run",
        "--set",
        "num_env_runners=1",
        "env_config.breaks_at=50",
        "checkpoints.every_s=0",
        "checkpoints.keep=2",
    ]
    with started(folder, *arguments) as process:
        output = process.communicate()[0]
    assert "KeyError: '<my bug>'" in output and "failures of environments 8" in output
    assert "KeyError: &#x27;&lt;my bug&gt;" in (folder / "run" / "report.html").read_text()
    with started(folder, *arguments, "stop.training_iteration=3", "--resume") as process:
        assert process.communicate() and process.returncode == 0
    assert [path.parent.name for path in checkpoints_by_trial(folder / "run")[0]] == [
        "trial_0_resumed_0001",
        "trial_0",
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_a_run_is_saved_when_its_pipe_or_terminal_goes(folder, number, way):
    with started(folder, *ENDLESS, way) as process:
        next(line for line in process.stdout if " steps/s" in line)
        process.stdout.close()
        os.killpg(process.pid, number)
        assert process.wait(60) == 130
    assert iterations(folder / "run")[0] and (folder / "run" / "report.html").exists()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.slow
def test_no_process_outlives_a_killed_command(folder, way):
    with started(folder, *ENDLESS, way) as process:
        next(line for line in process.stdout if " steps/s" in line)
        family = process.children(recursive=True)
        process.kill()
        wait_for(lambda: not any(map(is_alive, family)), 10)


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    require_free_space(tmp_path)
    monkeypatch.setattr("rllib_ext.experiments.run_folder._LEAST_FREE", 1 << 62)
    with pytest.raises(InputError, match="No space left"):
        require_free_space(tmp_path)


def test_evaluate_gives_up_on_an_endless_episode(folder):
    arguments = ["Pendulum-v1", "--random", "--episodes", "1", "--max-steps", "500"]
    output = run(
        folder, "evaluate", *arguments, "--set", "env_config.max_episode_steps=-1", status=1
    )
    assert "not ended within 500 steps" in output


def test_asha_remembers_its_rungs_and_whom_it_stopped(tmp_path):
    experiment = from_data(
        {"env": "-", "tune": {"scheduler": {"type": "asha", "reduction_factor": 2}}}
    )

    def decisions(prefix, scores):
        scheduler = tune_config(experiment, search_space(experiment), 0).scheduler
        scheduler.continue_in(tmp_path, {})
        stopped, made = scheduler.stopped, []
        for number, score in scores.items():
            trial = SimpleNamespace(trial_id=f"{prefix}_{number}")
            scheduler.on_trial_add(None, trial)
            made.append(
                scheduler.on_trial_result(None, trial, {"training_iteration": 1, "score": score})
            )
        return stopped, made

    assert decisions("first", {0: 9.0, 1: 1.0}) == (set(), ["CONTINUE", "STOP"])
    assert decisions("again", {2: 2.0, 0: 9.0}) == ({1}, ["STOP", "CONTINUE"])
