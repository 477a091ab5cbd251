"""A few untrained policies that between them have every kind of field and action."""

from functools import cache

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_ext import Select, configure
from rllib_ext.envs import tasks
from tests.models import own
from tests.rllib.test_training import EVERYTHING, LSTM
from tests.spaces import member
from tests.structured import Army, Legacy
from tests.support import Scripted, config_for


class Headless(own.Encoding):
    """It leaves masks and lists to the sampler, and suits RLlib's LSTM wrapper."""

    def __init__(self, *arguments):
        super().__init__(*arguments, history=2, width=8)
        self.num_outputs = self.encoder.width

    def forward(self, input_dict, state, seq_lens):
        return self.encoder(input_dict).features, state


FIELDS = {
    "observations": Dict(
        **EVERYTHING["observations"],
        grid=MultiDiscrete([[2, 3], [4, 5]], start=[[0, -1], [2, 0]]),
        home=Box(-50, 50, (2,), np.float64),
        level=Box(0, 9, (), np.float16),
        squad=Sequence(Dict(hp=Box(0, 9, (), np.int64), on=Tuple([MultiBinary(2)])), stack=True),
        cars=Box(0, 1, (3, 2), np.uint8),
    ),
    "actions": EVERYTHING["actions"],
}
FIELD_OPTIONS = {
    "width": 8,
    "attention_layers": 1,
    "relative": {"players.location": "home", "path": 0},
    "tables": {"cars": {"presence_column": 0}},
}
RECALL = {
    "observations": Dict(
        foes=Sequence(Box(-1, 1, (2,))),
        action_mask=Dict(aim=MultiBinary(4), move=MultiBinary(3)),
    ),
    "actions": Dict(aim=Select("foes", 4), move=Discrete(3, start=1)),
}
POINTING = {
    "observations": Dict(
        foes=Sequence(Discrete(300)),
        hp=Box(0, 1, (3,)),
        alive=MultiBinary(3),
        action_mask=Dict(stance=MultiBinary(2)),
    ),
    "actions": Dict(
        target=Select(["foes", "towers"]), stance=Discrete(2), force=Box(0, np.inf, (), np.float64)
    ),
}
TOWERS = {"tables": {"towers": {"fields": ["hp"], "mask": "alive"}}}
WITH_LAST = LSTM | {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
OWN_MODEL = LSTM | {"custom_model": Headless, "lstm_use_prev_reward": True}
FLAT = {
    "observations": Dict(
        at=Box(-1, 1, (2,)),
        kind=Discrete(4),
        action_mask=Tuple([MultiBinary(3), MultiDiscrete([3, 3])]),
    ),
    "actions": Tuple([Discrete(3), MultiBinary(2), Box(-1, 1, (1,))]),
}
#: By name: the stack, algorithm, environment, its config, the model's, and the options.
POLICIES = {
    "fields": ("rlmodule", "PPO", Scripted, FIELDS, LSTM, FIELD_OPTIONS),
    "recall": ("modelv2", "PPO", Scripted, RECALL, WITH_LAST, {"history": 3}),
    "pointing": ("rlmodule", "PPO", Scripted, POINTING, {"fcnet_activation": "Mish"}, TOWERS),
    "army": ("rlmodule", "PPO", Army, None, LSTM, {}),
    "legacy": ("modelv2", "PPO", Legacy, None, {}, Legacy.options),
    "own": ("modelv2", "PPO", Scripted, RECALL, OWN_MODEL, {"history": 2}),
    "own_pointing": ("rlmodule", "PPO", Scripted, POINTING, {"options": TOWERS}, TOWERS),
    "flat": ("modelv2", "PPO", Scripted, FLAT, {"custom_model": own.Flat}, {}),
    "sac": ("rlmodule", "SAC", tasks.Homing, None, {}, {}),
    "dqn": ("rlmodule", "DQN", tasks.Cheapest, None, {}, {}),
}


@cache
def algorithm(name):
    """Built once for all tests. Its weights are shaken, as new ones score all choices alike."""
    stack, kind, env, env_config, model, options = POLICIES[name]
    config = config_for(stack, env, kind, env_config, {"fcnet_hiddens": [16], **model})
    config.experimental(_disable_action_flattening=env_config is RECALL)
    if name == "own_pointing":
        config.rl_module(rl_module_spec=RLModuleSpec(own.Module))
    algo = configure(config, **options).build_algo()
    module = algo.get_module() if stack == "rlmodule" else algo.get_policy().model
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        weight.data += 0.15 * torch.randn(weight.shape, generator=generator)
    return algo


def environment(name):
    _, _, env, env_config, *_ = POLICIES[name]
    return env(env_config) if env_config else env()


def episode(name, agents=5, steps=4):
    """For each step, every agent's observation."""
    env, rng = environment(name), np.random.default_rng(0)

    def observe():
        if name in ("sac", "dqn"):
            return env.reset(seed=int(rng.integers(1000)))[0]
        return member(env.observation_space, rng)

    return [{f"agent{number}": observe() for number in range(agents)} for _ in range(steps)]


def numbers(action):
    """All of an action's, with the lengths of its lists."""
    if isinstance(action, dict):
        return [number for key in sorted(action) for number in numbers(action[key])]
    if isinstance(action, list | tuple) or np.ndim(action):
        return [len(action), *(number for part in action for number in numbers(part))]
    return [float(action)]
