"""Training with default settings, for the benchmarks that measure how soon it learns."""

import time

import numpy as np

from rllib_ext import default_config

SEEDS = range(3)
#: A return is the mean of at least so many training episodes.
RECENT = 32


def train(
    env, seed, gamma=0.99, env_config=None, target=np.inf, steps=np.inf, seconds=np.inf, **options
):
    """Until any limit. Gives the algorithm, and each iteration's seconds, steps and result."""
    config = default_config(env, env_config=env_config, **options)
    algo = config.training(gamma=gamma).debugging(seed=seed).build_algo()
    started, history = time.perf_counter(), []
    while True:
        result = algo.train()
        spent, made = time.perf_counter() - started, result["num_env_steps_sampled_lifetime"]
        history.append((spent, made, result))
        is_full = result["env_runners"].get("num_episodes_lifetime", 0) >= RECENT
        if (is_full and mean_return(result) >= target) or made >= steps or spent >= seconds:
            return algo, history


def mean_return(result):
    return result["env_runners"].get("episode_return_mean", np.nan)


def trainer(env, env_config, **options):
    """A function that trains for one iteration, and gives its steps."""
    algo, steps = default_config(env, env_config=env_config, **options).build_algo(), [0]

    def train_once():
        steps.append(algo.train()["num_env_steps_sampled_lifetime"])
        return steps[-1] - steps[-2]

    return train_once
