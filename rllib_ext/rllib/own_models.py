"""What lies between packed observations and a model of the user's own, on either API stack."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule
from ray.rllib.models.repeated_values import RepeatedValues
from ray.rllib.policy.sample_batch import SampleBatch
from torch import nn

from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.actions.choices import FORBIDDEN
from rllib_ext.actions.layout import STRUCTURED
from rllib_ext.errors import SettingError, SpaceError
from rllib_ext.models.backends.torch_ops import TorchOps
from rllib_ext.models.encoder import EntityNetwork, ForwardPass, Tensor
from rllib_ext.models.encoder.inputs import Deferred, LazyInputs
from rllib_ext.models.encoder.network import ActingNetwork
from rllib_ext.models.encoder.padding import Padding
from rllib_ext.models.encoder.public import EncoderBase, HeadBase
from rllib_ext.models.options import SPACE_OPTIONS, STORED, Options, stamp
from rllib_ext.ragged import Layout
from rllib_ext.ragged.schema import to_schema

#: The attribute of a config that holds the options for such models.
OPTIONS_ATTRIBUTE = "_rllib_ext_options"
#: The attribute of such a model that holds its `Feeder`.
FEEDER = "_rllib_ext_feeder"
#: No model gives a choice that it allows so low a logit.
_RULED_OUT = -1e6


def space_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return stamp({name: options[name] for name in (*SPACE_OPTIONS, STORED) if name in options})


def own_options(config: Any) -> dict[str, Any]:
    return getattr(config, OPTIONS_ATTRIBUTE, None) or stamp({})


class PaddedList(RepeatedValues):
    """RLlib's code asks the first field of a batch for its length."""

    def __len__(self) -> int:
        return len(self.lengths)


class LazyBatch(LazyInputs, SampleBatch):
    pass


def lazy_inputs(inputs: dict[str, Any], observations: Mapping[str, Deferred]) -> Any:
    return (LazyBatch if isinstance(inputs, SampleBatch) else LazyInputs).over(inputs, observations)


class Feeder(ActingNetwork):
    """Pads observations for one model as far as it reads them, and masks its logits."""

    def __init__(self, layout: Layout, actions: ActionLayout, options: Options) -> None:
        super().__init__(layout, options)
        self.actions, self.padding = actions, Padding(layout, self.weights)
        self._torch_model: nn.Module | None = None

    def attach(self, model: Any, takes_masks: bool) -> None:
        """`takes_masks` says that the model gives the inputs of RLlib's usual distributions."""
        encoders = members_of(model, EncoderBase)
        histories = {encoder.network.options.history for encoder in encoders} - {1}
        if histories != {self.options.history} - {1}:
            raise SettingError(
                f"Give configure and the EntityEncoder of {type(model).__name__} the same option "
                "'history'. For a model without an encoder, use FrameStackObservation."
            )
        self.add_choices(self._choices(has_encoder=bool(encoders)))
        if self.actions.is_structured:
            self._require_head(model)
        else:
            self.add_head(None)
        self.takes_masks = takes_masks and self.actions.has_choices
        if model.framework in ("tf", "tf2"):
            from rllib_ext.models.backends.tf_ops import TFOps

            self.ops: Any = TFOps(self, masks_width=self.actions.width * self.takes_masks)
        else:
            self.ops = TorchOps(self)
            self._torch_model = model if isinstance(model, nn.Module) else None
        vars(model)[FEEDER] = self  # Not as a layer, so the model's stored state stays its own.

    def _require_head(self, model: Any) -> None:
        heads = members_of(model, HeadBase)
        if not heads and type(model) is not RandomRLModule:
            raise SettingError(
                f"For {STRUCTURED}, {type(model).__name__} must give what an ActionHead returns."
            )
        if any(
            to_schema(own.network.actions.root) != to_schema(self.actions.root) for own in heads
        ):
            raise SettingError(
                f"Give configure and the ActionHead of {type(model).__name__} the same options "
                "'for_each', 'chain' and 'select'."
            )

    def _choices(self, has_encoder: bool) -> Choices:
        try:
            return self.options.choices(self.layout, self.actions)
        except SpaceError:
            # A model that reads the field itself may give it any meaning. An encoder skips it.
            if has_encoder or self.actions.is_structured:
                raise
        choices = Choices(self.layout, self.actions, "", self.options.mask_order)
        choices.mask_key = self.options.action_mask_key
        return choices

    def columns(self, observations: Any) -> Callable[[], ForwardPass]:
        """Gives the columns of packed observations, which are decoded at most once."""
        weight = None if self._torch_model is None else next(self._torch_model.parameters(), None)
        if weight is not None and weight.device != self.ops.device:
            self.ops.to(weight.device)
        return cache(partial(self.ops.read, observations))

    def nested(
        self, read: Callable[[], ForwardPass], leading: tuple[Any, ...], one_hot: bool
    ) -> Deferred:
        def build(forward: ForwardPass) -> Any:
            axes = leading if len(leading) > 1 else (forward.count(None),)
            return self.padding.nested(forward, axes, one_hot, PaddedList)

        return Deferred(read, leading, build)

    def masked(self, observations: Deferred, logits: Tensor) -> Tensor:
        """`logits`, with the choices that masks and lists forbid ruled out."""
        if self.actions.is_structured:  # Its head has seen to that.
            return logits
        if not self.actions.has_choices or not self.head.narrows(forward := observations.read()):
            return logits
        if not self.takes_masks or logits.shape[-1] != self.actions.width:
            if forward.forbidden is None:
                return logits
            raise SettingError("An action distribution of your own cannot take a mask in info.")
        ops, width = self.ops, self.actions.width
        masked = self.head.masked(forward, ops.reshape(logits, (-1, width)))
        leading = observations.leading
        return ops.reshape(masked, (*leading, width)) if len(leading) > 1 else masked

    def require_agreement(self, logits: np.ndarray) -> None:
        """Of the model with the mask, given `masked` logits. It may read the mask the other way."""
        if (
            not (self.takes_masks and self.choices.mask_path)
            or self.actions.is_structured
            or logits.shape[1] != self.actions.width
        ):
            return
        for own in self.choices.restrictions:
            best = logits[:, own.span].max(axis=1)
            if own.masks and ((best > FORBIDDEN) & (best < _RULED_OUT)).any():
                raise SettingError(
                    f"The model rules out all that {self.choices.mask_key!r} allows for "
                    f"{own.part.name}. If 1 does not mean allowed there, set the option "
                    "action_mask_key to another name."
                )


def members_of(model: Any, kind: type) -> list[Any]:
    members = model.modules() if isinstance(model, nn.Module) else vars(model).values()
    return [member for member in members if isinstance(member, kind)]


def feeder_of(model: Any) -> Feeder | None:
    found: Feeder | None = vars(model).get(FEEDER)
    return found


def network_in(model: Any) -> ActingNetwork | None:
    """The spaces of a built-in model, or of one that has a `Feeder`."""
    network = feeder_of(model) or getattr(model, "network", None)
    return network if isinstance(network, Feeder | EntityNetwork) else None
