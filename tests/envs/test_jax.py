import dataclasses
import subprocess
import sys

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from ray.rllib.env.env_context import EnvContext

from rllib_ext import configure
from rllib_ext.envs import JaxToTorch, jax_to_torch, torch_to_jax
from rllib_ext.errors import SettingError
from rllib_ext.rllib.environments import make_env
from tests.support import config_for, mean_return, train_until_changed

NAMES = [
    "phys2d/CartPole-v1",
    "phys2d/Pendulum-v0",
    "tabular/Blackjack-v0",
    "gymnax:CartPole-v1",
    "gymnax:Breakout-MinAtar",
    "gymnax:Pendulum-v1",
    "jumanji:Knapsack-v1",
    "jumanji:TSP-v1",
    "jumanji:Snake-v1",
    "jumanji:Tetris-v0",
]


def make(name, copies=4, **config):
    return make_env(name, EnvContext(config, 0), copies)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_each_suite_trains_by_name_and_compiles_once(build, name):
    algo = build(configure(config_for("rlmodule", name, num_envs_per_env_runner=4)))
    train_until_changed(algo)
    assert algo.env_runner.sample(num_episodes=6)
    assert algo.env_runner.env.envs[0]._step._cache_size() == 1


@pytest.mark.slow
def test_modelv2_and_seeds_that_differ_between_workers(build):
    config = config_for(
        "modelv2", "gymnax:CartPole-v1", num_envs_per_env_runner=2, num_env_runners=2
    )
    algo = build(configure(config))
    firsts = algo.env_runner_group.foreach_env_runner(
        lambda w: w.sample()["default_policy"]["obs"][0, 0], local_env_runner=False
    )
    assert firsts[0] != firsts[1]
    assert mean_return(train_until_changed(algo)) > 5


def test_an_episode_ends_on_its_own_last_observation_then_resets():
    env = make("gymnax:Pendulum-v1", params={"max_steps_in_episode": 3})
    first, _ = env.reset(seed=1)
    steps = [env.step(np.zeros((4, 1), np.float32)) for _ in range(5)]
    assert [bool(step[3].all()) for step in steps] == [False, False, True, False, False]
    assert not any(step[2].any() for step in steps) and not steps[3][1].any()
    assert np.abs(steps[2][0] - steps[1][0]).max() < 1 and not np.allclose(steps[3][0], first)
    np.testing.assert_array_equal(env.reset(seed=1)[0], first)


def test_mistakes_are_named():
    with pytest.raises(SettingError, match="Did you mean 'Knapsack-v1'"):
        make("jumanji:Knapsak-v1")
    with pytest.raises(SettingError, match="does not fit"):
        make("jumanji:Knapsack-v1", colour=1)
    code = (
        "import sys; sys.modules['jax'] = None; from rllib_ext import envs; "
        "envs.make_batched('gymnax:A', {}, 1)"
    )
    assert (
        "the `jax` extra"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pair:
    left: object
    right: object


def test_conversion_is_nested_and_copies_nothing():
    array = jnp.arange(64.0)
    value = {
        7: [{"x": array}, {"x": array[:3]}],
        "a note": "text",
        "pair": Pair(np.float32(2), None),
        "none": (),
    }
    converted = jax_to_torch(value)
    assert list(converted) == list(value) and converted["a note"] == "text"
    assert converted[7][0]["x"].data_ptr() == array.unsafe_buffer_pointer()
    assert (
        torch.equal(converted["pair"].left, torch.tensor(2.0)) and converted["pair"].right is None
    )
    back = torch_to_jax(converted)
    assert back[7][0]["x"].unsafe_buffer_pointer() == array.unsafe_buffer_pointer()
    assert torch_to_jax(torch.ones(2, 3, requires_grad=True).T[::2]).shape == (2, 2)
    assert jax_to_torch(array, "meta").device.type == "meta"


def test_jax_to_torch_for_one_and_for_many():
    class Drawn(gym.Wrapper):
        def render(self):
            return jnp.zeros((2, 2, 3), jnp.uint8)

    env = JaxToTorch(Drawn(gym.make("phys2d/CartPole-v1", disable_env_checker=True)))
    assert isinstance(env.reset(seed=0)[0], torch.Tensor)
    assert list(map(type, env.step(torch.tensor(1)))) == [torch.Tensor, float, bool, bool, dict]
    assert isinstance(env.render(), np.ndarray)
    many = JaxToTorch(gym.make_vec("phys2d/CartPole-v1", 3))
    many.reset(seed=0)
    assert [tuple(part.shape) for part in many.step(torch.ones(3, dtype=torch.int32))[:4]] == [
        (3, 4),
        (3,),
        (3,),
        (3,),
    ]
