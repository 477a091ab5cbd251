"""The entity model for RLlib's ModelV2 stack, in torch."""

from typing import Any

from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

from .backends.torch_ops import TorchOps, scaling_of_format_1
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

    def _load_from_state_dict(self, state: Any, prefix: str, *args: Any) -> None:
        missing = scaling_of_format_1(self, prefix)
        has_all_else = all(prefix + name in state for name, _ in self.named_parameters())
        if has_all_else and not missing.keys() & state.keys():
            state.update(missing)
        super()._load_from_state_dict(state, prefix, *args)

    def train(self, mode: bool = True) -> "TorchEntityModel":
        # RLlib sets the mode for every minibatch, and walking the layers is slow.
        return super().train(mode) if mode != self.training else self
