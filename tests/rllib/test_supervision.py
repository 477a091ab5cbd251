"""A run that is not learning says so, saves nothing broken, and resumes where it was."""

import ipaddress
import os
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ext
from rllib_ext import compute_actions, configure, export
from rllib_ext.errors import DivergenceError, FormatError, InputError, NoProgressError, SettingError
from rllib_ext.rllib.new_stack.replay import Ring
from tests.support import (
    STACKS,
    Counting,
    Scripted,
    config_for,
    mean_return,
    slow,
    train_until_changed,
)

FLOATS = {"actions": Box(-1, 1, (1,))}


@pytest.mark.parametrize(
    ("stack", "algorithm", "workers"),
    [
        *((stack, "PPO", 0) for stack in STACKS),
        ("rlmodule", "PPO", 1),
        slow("modelv2", "PPO", 1),
        ("tf2", "PPO", 0),
        ("modelv2", "IMPALA", 0),
        *(("rlmodule", name, 0) for name in ("APPO", "DQN", "SAC")),
    ],
)
def test_diverged_weights_are_not_saved_or_played(build, tmp_path, stack, algorithm, workers):
    env_config = {} if algorithm == "DQN" else FLOATS
    algo = build(
        configure(config_for(stack, Scripted, algorithm, env_config, num_env_runners=workers))
    )
    algo.train()
    algo.save(good := str(tmp_path / "good"))
    if stack == "rlmodule":
        algo.learner_group.foreach_learner(
            lambda own: next(own.module["default_policy"].parameters()).data.fill_(np.nan) is None
        )
    elif stack == "modelv2":
        next(algo.get_policy().model.parameters()).data.fill_(np.nan)
    else:
        algo.get_policy().set_weights([own * np.nan for own in algo.get_policy().get_weights()])
    for attempt in (algo.train, lambda: algo.save(good)):
        with pytest.raises(DivergenceError, match=f"diverged.*last good checkpoint is {good}"):
            attempt()
    with pytest.raises(DivergenceError):
        compute_actions(algo, [[]])
    with pytest.raises(DivergenceError):
        export(algo, tmp_path / "policy.onnx")
    assert len(compute_actions(good, [[]])) == 1


class Slow(Counting):
    def reset(self, **kwargs):
        time.sleep(0 if self.steps else self.config.get("first_reset", 0))
        return super().reset(**kwargs)

    def step(self, action):
        time.sleep(self.config["step"])
        return super().step(action)


@pytest.mark.parametrize(
    ("stack", "algorithm"), [("rlmodule", "PPO"), ("modelv2", "PPO"), ("rlmodule", "IMPALA")]
)
@pytest.mark.slow
def test_an_environment_that_is_slower_than_the_timeout_just_trains(build, stack, algorithm):
    settings = {"num_env_runners": 1, "num_envs_per_env_runner": 2, "sample_timeout_s": 1}
    config = config_for(stack, Slow, algorithm, {"step": 0.035, "first_reset": 1.7}, **settings)
    algo = build(configure(config))
    result = algo.train()
    assert result["num_env_steps_sampled_lifetime"] >= 32 and mean_return(result) == 4
    assert algo.env_runner_group.num_remote_worker_restarts() == 0
    assert algo.config.sample_timeout_s == 1


@pytest.mark.slow
def test_an_environment_that_always_hangs_is_an_error(build, monkeypatch):
    monkeypatch.setattr("rllib_ext.rllib.supervisor._MOST_TRIES", 1)
    config = config_for(
        "rlmodule", Slow, env_config={"step": 600}, num_env_runners=1, sample_timeout_s=0.5
    )
    with pytest.raises(NoProgressError, match=r"longer than sample_timeout_s=0\.5"):
        build(configure(config)).train()


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.slow
def test_errors_on_a_worker_are_counted_with_the_first_traceback(build, stack):
    config = config_for(stack, Counting, env_config={"at": 30, "fault": "raise"}, num_env_runners=1)
    algo = build(configure(config))
    first, second = (algo.train()["errors"] for _ in range(2))
    assert (first["count"], second["count"]) == (2, 4)
    assert (
        "in step" in second["first_traceback"] and "simulator crashed" in second["first_traceback"]
    )


