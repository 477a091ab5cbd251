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
    """`EntityEncoder` as a layer of the Keras 2 that RLlib uses, with the same arguments."""

    def __init__(self, space: Space[Any], **options: Unpack[EncoderOptions]) -> None:
        Layer.__init__(self)
        self.ops = TFOps(self.describe(space, options), self.name)
        self.built = True

    def __call__(self, inputs: Any, training: bool | None = None) -> Encoded:
        # Keras's own would convert every value of `inputs`, and so pad the lists.
        return self.call(inputs)

    def call(self, inputs: Any) -> Encoded:
        return self.encode(inputs)


class TFActionHead(HeadBase, Layer):
    """`ActionHead` for a `TFEntityEncoder`, with the same arguments."""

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
