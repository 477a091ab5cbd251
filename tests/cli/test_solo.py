"""A lone trial runs in the command's own process, and behaves as it does in an actor."""

import json
import os
import signal
import sys

import psutil
import pytest

from rllib_ext.rllib.checkpoints import find_checkpoint
from tests.cli.commands import iterations, run, run_in_turn, started, wait_for, write_files
from tests.cli.test_commands import ENDLESS, is_alive, is_on_loopback
from tests.support import slow

TRAIN = ["train", "mine.yaml", "--out", "run", "--set"]
HOOKS = """
import os, subprocess, sys, time
from pathlib import Path
import ray, torch
from ray.rllib.callbacks.callbacks import RLlibCallback

class Noisy(RLlibCallback):
    def on_train_result(self, *, result, **_):
        print("noise"), os.write(2, b"noise")
        result["own"] = {"threads": torch.get_num_threads()}

class Remote(RLlibCallback):
    def on_train_result(self, **_):
        assert ray.get(ray.remote(lambda word: 2 * word).remote(ray.put("ab"))) == "abab"

class Simulator(RLlibCallback):
    def on_algorithm_init(self, **_):
        self.child = subprocess.Popen(["sleep", "600"])
        Path("child").write_text(str(self.child.pid))

    def on_train_result(self, **_):
        time.sleep(0.2)
        assert self.child.poll() is None
        if os.path.exists("hang"):
            os.remove("hang"), time.sleep(600)

class Failing(RLlibCallback):
    def on_train_result(self, *, result, **_):
        if result["training_iteration"] == 2:
            raise KeyError("my bug")
"""
MODELV2 = """
env: game:Game
stop: {training_iteration: 1}
config: {enable_rl_module_and_learner: false, evaluation_interval: 1, num_env_runners: 0}
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    return write_files(tmp_path)


def results(out):
    return list(map(json.loads, (out / "trial_0/result.json").read_text().splitlines()))


def test_no_command_starts_a_cluster_and_the_trial_is_quiet_on_one_thread(folder, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    commands = [
        "check mine.yaml --steps 9",
        " ".join([*TRAIN, "callbacks=hooks:Noisy"]),
        "evaluate run --episodes 2",
        "export run",
        "train old.yaml --out old",
        "train old.yaml --out old --resume --set stop.training_iteration=2",
    ]
    (folder / "old.yaml").write_text(MODELV2)
    home, temporary = (folder / name for name in ("home", "temporary"))
    home.mkdir(), temporary.mkdir()
    output = run_in_turn(folder, *commands, HOME=home, RAY_TMPDIR=temporary)
    assert "noise" not in output
    assert [result["own"]["threads"] for result in results(folder / "run")] == [1, 1]
    assert not [*home.glob("ray_results"), *temporary.iterdir()]


def test_a_users_remote_function_gets_a_ray_on_loopback(folder):
    with started(folder, *ENDLESS, "callbacks=hooks:Remote") as process:
        assert any(line.startswith("iteration") for line in process.stdout)
        family = [process, *process.children(recursive=True)]
        assert "raylet" in [member.name() for member in family if is_alive(member)]
        assert is_on_loopback(family)
        process.terminate()
        assert "--resume to continue" in process.stdout.read()
        wait_for(lambda: not any(map(is_alive, family)), 20)


@pytest.mark.parametrize("hangs", [False, slow(True)])
def test_ctrl_c_spares_a_simulator_until_the_end_and_a_second_does_not_wait(folder, hangs):
    with started(folder, *ENDLESS, "callbacks=hooks:Simulator") as process:
        assert any(line.startswith("iteration") for line in process.stdout)
        child = psutil.Process(int((folder / "child").read_text()))
        if hangs:
            (folder / "hang").touch()
            wait_for(lambda: not (folder / "hang").exists())
        os.killpg(process.pid, signal.SIGINT)
        assert any(line.startswith("Saving") for line in process.stdout)
        if hangs:
            os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        wait_for(lambda: not is_alive(child), 10)
    assert hangs or iterations(folder / "run")[0]


def test_a_failure_is_one_message_and_leaves_its_traceback_and_a_report(folder):
    output = run(folder, *TRAIN, "callbacks=hooks:Failing", "checkpoints.every_s=0", status=1)
    trace = folder / "run/trial_0/error.txt"
    assert output.endswith(f"KeyError: 'my bug'\nThe traceback is in {trace}.\n")
    assert "on_train_result" in trace.read_text()
    assert iterations(folder / "run") == {0: [1]} and (folder / "run/report.html").exists()


@pytest.mark.slow
def test_it_learns_and_logs_as_under_tune(folder):
    run(folder, *TRAIN, "gamma=0.5")
    run(folder, "train", "mine.yaml", "--out", "tuned", "--set", "gamma={choice: [0.5]}")
    runs = folder / "run", folder / "tuned"

    def same(read):
        return read(runs[0]) == read(runs[1])

    assert same(lambda out: sorted(path.name[:12] for path in out.glob("trial_0/*")))
    assert same(lambda out: [result.keys() - {"perf"} for result in results(out)])
    assert same(lambda out: [own["learning"] for own in find_checkpoint(out)[1]["history"]])


def test_an_error_at_exit_shows_and_no_list_of_leaks_does(folder):
    script = (
        "import atexit, os; from rllib_ext.cli.main import main; "
        "atexit.register(os.write, 2, b'late trouble'); raise SystemExit(main())"
    )
    output = run(folder, *TRAIN, "num_epochs=1", command=[sys.executable, "-c", script])
    assert output.endswith("late trouble") and "leaked" not in output
