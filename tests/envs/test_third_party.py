"""Environments that the project has no say in."""

import gymnasium as gym
from gymnasium.spaces import Text

from rllib_ext import configure, register_space
from tests.support import config_for, train_until_changed


def test_highway_env_as_a_table(build):
    config = config_for("rlmodule", "highway_env:highway-fast-v0", train_batch_size=32)
    algo = build(configure(config, tables={"": {"presence_column": 0}}))
    train_until_changed(algo)
    assert algo.get_module().network.layout.names == ("obs", "obs.#", "obs[]")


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
