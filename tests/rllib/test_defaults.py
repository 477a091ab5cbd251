"""`default_config`, and the settings that an experiment leaves unset."""

import os
import socket
import time
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_ext import configure, default_config, evaluate
from rllib_ext.envs.tasks import ROUNDS, Homing, KeyHolder
from rllib_ext.errors import SettingError
from rllib_ext.experiments.building import first_config, make_config
from rllib_ext.experiments.experiment import from_data
from rllib_ext.rllib import probing
from rllib_ext.rllib.chosen import choices_of
from rllib_ext.rllib.probing import Probe
from tests.models import own
from tests.support import mean_return, slow, train_until_changed, weights_of


class Walk(gym.Env):
    observation_space, action_space = Box(0, 1e6, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros(1, np.float32)
        return self.place, {}

    def step(self, action):
        self.place += 1 + action
        return self.place, float(action), bool(self.place[0] > 40), False, {}


class Waiting(Walk):
    def step(self, action):
        time.sleep(0.035)
        return super().step(action)


class HoldsPort(Walk):
    def __init__(self, port):
        self.socket = socket.create_server(("127.0.0.1", port))

    def close(self):
        self.socket.close()


class OneSimulator(Walk):
    place = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self.place[:] = 0
        return self.place, {}


class SharesRandom(Walk):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        self.place += np.random.random()
        return super().step(action)


class Unseeded(Walk):
    def step(self, action):
        self.place += np.random.default_rng().random()
        return super().step(action)


def earned_after(algo, steps, wanted):
    while (result := algo.train())["num_env_steps_sampled_lifetime"] < steps:
        if mean_return(result) > wanted:
            break
    return mean_return(result)


def as_own_modelv2(config):
    config.api_stack(False, False).training(model={"custom_model": own.Encoding})


@pytest.mark.parametrize(
    ("env", "algorithm", "change"),
    [
        (KeyHolder, "PPO", None),
        (Homing, "PPO", None),
        (KeyHolder, "DQN", None),
        (Homing, "SAC", None),
        (KeyHolder, "APPO", None),
        (KeyHolder, "IMPALA", None),
        (KeyHolder, "PPO", lambda config: config.api_stack(False, False)),
        slow(KeyHolder, "PPO", lambda config: config.api_stack(False, False).framework("tf2")),
        slow(KeyHolder, "PPO", as_own_modelv2),
        (
            KeyHolder,
            "PPO",
            lambda config: config.rl_module(rl_module_spec=RLModuleSpec(own.Module)),
        ),
    ],
)
def test_it_learns_with_no_settings(build, env, algorithm, change):
    config = default_config(env, algorithm).debugging(seed=0)
    config.training(gamma=0 if env is Homing else 0.99)
    assert type(config).__name__ == f"{algorithm}Config"
    if change:
        change(config)
    assert earned_after(build(config), 150_000, 0.85 * ROUNDS) > 0.85 * ROUNDS


def test_many_agents_share_a_policy_until_they_are_given_others(build):
    config = default_config("TeamRPG-v0").env_runners(num_env_runners=0, num_envs_per_env_runner=2)
    assert set(config.policies) == {"shared"}
    config.training(train_batch_size=64).multi_agent(
        policies={"blue", "red"}, policy_mapping_fn=lambda agent, *_, **__: agent.split("_")[0]
    )
    train_until_changed(build(configure(config, heuristics={"red": "random"})), "blue")


def test_a_seeded_run_repeats(build):
    weights = []
    for _ in range(2):
        algo = build(default_config("CartPole-v1").debugging(seed=3))
        algo.train(), algo.train()
        weights.append(weights_of(algo))
    np.testing.assert_array_equal(*weights)


def test_a_timing_near_a_border_keeps_its_class(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = PPOConfig().environment(Walk)
    paces = [probing._steady(seconds, config) for seconds in (3.9e-4, 4.1e-4, 1e-5, 0.035)]
    assert paces == ["brisk", "brisk", "quick", "slow"]


def test_later_changes_hold(build):
    config = default_config(Walk).training(train_batch_size_per_learner=64, lr=1e-4, kl_target=0.02)
    algo = build(config.rl_module(model_config={"fcnet_hiddens": [8]}))
    assert algo.train()["num_env_steps_sampled_lifetime"] == 64
    assert (algo.config.lr, algo.config.minibatch_size, algo.config.kl_coeff) == (1e-4, 64, 0.2)
    assert algo.config.model_config["fcnet_hiddens"] == [8]
    assert algo.config.model_config["fcnet_activation"] == "relu"

    config = default_config(Walk).training(lr=3e-3, model={"fcnet_activation": "tanh"})
    algo = build(config.api_stack(False, False))
    assert (algo.config.lr, algo.config.lr_schedule) == (3e-3, None)
    assert algo.get_policy().config["model"]["fcnet_activation"] == "tanh"


def test_configure_chooses_nothing():
    config = configure(PPOConfig().environment(Walk))
    assert (config.lr, config.num_epochs, config.num_env_runners) == (5e-5, 30, 2)


def test_a_file_keeps_what_it_sets_even_at_rllibs_default():
    given = {"lr": 5e-5, "sgd_minibatch_size": 4096, "model": {"fcnet_activation": "tanh"}}
    config = first_config(from_data({"env": "RPG-v0", "config": given, "options": {"width": 32}}))
    assert (config.lr, config.minibatch_size) == (5e-5, 4096)
    assert config.train_batch_size >= 4096
    assert config.model_config["fcnet_activation"] == "tanh"
    assert config.model_config["fcnet_use_layernorm"]
    assert config._rl_module_spec.model_config["entity"]["width"] == 32


@pytest.mark.parametrize("seed", range(60))
def test_the_chosen_settings_fit_any_machine_and_any_that_are_given(seed):
    rng = np.random.default_rng(seed)

    def one(*values):
        return values[rng.integers(len(values))]

    probe = Probe(one(*probing.PACES), one(False, True), one(None, None, 1), agents=one(1, 3, 500))
    probe = replace(probe, cores=one(1, 2, 7, 96), most_workers=one(0, 6, 200))
    run = one("PPO", "PPO", "APPO", "IMPALA", "DQN", "SAC")
    settings = {
        "num_env_runners": one(0, 3, 40),
        "num_envs_per_env_runner": one(1, 5, 1024),
        **one({"train_batch_size": one(48, 50_000)}, {"rollout_fragment_length": one(1, 200)}),
    }
    given = {name: value for name, value in settings.items() if rng.random() < 0.4}
    if run not in ("DQN", "SAC"):
        given["enable_rl_module_and_learner"] = one(False, True)
    data = {"env": "CartPole-v1", "run": run, "config": given}
    config = make_config(from_data(data), False, probe)  # It validates.
    assert {name: getattr(config, name) for name in given} == given
    if "num_env_runners" not in given:
        assert config.num_env_runners <= (0 if probe.most_copies else probe.most_workers)
        assert 1 + config.num_env_runners * config.num_cpus_per_env_runner <= probe.cores


def test_a_gpu_serves_large_observations():
    experiment, machine = (
        from_data({"env": "CartPole-v1"}),
        Probe(cores=16, gpus=1, most_workers=99),
    )
    small, large = (
        make_config(experiment, False, replace(machine, is_large=own)) for own in (0, 1)
    )
    assert (small.num_gpus_per_learner, small.num_env_runners) == (0, 0)
    assert (large.num_gpus_per_learner, large.num_env_runners) == (1, 15)


@pytest.mark.parametrize(("cores", "workers"), [(1, 0), (2, 2), (4, 4), (64, 8)])
def test_workers_share_a_brisk_environments_copies_and_leave_its_batch(cores, workers):
    experiment, machine = from_data({"env": "CartPole-v1"}), Probe(cores=cores, most_workers=99)
    alone, shared = (
        make_config(experiment, False, replace(machine, pace=own)) for own in ("quick", "brisk")
    )
    assert (alone.num_env_runners, shared.num_env_runners) == (0, workers)
    assert max(workers, 1) * shared.num_envs_per_env_runner == alone.num_envs_per_env_runner
    for name in ("train_batch_size", "minibatch_size", "num_epochs", "lr"):
        assert getattr(shared, name) == getattr(alone, name)


def test_a_slow_environment_gets_workers_and_small_batches(local_ray):
    config = default_config(Waiting)
    probe = choices_of(config)["probe"]
    assert (probe["pace"], probe["waits"]) == ("slow", True)
    assert config.num_env_runners >= min(4, probe["most_workers"])
    assert config.train_batch_size / config.num_env_runners * 0.035 < 5


def test_an_environment_that_cannot_be_copied_is_not(build):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for env, env_config in ((HoldsPort, {"port": port}), (OneSimulator, {})):
        config = default_config(env, env_config=env_config)
        assert (config.num_env_runners, config.num_envs_per_env_runner) == (0, 1)
        assert evaluate("random", env, env_config=env_config, episodes=9)["episode_len_mean"] > 20
        assert 10 < mean_return(build(config).train()) < 18


class Once(Walk):
    made_in = None

    def __init__(self):
        assert Once.made_in != os.getpid(), "The engine is loaded already."
        Once.made_in = os.getpid()


def test_one_that_a_process_makes_only_once_gets_a_worker(build):
    assert 10 < mean_return(build(default_config(Once)).train()) < 18


@pytest.mark.parametrize("env", [Walk, SharesRandom, Unseeded])
def test_others_are(env):
    assert default_config(env).num_envs_per_env_runner > 1


def test_a_vector_environment_keeps_its_own_copies(build):
    algo = build(default_config(lambda: gym.vector.SyncVectorEnv([Walk] * 3)))
    algo.train()
    assert algo.config.num_envs_per_env_runner == 3
    assert evaluate(algo, episodes=5)["episodes"] == 5


@pytest.mark.parametrize(
    ("arguments", "options", "match"),
    [(("CartPol-v1",), {}, "CartPole"), ((Walk, "A2C"), {}, "A2C"), ((Walk,), {"lr": 1}, "'lr'")],
)
def test_mistakes_are_named(arguments, options, match):
    with pytest.raises(SettingError, match=match):
        default_config(*arguments, **options)
