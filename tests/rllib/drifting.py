"""Compares the running statistics of two ways of learning, which sample different rows."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence

from rllib_ext import configure
from rllib_ext.models.encoder.statistics import Row
from tests.rllib.test_units import statistics
from tests.support import config_for


class Drifting(gym.Env):
    """Its numbers lie near 0, where blank rows would pass for data, and rise as it is played."""

    number = Box(-np.inf, np.inf, (1,))
    observation_space, action_space = Dict(own=number, others=Sequence(number)), Discrete(2)

    def __init__(self, config):
        self.steps = 0

    def observe(self):
        own, *others = self.np_random.normal(4 + self.steps / 256, 1, (5, 1)).astype(np.float32)
        return {"own": own, "others": others[: self.np_random.integers(5)]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(action), self.steps % 9 == 0, False, {}


def learned_statistics(build, stack, model, **settings):
    sizes = {"train_batch_size": 256, "minibatch_size": 128}
    algo = build(configure(config_for(stack, Drifting, model=model, **sizes | settings)))
    for _ in range(3):
        algo.train()
    return np.concatenate(statistics(algo), axis=1)


def assert_alike(found, expected):
    # Three batches have the mean 5.5, and the deviation 1.32 with their drift.
    for table in (found, expected):
        np.testing.assert_allclose(table[Row.CENTRE], [5.5, 5.5], atol=0.2)
        np.testing.assert_allclose(table[Row.SPREAD], [1.32, 1.32], rtol=0.12)
    np.testing.assert_allclose(found, expected, atol=0.15)
