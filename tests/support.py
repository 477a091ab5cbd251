"""Configs and environments that many tests share."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from tests.spaces import member, players_space

CONFIGS = {
    "PPO": PPOConfig,
    "APPO": APPOConfig,
    "IMPALA": IMPALAConfig,
    "DQN": DQNConfig,
    "SAC": SACConfig,
}
STACKS = ["modelv2", "rlmodule"]


def slow(*values):
    """A case that only `scripts/test -m slow` runs, since a quicker one covers its subject."""
    return pytest.param(*values, marks=pytest.mark.slow)


def config_for(stack, env, algorithm="PPO", env_config=None, model=None, **settings):
    """A small, seeded config. `stack` is "rlmodule", "modelv2", or "tf2" or "tf" on the latter."""
    new = stack == "rlmodule"
    config = CONFIGS[algorithm]().api_stack(new, new).environment(env, env_config=env_config or {})
    config.framework(stack if stack.startswith("tf") else "torch")
    config.env_runners(num_env_runners=0).debugging(seed=0, log_level="ERROR", log_sys_usage=False)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    model = {"fcnet_hiddens": [32], **(model or {})}
    config.rl_module(model_config=model) if new else config.training(model=model)
    small = {
        "PPO": {"train_batch_size": 64, "minibatch_size": 32, "num_epochs": 2},
        "APPO": {
            "train_batch_size": 32,
            "rollout_fragment_length": 16,
            "num_gpus": 0,
            "num_learners": 0,
        },
        "DQN": {"num_steps_sampled_before_learning_starts": 8, "rollout_fragment_length": 8},
    }
    small["IMPALA"], small["SAC"] = (
        small["APPO"],
        small["DQN"] | {"_train_batch_size_per_learner": 32},
    )
    for name, value in (small[algorithm] | settings).items():
        assert hasattr(config, name), name
        setattr(config, name, value)
    return config


def mean_return(result):
    return result.get("env_runners", {}).get("episode_return_mean", np.nan)


def weights_of(algo, policy_id=None):
    """A flat copy."""
    policy_id = policy_id or "default_policy"
    if algo.config.enable_rl_module_and_learner:
        weights = algo.learner_group.get_weights()[policy_id]
    else:
        weights = algo.get_policy(policy_id).get_weights()
    values = weights.values() if isinstance(weights, dict) else weights
    return np.concatenate([np.ravel(value) for value in values])


def train_until_changed(algo, policy_id=None):
    """APPO and IMPALA learn in the background, so one iteration may not do."""
    before = weights_of(algo, policy_id)
    for _ in range(200):
        result = algo.train()
        after = weights_of(algo, policy_id)
        assert np.isfinite(after).all()
        if not np.array_equal(before, after):
            return result
    raise AssertionError("The weights never changed.")


class Scripted(gym.Env):
    """Deterministic. Episodes of 5 and 7 steps take turns; the former end, the latter are cut off.

    Observations depend on the step, and rewards on the action, which must be in its space.
    """

    def __init__(self, config):
        self.observation_space = config.get("observations") or players_space()
        self.action_space = config.get("actions") or Discrete(3)
        self.episodes, self.taken = 0, []

    def reset(self, *, seed=None, options=None):
        self.episodes += seed is None or not self.episodes
        self.time = 0
        return self.observe(), {"time": 0}

    def observe(self):
        return member(self.observation_space, np.random.default_rng([self.episodes % 2, self.time]))

    def step(self, action):
        assert self.action_space.contains(action), action
        self.taken.append(action)
        self.time += 1
        flat = gym.spaces.flatten(self.action_space, action)
        reward = float(flat @ np.arange(1, len(flat) + 1)) - self.time / 2
        is_short = self.episodes % 2 == 0
        return (
            self.observe(),
            reward,
            is_short and self.time == 5,
            self.time == 7,
            {"time": self.time},
        )


class Counting(gym.Env):
    """Refills one array and one dict.

    `config["at"]` is the step at which `config["fault"]` comes.
    """

    observation_space = Box(0, 100, (1,))
    action_space = Discrete(2)

    def __init__(self, config):
        self.config, self.array, self.info, self.steps = config, np.zeros(1, np.float32), {}, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.array[0] = self.info["time"] = 0
        return self.array, self.info

    def step(self, action):
        self.array += 1
        self.steps += 1
        self.info["time"] += 1
        fault = self.config.get("fault") if self.steps == self.config.get("at") else None
        if fault == "raise":
            raise RuntimeError("The simulator crashed.")
        observation = [np.nan] if fault == "observation" else self.array
        return (
            observation,
            np.nan if fault == "reward" else 1,
            False,
            bool(self.array[0] == 4),
            self.info,
        )
