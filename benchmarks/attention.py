"""Forward and backward through 2 layers of 2 heads at width 32, on 512 `large` observations."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, Sequence
from torch import nn

from rllib_ext import ModelRunner, configure, export
from rllib_ext.actions import ActionLayout
from rllib_ext.envs.tasks import Twins
from rllib_ext.models.backends.torch_ops import TorchOps
from rllib_ext.models.encoder import EntityNetwork
from rllib_ext.models.options import Options

from .relic import scenes
from .timing import rate, rates, show
from .training import Case


def attention(name):
    lists = [torch.randn(len(players), 32) for players, _ in scenes("large", 512)]
    options, space = Options(attention_layers=2), Sequence(Box(-9, 9, (32,)), stack=True)
    network = EntityNetwork(options.layout(space), ActionLayout(Discrete(2)), options)
    ops, batch = TorchOps(network), network.layout.pack([rows.numpy() for rows in lists])
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True, norm_first=True)
    transformer = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def stock(length):
        padded = torch.stack([nn.functional.pad(x, (0, 0, 0, length - len(x))) for x in lists])
        absent = torch.arange(length) >= torch.tensor([[len(x)] for x in lists])
        return rate(
            lambda: transformer(padded, src_key_padding_mask=absent).sum().backward() or 512
        )

    ours = rate(lambda: ops.encode(batch)[0].sum().backward() or 512)
    padded = {"padded to the limit": stock(128), "to the longest": stock(max(map(len, lists)))}
    show(f"{name}, observations/s", {"the whole encoder": ours}, padded)


def uneven(name):
    """An export, for 64 agents of which one sees 2,000 entities, against the two apart."""
    case = Case(Twins, {}, settings={"num_envs_per_env_runner": 1})
    algo = configure(case.config("rlmodule"), attention_layers=2).build_algo()
    with tempfile.TemporaryDirectory() as folder:
        runner = ModelRunner(export(algo, Path(folder, "policy.onnx")))
    algo.stop()
    short = {agent: np.ones((1 + agent % 30, 8), np.float32) for agent in range(63)}
    long = {63: np.ones((2000, 8), np.float32)}
    found = rates(
        {
            "together": lambda: len(runner.act(short | long)),
            "apart": lambda: len(runner.act(short)) + len(runner.act(long)),
        }
    )
    show(f"{name}, decisions/s", {"together": found.pop("together")}, found)


CASES = {"attention": attention, "attention-uneven": uneven}
