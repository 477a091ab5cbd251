"""The entity model for RLlib's ModelV2 stack, in torch."""

from typing import Any

import numpy as np
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import Tensor, nn

from .encoder import Run
from .modelv2 import EntityModelV2
from .torch_kernels import use_quick_kernels
from .torch_ops import TorchOps


class TorchEntityModel(EntityModelV2, TorchModelV2, nn.Module):
    """Reads any nesting of lists and records, and feeds RLlib's `FullyConnectedNetwork`."""

    def __init__(
        self,
        obs_space: Any,
        action_space: Any,
        num_outputs: int,
        model_config: dict[str, Any],
        name: str,
        **options: Any,
    ) -> None:
        nn.Module.__init__(self)
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        self.build(obs_space, action_space, num_outputs, model_config, options, "torch")
        self.ops = TorchOps(self.network)
        use_quick_kernels(self.backbone)

    def train(self, mode: bool = True) -> "TorchEntityModel":
        # RLlib sets the mode for every minibatch, and walking the layers is slow.
        return super().train(mode) if mode != self.training else self

    def encode_rows(self, rows: Any) -> tuple[Tensor, Run]:
        layout = self.network.layout
        if not isinstance(rows, np.ndarray):
            self.require_startup(rows)
            rows = layout.blank_rows(len(rows))
        encoded: tuple[Tensor, Run] = self.ops.encode_rows(rows)
        return encoded
