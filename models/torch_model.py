"""The entity model for RLlib's ModelV2 stack, in torch."""

from typing import Any

from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

from .backends.torch_ops import TorchOps
from .modelv2 import EntityModelV2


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

    def train(self, mode: bool = True) -> "TorchEntityModel":
        # RLlib sets the mode for every minibatch, and walking the layers is slow.
        return super().train(mode) if mode != self.training else self
