"""The entity model for RLlib's ModelV2 stack, in TensorFlow."""

from typing import Any

from ray.rllib.models.tf.tf_modelv2 import TFModelV2

from .backends.tf_ops import TFOps
from .legacy_keras import use_legacy_keras
from .modelv2 import EntityModelV2


class TFEntityModel(EntityModelV2, TFModelV2):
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
        use_legacy_keras()
        TFModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        self.build(obs_space, action_space, num_outputs, model_config, options, "tf")
        actions = self.network.actions
        self.ops = TFOps(
            self.network, masks_width=actions.width * (self.takes_masks and actions.has_choices)
        )
