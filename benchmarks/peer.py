"""Stable-Baselines3, as a skilled user would run it. It needs `pip install stable-baselines3`.

The relic tasks get padded observations and a masked DeepSets extractor written by hand. The
Gymnasium tasks get the settings that RL Baselines3 Zoo tuned for each.
"""

import time

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from .default_runs import RECENT
from .relic import ITEM_KINDS, SIZES, PaddedRelic


def falling(start: float):
    return lambda remaining: start * remaining


# task: (environments, most steps, PPO's settings)
ZOO = {
    "CartPole-v1": (
        8,
        100_000,
        {
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": falling(1e-3),
            "clip_range": falling(0.2),
        },
    ),
    "Acrobot-v1": (16, 1_000_000, {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}),
    "Pendulum-v1": (
        4,
        200_000,
        {
            "n_steps": 1024,
            "gamma": 0.9,
            "learning_rate": 1e-3,
            "use_sde": True,
            "sde_sample_freq": 4,
        },
    ),
}


class DeepSets(BaseFeaturesExtractor):
    def __init__(self, space, size: str):
        super().__init__(space, 65)
        self.players, self.items, _ = SIZES[size]
        self.rows = nn.Sequential(
            nn.Linear(12 + ITEM_KINDS, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
        )

    def forward(self, flat):
        table = flat.view(len(flat), self.players, -1)
        present = table[..., :1]
        counts = table[..., 13:].unflatten(2, (self.items, ITEM_KINDS)).sum(2).log1p()
        rows = self.rows(torch.cat([table[..., 1:13], counts], 2)) * present
        number = present.sum(1)
        return torch.cat([rows.amax(1), rows.sum(1) / number.clamp(min=1), number.log1p()], 1)


class Until(BaseCallback):
    def __init__(self, target=np.inf, seconds=np.inf):
        super().__init__()
        self.target, self.deadline = target, time.perf_counter() + seconds

    def _on_step(self):
        returns = recent_returns(self.model)
        is_solved = len(returns) == RECENT and np.mean(returns) >= self.target
        return not is_solved and time.perf_counter() < self.deadline


def recent_returns(model):
    return [episode["r"] for episode in model.ep_info_buffer][-RECENT:]


def on_relic(size: str, scenes: int, seed: int, **settings) -> PPO:
    env = make_vec_env(lambda: PaddedRelic({"size": size, "scenes": scenes}), 64, seed=seed)
    network = {
        "features_extractor_class": DeepSets,
        "features_extractor_kwargs": {"size": size},
        "net_arch": [256, 256],
    }
    return PPO("MlpPolicy", env, n_steps=64, batch_size=512, n_epochs=4, policy_kwargs=network,
               seed=seed, device="cpu", **settings)  # fmt: skip


def tuned(task, target, seed):
    """The seconds and the steps until `target`."""
    if task in SIZES:
        model, most = on_relic(task, 50_000, seed, gamma=0.0, learning_rate=1e-3), 400_000
    else:
        copies, most, settings = ZOO[task]
        env = make_vec_env(task, copies, seed=seed)
        env = VecNormalize(env) if task == "Acrobot-v1" else env
        model = PPO("MlpPolicy", env, seed=seed, device="cpu", **settings)
    started = time.perf_counter()
    model.learn(most, callback=Until(target))
    return time.perf_counter() - started, model.num_timesteps


def untuned(env, seconds, seed):
    """The return after `seconds` with its default settings, and the steps."""
    model = PPO("MlpPolicy", env, seed=seed, device="cpu")
    model.learn(10**9, callback=Until(seconds=seconds))
    return np.mean(recent_returns(model)), model.num_timesteps
