import ipaddress
import json
import os
import pickle
import shutil
import signal
from contextlib import suppress

import psutil
import pytest
from PIL import Image

from rllib_ext.errors import InputError
from rllib_ext.experiments.experiment import from_data
from rllib_ext.experiments.trial import Plan, Trial
from rllib_ext.rllib.checkpoints import find_checkpoint, newest_by_trial
from rllib_ext.rllib.probing import Probe
from tests.cli.commands import iterations, kill, run, run_in_turn, started, wait_for, write_files
from tests.support import slow

ENDLESS = ["train", "mine.yaml", "--out", "run", "--set", "stop.training_iteration=100000"]
#: Changes that run a trial in the command's process, there with a worker, and under Tune.
WAYS = ["seed=0", slow("num_env_runners=1"), slow("seed={choice: [0]}")]


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path)


def test_train_then_move_evaluate_and_export(folder):
    goal = ["stop.episode_return_mean=7.6", "stop.training_iteration=150", "env_config.a=<b>"]
    output = run(folder, "train", "mine.yaml", "--out", "first", "--set", *goal)
    assert all(
        line.startswith(("Training", "Chosen", "  ", "iteration", "Checkpoint", "Report", "Next"))
        for line in output.splitlines()
    ), output
    assert "already holds a run" in run(folder, "train", "mine.yaml", "--out", "first", status=1)
    moved = (folder / "first").rename(folder / "moved")
    report = (moved / "report.html").read_text()
    assert all(text in report for text in ("<svg", "heuristic", "random play", "&lt;b&gt;"))
    assert list(moved.glob("trial_*/events.out.tfevents*"))

    players = ["moved", "moved --random", "mine.yaml --heuristic", "policy.onnx --env game:Game"]
    output = run_in_turn(folder, "export moved", *(f"evaluate {own} --json" for own in players))
    trained, random, heuristic, exported = map(json.loads, output.splitlines()[-4:])
    assert min(trained["episode_return_mean"], exported["episode_return_mean"]) > 7.2
    assert 2 < random["episode_return_mean"] < 3.4
    assert heuristic["episode_return_min"] == 8

    checkpoint = find_checkpoint(moved)[0]
    max(checkpoint.rglob("*.pkl"), key=lambda path: path.stat().st_size).write_bytes(b"cut")
    assert "is missing or has changed" in run(folder, "evaluate", checkpoint, status=1)


def optimizer_steps(out):
    path = find_checkpoint(out)[0] / "learner_group" / "learner" / "state.pkl"
    (optimizer,) = pickle.loads(path.read_bytes())["optimizer"].values()
    return int(optimizer["state"]["state"][0]["step"])


@pytest.mark.parametrize("way", WAYS)
def test_a_killed_run_resumes_and_ctrl_c_saves_and_leaves_nothing(folder, way):
    out = folder / "run"
    with started(folder, *ENDLESS, way, "checkpoints.every_s=0") as process:
        wait_for(lambda: len(list(out.glob("trial_*/checkpoint_*"))) >= 3)
        kill(process)
        process.wait()
    newest, _ = newest_by_trial(out)[0]
    half_written = shutil.copytree(newest, newest.with_name("checkpoint_999999"))
    (half_written / "algorithm_state.pkl").write_bytes(b"")
    before = iterations(out)[0]

    with started(folder, *ENDLESS, way, "--resume") as process:
        first = next(line for line in process.stdout if " steps/s" in line)
        assert int(first.partition("iteration")[2].split()[0]) == before[-1] + 1
        family = [process, *process.children(recursive=True)]
        assert is_on_loopback(family)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does it.
        assert "--resume to continue" in process.stdout.read()
        assert process.wait() == 130
        wait_for(lambda: not any(map(is_alive, family)), 20)
    after = iterations(out)[0]
    assert len(after) > len(before)
    assert after == list(range(1, len(after) + 1))
    assert find_checkpoint(out)[1]["history"][-1]["steps"] == 256 * len(after)
    assert optimizer_steps(out) >= 4 * len(after)


def is_on_loopback(processes):
    addresses = map(ipaddress.ip_address, hosts(processes))
    return all((getattr(own, "ipv4_mapped", None) or own).is_loopback for own in addresses)


def hosts(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                yield from (end.ip for end in (connection.laddr, connection.raddr) if end)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_bad_observation_on_a_worker_is_one_message(folder):
    changes = ["num_env_runners=1", "env_config.breaks_at=100"]
    assert "colour" in run(folder, *ENDLESS, *changes, status=1).splitlines()[-1]
    output = run(folder, "check", "game:Game", "--set", "env_config.breaks_at=100", status=1)
    assert "colour" in output.splitlines()[-1]


def test_a_request_that_cannot_be_met_is_explained(folder):
    assert "A trial needs" in run(
        folder, *ENDLESS, "num_gpus_per_env_runner=99", "num_env_runners=1", status=1
    )


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_named_and_keeps_earlier_checkpoints(build, tmp_path):
    settings = {"num_env_runners": 0, "train_batch_size": 128, "num_epochs": 1}
    experiment = from_data({"env": "RPG-v0", "config": settings})
    trial = Trial.for_plan(Plan(experiment, False, {"RPG-v0": Probe()}, [], {}))
    trial.trial_id = "own_0"
    trial = trial({})
    trial.train()
    earlier, later = (tmp_path / f"checkpoint_{number}" for number in (0, 1))
    earlier.mkdir(), later.mkdir()
    trial.save_checkpoint(str(earlier))
    (later / "algorithm_state.pkl").symlink_to("/dev/full")
    with pytest.raises(InputError, match="No space left"):
        trial.save_checkpoint(str(later))
    trial.stop()
    assert find_checkpoint(tmp_path)[0] == earlier
    assert not later.exists()


def test_check_and_video(folder):
    output = run(folder, "check", "RPG-v0", "--steps", "200")
    assert all(word in output for word in ("items", "rows, mean", "weights", "bytes", "fit its"))
    run(folder, "evaluate", "rpg_ppo", "--heuristic", "--episodes", "1", "--video", "play.gif")
    assert Image.open(folder / "play.gif").n_frames > 5
