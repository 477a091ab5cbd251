"""A worked example to copy: a TorchModelV2 that reads a list of players by hand."""

import logging
from typing import Any

import torch
from gymnasium.spaces import Box
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import Tensor, nn

logger = logging.getLogger(__name__)

ITEM_KINDS, LOCATION_SIZE, STATUS_SIZE = 5, 2, 10
LOCATION_BOUND = 100.0
PLAYER_WIDTH = 64


class CustomTorchRPGModel(TorchModelV2, nn.Module):
    """For `Repeated(Dict(items=Repeated(Discrete(5)), location=Box(2), status=Box(10)))`.

    B is the batch size, M the most players, and N the most items that a player holds.
    """

    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        num_outputs: int,
        model_config: dict[str, Any],
        name: str,
        debug: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        self.debug = debug
        self.player_net = nn.Sequential(
            nn.Linear(ITEM_KINDS + LOCATION_SIZE + STATUS_SIZE, PLAYER_WIDTH),
            nn.ReLU(),
            nn.Linear(PLAYER_WIDTH, PLAYER_WIDTH),
            nn.ReLU(),
        )
        features = Box(0.0, float("inf"), (PLAYER_WIDTH,))
        self.backbone = FullyConnectedNetwork(
            features, action_space, num_outputs, model_config, name
        )
        self.num_outputs = self.backbone.num_outputs

    def forward(self, input_dict: Any, state: list[Tensor], seq_lens: Tensor) -> tuple[Tensor, Any]:
        players = input_dict["obs"]  # RepeatedValues, whose lengths are (B,)
        items = players.values["items"]  # RepeatedValues, whose values are (B, M, N, 5)
        location = players.values["location"]  # (B, M, 2)
        status = players.values["status"]  # (B, M, 10)
        if self.debug:
            logger.warning("The unpacked tensors: %s", players)
            logger.warning("unbatch_repeat_dim(): %s", players.unbatch_repeat_dim())
            logger.warning("unbatch_all(): %s", players.unbatch_all())

        item_counts = without_padding(items.values, items.lengths).sum(dim=2)  # (B, M, 5)
        rows = self.player_net(torch.cat([item_counts, location / LOCATION_BOUND, status], dim=2))
        # After a ReLU nothing is below 0, so zeroed padding never changes the maximum.
        features = without_padding(rows, players.lengths).amax(dim=1)  # (B, PLAYER_WIDTH)
        outputs: tuple[Tensor, Any] = self.backbone.forward({"obs_flat": features}, state, seq_lens)
        return outputs

    def value_function(self) -> Any:
        return self.backbone.value_function()


def without_padding(rows: Tensor, lengths: Tensor) -> Tensor:
    """`rows`, shaped (..., most, width), with zeros past the `lengths`, shaped (...)."""
    present = torch.arange(rows.shape[-2], device=rows.device) < lengths[..., None]
    return torch.where(present[..., None], rows, 0.0)
