"""A curriculum whose stages end on a custom metric, which a callback takes from the last info."""

import gymnasium as gym
from gymnasium.spaces import Box, Discrete
from ray.rllib.callbacks.callbacks import RLlibCallback

import rllib_ext


class Corridor(gym.Env):
    """Only the exit pays, and a random walk seldom finds it at the end of a long corridor."""

    observation_space, action_space = Box(-100, 100, ()), Discrete(2)

    def __init__(self, length=20):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.way, self.steps = self.np_random.choice([-1, 1]) * self.length, 0
        return self.way, {}

    def step(self, action):
        self.way, self.steps = self.way - (2 * action - 1), self.steps + 1
        is_out, is_late = self.way == 0, self.steps == self.length + 4
        return self.way, float(is_out), is_out, is_late, {"is_out": is_out}


class CountEscapes(RLlibCallback):
    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        metrics_logger.log_value("escapes", float(episode.get_infos(-1)["is_out"]), window=100)


stages = [
    {"env_config": {"length": 2}, "until": {"env_runners/escapes": 0.9}},
    {"env_config": {"length": 8}, "until": {"env_runners/escapes": 0.9}},
    {},  # The real problem.
]
config = rllib_ext.default_config(Corridor, curriculum=stages).callbacks(CountEscapes)
algo = config.debugging(seed=0).build_algo()
for _ in range(10):
    result = algo.train()
    stage, escapes = result["curriculum"]["stage"], result["env_runners"]["escapes"]
    print(f"Stage {stage}: {escapes:.0%} get out.")

# `evaluate` plays the last stage, and reports the numbers in `info` with no callback.
score = rllib_ext.evaluate(algo)["info"]["is_out"]["final_mean"]
print(f"{score:.0%} get out of the long corridor.")
algo.stop()