@pytest.mark.parametrize("stack", ["rlmodule", slow("modelv2")])
def test_appo_pauses_between_polls_of_its_workers(build, monkeypatch, stack):
    algo = build(configure(config_for(stack, Slow, "APPO", {"step": 0.02}, num_env_runners=1)))
    workers, polls = algo.env_runner_group._worker_manager, []
    plain = workers.fetch_ready_async_reqs

    def poll(*args, **kwargs):
        polls.append(time.monotonic())
        return plain(*args, **kwargs)

    monkeypatch.setattr(workers, "fetch_ready_async_reqs", poll)
    while len(polls) < 50:
        algo.train()
    assert np.median(np.diff(polls)) >= 0.005


class Buggy(RLlibCallback):
    def on_episode_end(self, **kwargs):
        raise KeyError("my callback's bug")


@pytest.mark.slow
def test_a_callback_that_always_raises_on_a_worker_is_an_error(build):
    config = config_for("rlmodule", Counting, num_env_runners=1).callbacks(Buggy)
    with pytest.raises(InputError, match=r"(?s)keeps failing.*my callback's bug"):
        build(configure(config)).train()


class FailsInThread(torch.nn.Module):
    width = 1

    def __init__(self, field, weights):
        super().__init__()

    def forward(self, ops, column):
        if type(threading.current_thread()).__module__.startswith("ray.rllib"):
            raise MemoryError("my learner's bug")
        return column


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("stack", "algorithm"), [("rlmodule", "APPO"), ("rlmodule", "IMPALA"), ("modelv2", "APPO")]
)
def test_an_error_in_a_learner_thread_is_raised(build, stack, algorithm):
    algo = build(configure(config_for(stack, Counting, algorithm), encoders={"": FailsInThread}))
    with pytest.raises((MemoryError, ValueError), match="my learner's bug"):
        train_until_changed(algo)


def open_to_others():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    pids = {process.pid for process in family}
    listening = [
        own.laddr for own in psutil.net_connections() if own.status == "LISTEN" and own.pid in pids
    ]
    assert listening
    addresses = [(ipaddress.ip_address(own.ip), own.port) for own in listening]
    return [
        own for own in addresses if not (getattr(own[0], "ipv4_mapped", None) or own[0]).is_loopback
    ]


@pytest.mark.parametrize(
    ("algorithm", "learners"), [("PPO", 2), ("APPO", 1), ("IMPALA", 1), ("DQN", 1), ("SAC", 1)]
)
@pytest.mark.slow
def test_every_algorithm_listens_on_loopback_alone(build, algorithm, learners):
    algo = build(configure(config_for("rlmodule", Counting, algorithm, num_learners=learners)))
    train_until_changed(algo)
    assert open_to_others() == []


SCRIPT = """
import sys, ray, rllib_ext
from ray._private import node
from ray.rllib.algorithms.ppo import PPOConfig
node.Node.start_api_server = None  # Only a plain `ray.init()` calls it.
config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
stages = [{"until": {"training_iteration": 5}}, {}]
config = rllib_ext.configure(config.training(train_batch_size=128, num_epochs=1), curriculum=stages)
if sys.argv[1] == "build":
    config.build_algo().train()
else:
    run = ray.tune.RunConfig(stop={"training_iteration": 1}, storage_path=sys.argv[2])
    [result] = ray.tune.Tuner("PPO", param_space=config, run_config=run).fit()
    assert result.metrics["curriculum"]["stage"] == 1  # So the trial has its supervisor.
assert ray.util.get_node_ip_address() == "127.0.0.1"
rllib_ext.start_local_ray()
"""


@pytest.mark.parametrize("how", ["build", "tune"])
def test_a_configured_algorithm_starts_the_loopback_ray(tmp_path, how):
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_ADD", "RAY_ENABLE"))}
    variables |= {"HOME": str(tmp_path), "RLLIB_TEST_NO_TF_IMPORT": "1"}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, how, tmp_path], env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_running_ray_is_kept_unless_other_options_are_asked_for(local_ray):
    rllib_ext.start_local_ray()
    rllib_ext.start_local_ray(num_cpus=8)
    with pytest.raises(SettingError, match="another num_cpus"):
        rllib_ext.start_local_ray(num_cpus=3)


