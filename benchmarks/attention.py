"""Forward and backward through 2 layers of 2 heads at width 32, on 512 `large` observations."""

import torch
from gymnasium.spaces import Box, Discrete, Sequence
from torch import nn

from rllib_ext.models.encoder import EntityNetwork
from rllib_ext.models.options import Options
from rllib_ext.models.torch_ops import TorchOps

from .relic import scenes
from .timing import rate, show


def attention(name):
    lists = [torch.randn(len(players), 32) for players, _ in scenes("large", 512)]
    options, space = Options(attention_layers=2), Sequence(Box(-9, 9, (32,)), stack=True)
    network = EntityNetwork(options.layout(space), options.actions(Discrete(2)), options)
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


CASES = {"attention": attention}
