"""A worked example to copy: a TFModelV2 that reads a list of players by hand."""

import logging
from typing import Any

import tensorflow as tf
from gymnasium.spaces import Box
from ray.rllib.models.tf.fcnet import FullyConnectedNetwork
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

from rllib_ext.models.legacy_keras import use_legacy_keras

logger = logging.getLogger(__name__)

ITEM_KINDS, LOCATION_SIZE, STATUS_SIZE = 5, 2, 10
LOCATION_BOUND = 100.0
PLAYER_WIDTH = 64


class CustomTFRPGModel(TFModelV2):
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
        use_legacy_keras()
        TFModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        self.debug = debug
        player = tf.keras.Input((None, ITEM_KINDS + LOCATION_SIZE + STATUS_SIZE))
        hidden = tf.keras.layers.Dense(PLAYER_WIDTH, "relu", name="player_1")(player)
        encoded = tf.keras.layers.Dense(PLAYER_WIDTH, "relu", name="player_2")(hidden)
        self.player_net = tf.keras.Model(player, encoded)
        features = Box(0.0, float("inf"), (PLAYER_WIDTH,))
        self.backbone = FullyConnectedNetwork(
            features, action_space, num_outputs, model_config, name
        )
        self.num_outputs = self.backbone.num_outputs

    def forward(self, input_dict: Any, state: list[tf.Tensor], seq_lens: tf.Tensor) -> Any:
        players = input_dict["obs"]  # RepeatedValues, whose lengths are (B,)
        items = players.values["items"]  # RepeatedValues, whose values are (B, M, N, 5)
        location = players.values["location"]  # (B, M, 2)
        status = players.values["status"]  # (B, M, 10)
        if self.debug:
            logger.warning("The unpacked tensors: %s", players)
            logger.warning("unbatch_repeat_dim(): %s", players.unbatch_repeat_dim())
            if tf.executing_eagerly():  # It reads the lengths, which a graph does not know yet.
                logger.warning("unbatch_all(): %s", players.unbatch_all())

        item_counts = tf.reduce_sum(without_padding(items.values, items.lengths), axis=2)
        rows = self.player_net(tf.concat([item_counts, location / LOCATION_BOUND, status], axis=2))
        # After a ReLU nothing is below 0, so zeroed padding never changes the maximum.
        features = tf.reduce_max(without_padding(rows, players.lengths), axis=1)
        return self.backbone.forward({"obs_flat": features}, state, seq_lens)

    def value_function(self) -> Any:
        return self.backbone.value_function()


def without_padding(rows: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """`rows`, shaped (..., most, width), with zeros past the `lengths`, shaped (...)."""
    present = tf.sequence_mask(tf.cast(lengths, tf.int32), rows.shape[-2])
    return tf.where(present[..., None], rows, 0.0)
