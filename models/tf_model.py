"""The entity model for RLlib's ModelV2 stack, in TensorFlow."""

from typing import Any

import tensorflow as tf
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

from .encoder import Run, Tensor
from .legacy_keras import use_legacy_keras
from .modelv2 import EntityModelV2
from .tf_ops import TFOps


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
        self.ops = TFOps(self.network)

    def encode_rows(self, rows: Any) -> tuple[Tensor, Run]:
        rows = tf.convert_to_tensor(rows)
        if rows.dtype != tf.string:
            self.require_startup(rows)
            rows = tf.tile(self.network.layout.blank_rows(1), (tf.shape(rows)[0], 1))
        encoded: tuple[Tensor, Run] = self.ops.encode_rows(rows, self.takes_masks)
        return encoded
