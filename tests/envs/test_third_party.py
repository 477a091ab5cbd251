"""Environments that the project has no say in."""

import os
import subprocess
import sys

import gymnasium as gym
import pettingzoo
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.tune import register_env

from rllib_ext import configure, register_space
from tests.support import STACKS, config_for, mean_return, train_until_changed


def test_highway_env_as_a_table(build):
    config = config_for("rlmodule", "highway_env:highway-fast-v0", train_batch_size=32)
    algo = build(configure(config, tables={"": {"presence_column": 0}}))
    train_until_changed(algo)
    assert algo.get_module().network.layout.names == ("obs", "obs.#", "obs[]")


@pytest.mark.slow
def test_minigrid_with_its_image_and_its_mission(build):
    from minigrid.core.mission import MissionSpace

    register_space(MissionSpace, lambda space: Text(80, charset="abcdefghijklmnopqrstuvwxyz "), str)
    assert "MiniGrid-Fetch-5x5-N2-v0" in gym.registry
    algo = build(
        configure(
            config_for("modelv2", "MiniGrid-Fetch-5x5-N2-v0", num_env_runners=1).environment(
                "minigrid:MiniGrid-Fetch-5x5-N2-v0"
            )
        )
    )
    train_until_changed(algo)
    assert algo.get_policy().model.network.described[("image",)].startswith("Image")


def test_jumanjis_own_gymnasium_wrapper(build):
    import jumanji.wrappers

    register_env(
        "wrapped_2048", lambda _: jumanji.wrappers.JumanjiToGymWrapper(jumanji.make("Game2048-v1"))
    )
    train_until_changed(build(configure(config_for("rlmodule", "wrapped_2048"))))


def test_wrappers_around_a_jax_environment_apply(build):
    def make(config):
        env = gym.make("phys2d/CartPole-v1", disable_env_checker=True)
        env = gym.wrappers.TransformReward(env, lambda _: 100.0) if config["pays"] else env
        return gym.wrappers.TimeLimit(env, 3)

    register_env("wrapped_pole", make)
    for pays, expected in ((True, 300), (False, 3)):
        algo = build(configure(config_for("rlmodule", "wrapped_pole", env_config={"pays": pays})))
        assert mean_return(algo.train()) == expected


def test_jax_is_kept_off_the_gpu_though_rllib_has_loaded_it():
    code = (
        "import jax, rllib_ext.envs as envs; envs.make_batched('gymnax:CartPole-v1', {}, 2);"
        "assert jax.config.jax_platforms == 'cpu'"
    )
    variables = {key: value for key, value in os.environ.items() if key != "JAX_PLATFORMS"}
    subprocess.run([sys.executable, "-c", code], env=variables, check=True)


class Swarm(pettingzoo.ParallelEnv):
    """It has neither `possible_agents` nor `metadata`. One more ant comes with each step."""

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = ["ant0"]
        return {"ant0": [0.0]}, {}

    def step(self, actions):
        seen = [*self.agents, f"ant{len(self.agents)}"]
        self.agents = seen if len(seen) < 4 else []
        return tuple(
            dict.fromkeys(seen, value) for value in ([0.0], 1.0, not self.agents, False, {})
        )


class Pets(MultiAgentEnv):
    observation_space = Dict(cat=Box(0, 1, (2,)), dog=Box(0, 1, (3,)))
    action_space = Dict(cat=Discrete(2), dog=Discrete(3))

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, actions):
        assert self.action_space.contains(actions)
        return self.observation_space.sample(), {"cat": 1, "dog": 1}, {"__all__": True}, {}, {}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    ("env", "expected"),
    [(Swarm, 6), (Pets, 2), ("classic/tictactoe-v3", 0), ("pettingzoo:classic/rps-v2", 0)],
)
def test_each_way_to_declare_many_agents(build, stack, env, expected):
    config = config_for(stack, env).multi_agent(
        policies={"cat", "dog"},
        policy_mapping_fn=lambda agent, *_, **__: "cat" if agent == "cat" else "dog",
    )
    assert mean_return(build(configure(config)).train()) == expected
