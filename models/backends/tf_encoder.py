"""The entity encoder and the action head as Keras layers, for models of your own."""

from typing import Any, Unpack

import tensorflow as tf
from gymnasium import Space

from ..encoder.public import Encoded, EncoderBase, HeadBase
from ..legacy_keras import legacy_keras
from ..options import EncoderOptions, HeadOptions
from .tf_ops import TFOps

Layer: Any = legacy_keras().layers.Layer


class TFEntityEncoder(EncoderBase, Layer):
    """`EntityEncoder` as a layer of the Keras 2 that RLlib uses.

    Args:
        space: The environment's observation space, or the one that RLlib hands a model.
        **options: Those of `configure` that concern observations, such as `width`.

    Attributes:
        width: The number of features for each observation.

    Example:
        >>> from gymnasium.spaces import Box, Sequence
        >>> encoder = TFEntityEncoder(Sequence(Box(-1, 1, (2,))), width=8)
        >>> encoder([[[0.1, 0.2], [0.3, 0.4]], []]).features.shape == (2, encoder.width)
        True
    """

    def __init__(self, space: Space[Any], **options: Unpack[EncoderOptions]) -> None:
        Layer.__init__(self)
        self.ops = TFOps(self.describe(space, options), self.name)
        self.built = True

    def __call__(self, inputs: Any, training: bool | None = None) -> Encoded:
        # Keras's own would convert every value of `inputs`, and so pad the lists.
        return self.call(inputs)

    def call(self, inputs: Any) -> Encoded:
        """Encode a batch.

        Args:
            inputs: A ModelV2's `input_dict`, its "obs", a `RaggedBatch`, or a list of raw
                observations.

        Returns:
            The `features`, shaped (batch, `width`), and each list's encoded `rows(path)`.
        """
        return self.encode(inputs)


class TFActionHead(HeadBase, Layer):
    """`ActionHead` for a `TFEntityEncoder`. It is called in the same way.

    Args:
        encoder: The encoder whose results it will be given.
        action_space: The environment's action space, or the one that RLlib hands a model.
        **options: Those of `configure` that concern actions, such as `select`.

    Example:
        >>> import tensorflow as tf
        >>> from gymnasium.spaces import Box, Sequence
        >>> from rllib_ext import Select
        >>> encoder = TFEntityEncoder(Sequence(Box(-1, 1, (2,))))
        >>> head = TFActionHead(encoder, Select("", 3))
        >>> head(tf.zeros((1, head.inputs)), encoder([[[0.1, 0.2], [0.3, 0.4]]])).numpy().shape
        (1, 3)
    """

    def __init__(
        self,
        encoder: TFEntityEncoder,
        action_space: Space[Any],
        **options: Unpack[HeadOptions],
    ) -> None:
        Layer.__init__(self)
        self.ops = TFOps(self.describe(encoder, action_space, options), self.name)
        self.built = True

    def __call__(self, outputs: tf.Tensor, encoded: Encoded) -> tf.Tensor:
        return self.logits(outputs, encoded)
