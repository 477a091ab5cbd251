"""The entity encoder and the action head as plain torch modules, for models of your own."""

from typing import Any, Unpack

from gymnasium import Space
from torch import Tensor, nn

from ..encoder.public import Encoded, EncoderBase, HeadBase
from ..options import EncoderOptions, HeadOptions
from .torch_ops import TorchOps


class EntityEncoder(EncoderBase, nn.Module):
    """Turns nested observations, with lists of any length, into one vector each.

    Args:
        space: The environment's observation space, or the one that RLlib hands a model.
        **options: Those of `configure` that concern observations, such as `width`.

    Attributes:
        width: The number of features for each observation. The option of that name counts those
            of one entity.

    Example:
        >>> from gymnasium.spaces import Box, Sequence
        >>> encoder = EntityEncoder(Sequence(Box(-1, 1, (2,))), width=8)
        >>> encoded = encoder([[[0.1, 0.2], [0.3, 0.4]], []])
        >>> encoded.features.shape == (2, encoder.width)
        True
        >>> encoded.rows(padded=True).values.shape
        torch.Size([2, 2, 8])
    """

    def __init__(self, space: Space[Any], **options: Unpack[EncoderOptions]) -> None:
        nn.Module.__init__(self)
        self.ops = TorchOps(self.describe(space, options))

    def forward(self, inputs: Any) -> Encoded:
        """Encode a batch.

        Args:
            inputs: A ModelV2's `input_dict`, an RLModule's batch, the "obs" of either, a
                `RaggedBatch`, or a list of raw observations.

        Returns:
            The `features`, shaped (batch, `width`), and each list's encoded `rows(path)`.
        """
        return self.encode(inputs)


class ActionHead(HeadBase, nn.Module):
    """Turns `inputs` numbers for each observation into the inputs of the action distribution.

    It scores the entities of each `Select`, and applies masks. It has weights only for a `ForEach`,
    a `Chain` or a `Select` with no `n`, and its result must then be passed on as it is.

    Args:
        encoder: The encoder whose results it will be given.
        action_space: The environment's action space, or the one that RLlib hands a model.
        **options: Those of `configure` that concern actions, such as `select`.

    Attributes:
        inputs: How many numbers your network must give it for each observation.

    Example:
        >>> from gymnasium.spaces import Box, Sequence
        >>> from torch import nn
        >>> from rllib_ext import Select
        >>> encoder = EntityEncoder(Sequence(Box(-1, 1, (2,))))
        >>> head = ActionHead(encoder, Select("", 3))
        >>> encoded = encoder([[[0.1, 0.2], [0.3, 0.4]]])
        >>> head(nn.Linear(encoder.width, head.inputs)(encoded.features), encoded).shape
        torch.Size([1, 3])
    """

    def __init__(
        self,
        encoder: EntityEncoder,
        action_space: Space[Any],
        **options: Unpack[HeadOptions],
    ) -> None:
        nn.Module.__init__(self)
        self.ops = TorchOps(self.describe(encoder, action_space, options))

    def forward(self, outputs: Tensor, encoded: Encoded) -> Tensor:
        """Score the actions.

        Args:
            outputs: Your network's numbers, shaped (batch, `inputs`).
            encoded: What the encoder made of the same batch.

        Returns:
            What RLlib calls `action_dist_inputs`.
        """
        logits: Tensor = self.logits(outputs, encoded)
        return logits