def learned(result):
    info = result.get("learners") or {
        "default_policy": result["info"]["learner"]["default_policy"]["learner_stats"]
    }
    names = (
        "alpha_value",
        "curr_kl_coeff",
        "cur_kl_coeff",
        "cur_lr",
        "curr_entropy_coeff",
        "entropy_coeff",
    )
    found = {name: float(value) for name, value in info["default_policy"].items() if name in names}
    return found | {"stored": result.get("replay_buffer", {}).get("num_env_steps_stored", 0)}


FALLING = [[0, 1e-2], [400, 1e-5]]


@pytest.mark.parametrize(
    ("stack", "algorithm", "settings"),
    [
        ("rlmodule", "PPO", {"lr": 1e-9, "entropy_coeff": FALLING}),
        (
            "modelv2",
            "PPO",
            {"lr_schedule": FALLING, "entropy_coeff_schedule": FALLING, "kl_target": 9},
        ),
        ("tf2", "PPO", {"lr_schedule": FALLING, "entropy_coeff_schedule": FALLING, "kl_target": 9}),
        ("rlmodule", "SAC", {"alpha_lr": 0.1, "store_buffer_in_checkpoints": True}),
    ],
)
def test_a_restored_algorithm_goes_on_as_the_saved_one_does(
    build, tmp_path, stack, algorithm, settings
):
    algo = build(configure(config_for(stack, Scripted, algorithm, FLOATS, **settings)))
    for _ in range(12 if algorithm == "SAC" else 4):
        algo.train()
    saved = algo.save(str(tmp_path / "saved"))
    assert learned(build(tmp_path / "saved").train()) == pytest.approx(
        learned(algo.train()), rel=0.05
    )
    np.testing.assert_equal(compute_actions(saved, [[]]), compute_actions(saved.checkpoint, [[]]))


@pytest.mark.parametrize("capacity", [30, 50, 500])
def test_a_stored_replay_ring_gives_the_same_steps_at_any_capacity(build, capacity):
    runner, ring = (
        build(configure(config_for("rlmodule", Scripted, "DQN"))).env_runner,
        Ring(50, 0.6),
    )
    for _ in range(9):
        ring.add(runner.sample(num_timesteps=8))
    ring.prioritize(np.arange(50), np.arange(1.0, 51))
    (again := Ring(capacity, 0.6)).set_state(ring.get_state())

    def newest(own):
        places = np.arange(own.added - 30, own.added) % own.capacity
        return own.batch(places, np.full(30, 3), 0.9, 0.0), own._priorities.flat[places].round(9)

    np.testing.assert_equal(newest(again), newest(ring))


def units(low=-1, **more):
    return Dict(
        a=Box(-1, 1, (2,)), b=Box(-1, 1, (2,)), units=Sequence(Dict(at=Box(low, 1, (2,)), **more))
    )


MANY = [2] * 20


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        (
            {"attention_layers": 1},
            {"attention_layers": 1, "attention_heads": 4},
            "'attention_heads' was 2, and is 4",
        ),
        (
            {"relative": {"units.at": "a"}},
            {"relative": {"units.at": "b"}},
            r"'relative' of obs.units\[\].at was obs.a",
        ),
        (
            {"observations": units(hp=Box(-1, 1))},
            {"observations": units(mana=Box(-1, 1))},
            r"obs.units\[\].hp was",
        ),
        (
            {"observations": units(k=Discrete(3))},
            {"observations": units(k=Discrete(3, start=1))},
            r"obs.units\[\].k was",
        ),
        (
            {"actions": MultiDiscrete([*MANY, 2, 3])},
            {"actions": MultiDiscrete([*MANY, 3, 2])},
            "actions: action was",
        ),
    ],
)
def test_weights_that_mean_something_else_are_refused_by_name(
    build, tmp_path, stack, before, after, named
):
    def algo(given):
        spaces = {"observations": units()} | {
            k: v for k, v in given.items() if k in ("observations", "actions")
        }
        options = {key: value for key, value in given.items() if key not in spaces}
        return build(configure(config_for(stack, Scripted, env_config=spaces), **options))

    algo(before).save(str(tmp_path / "saved"))
    with pytest.raises(FormatError, match=named):
        algo(after).restore(str(tmp_path / "saved"))
