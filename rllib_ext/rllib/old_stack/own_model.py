"""Lets a ModelV2 of the user's own read packed rows as it would RLlib's padded tensors."""

from collections.abc import Mapping
from copy import copy
from types import SimpleNamespace
from typing import Any

from gymnasium.spaces import Box, Discrete
from ray.rllib.models import ModelCatalog
from ray.rllib.models.modelv2 import ModelV2
from ray.rllib.policy.sample_batch import SampleBatch
from ray.tune.registry import RLLIB_MODEL, _global_registry

from rllib_ext import models
from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.inputs import Deferred, LazyInputs
from rllib_ext.models.encoder.public import EncoderBase, HeadBase
from rllib_ext.models.encoder.structured_head import INPUTS
from rllib_ext.models.options import (
    STORED,
    EncoderOptions,
    Options,
    read_options,
    stored_layouts,
    with_spaces,
)
from rllib_ext.models.stock_sampler import CheckedObservations
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.leaves import Flags, Numbers

from ..own_models import Feeder, feeder_of, lazy_inputs, members_of
from ..registry import MODELS
from .stock_sampler import install

OBS, FLAT = SampleBatch.OBS, "obs_flat"


def wrap_model_config(
    model: dict[str, Any], options: Mapping[str, Any], spaces: tuple[Any, Any]
) -> None:
    """Have `model`, a policy's own copy, name `OwnModel`, which then builds the user's."""
    own, arguments = model["custom_model"], model["custom_model_config"]
    if own in MODELS:
        own = getattr(models, MODELS[own])
    elif isinstance(own, str) and "." not in own:  # Another process may not know the name.
        if not _global_registry.contains(RLLIB_MODEL, own):
            raise SettingError(f"No custom_model is registered as {own!r}.")
        own = _global_registry.get(RLLIB_MODEL, own)
    if STORED in arguments:  # It was inherited from the built-in model.
        known = (STORED, *Options.__dataclass_fields__)
        arguments = {name: value for name, value in arguments.items() if name not in known}
    config = with_spaces(options, *spaces)
    config[STORED]["own_spaces"] = spaces
    config[STORED]["own_model"] = {
        "custom_model": own,
        "custom_model_config": arguments,
        "_disable_preprocessor_api": bool(model.get("_disable_preprocessor_api")),
    }
    model |= {"custom_model": OwnModel, "custom_model_config": config}


class OwnModel(ModelV2):
    """What a policy's config names. Calling it gives the user's model, as a `ReadsRows`."""

    def __new__(
        cls,
        rows_space: Any,
        policy_actions: Any,
        num_outputs: int,
        model_config: dict[str, Any],
        name: str,
        **options: Any,
    ) -> Any:
        install()
        stored, framework = options[STORED], options[STORED]["framework"]
        if framework != "torch":
            from rllib_ext.models.legacy_keras import use_legacy_keras

            use_legacy_keras()
        feeder = Feeder(*stored_layouts(options), read_options(options))
        space, actions = stored["own_spaces"]
        if isinstance(actions, Discrete):  # RLlib's LSTM makes it a size, and torch needs an int.
            actions = copy(actions)
            vars(actions)["n"] = int(actions.n)
        own_config = model_config | stored["own_model"]
        if not own_config["_disable_preprocessor_api"]:
            space = _preprocessed(space, feeder)
        if feeder.actions.is_structured:
            num_outputs = INPUTS
            # RLlib's LSTM fails on the real space. It follows the model, so the head is added here.
            actions = Box(-1, 1, (1,)) if model_config.get("use_lstm") else actions
        model = ModelCatalog.get_model_v2(space, actions, num_outputs, own_config, framework, name)
        if not isinstance(model, ModelV2):
            raise SettingError(f"The custom_model {type(model).__name__} must be a ModelV2.")
        model.__class__ = type(type(model).__name__, (ReadsRows, type(model)), {})
        model.view_requirements[OBS].space = rows_space
        if SampleBatch.PREV_ACTIONS in model.view_requirements:
            model.view_requirements[SampleBatch.PREV_ACTIONS].space = policy_actions
        if feeder.actions.is_structured and not members_of(model, HeadBase):
            _add_head(model, feeder, stored["own_spaces"][0])
        feeder.attach(model, takes_masks=not model_config.get("custom_action_dist"))
        return model


def _add_head(model: Any, feeder: Feeder, space: Any) -> None:
    """Its outputs become the head's inputs. If it has no encoder, one is added for the rows."""
    prefix, options = "" if model.framework == "torch" else "TF", vars(feeder.options)
    if not members_of(model, EncoderBase):
        own = {name: options[name] for name in EncoderOptions.__annotations__}
        model._rllib_ext_encoder = getattr(models, f"{prefix}EntityEncoder")(space, **own)
    encoder = members_of(model, EncoderBase)[0]
    model._rllib_ext_head = getattr(models, f"{prefix}ActionHead")(encoder, feeder.actions.root)


def _preprocessed(space: Any, feeder: Feeder) -> Any:
    """The space that stock RLlib hands a model. Where it has none, the environment's."""
    root = feeder.layout.root
    if isinstance(root, Numbers) or feeder.padding.unbounded is not None:
        return space
    flat = Box(-1.0, 1.0, root.shape if isinstance(root, Flags) else (feeder.padding.size,))
    flat.original_space = space  # type: ignore[attr-defined]
    return flat


class ReadsRows(CheckedObservations):
    """The user's class follows in the MRO."""

    reads_rows = True
    #: Until this is set, RLlib is trying the model out on batches of zeros.
    started = False

    def __call__(self: Any, input_dict: Any, state: Any = None, seq_lens: Any = None) -> Any:
        feeder, observations = feeder_of(self), _deferred(self, input_dict, OBS)
        if feeder is None or observations is None:
            return super().__call__(input_dict, state, seq_lens)  # type: ignore[misc]

        def forward(restored: Any, state: Any, seq_lens: Any) -> Any:
            return self.forward(lazy_inputs(restored, observations), state, seq_lens)

        # RLlib's own handling of states and results, without its reading of the observations.
        plain = {"_disable_preprocessor_api": True}
        bare = SimpleNamespace(model_config=plain, context=self.context, forward=forward)
        outputs, state = ModelV2.__call__(bare, input_dict, state, seq_lens)
        if head := getattr(self, "_rllib_ext_head", None):
            encoder = members_of(self, EncoderBase)[0]
            encoded = observations[OBS].encoded.get(id(encoder))
            outputs = head(outputs, encoded or encoder(lazy_inputs({}, observations)))
        self._last_output = feeder.masked(observations[OBS], outputs)
        return self._last_output, state

    def custom_loss(self: Any, policy_loss: Any, loss_inputs: Any) -> Any:
        """Here RLlib's observations are flat."""
        own = super().custom_loss  # type: ignore[misc]
        if own.__func__ is ModelV2.custom_loss:
            return policy_loss
        is_image = isinstance(self.obs_space, Box) and len(self.obs_space.shape) > 1
        flat = {
            key: found[OBS if is_image else FLAT]
            for key in (OBS, SampleBatch.NEXT_OBS)
            if key in loss_inputs and (found := _deferred(self, loss_inputs, key))
        }
        return own(policy_loss, lazy_inputs(loss_inputs, flat))


def _deferred(model: Any, inputs: Any, key: str) -> dict[str, Deferred] | None:
    """Both forms of the observations under `key`, or None if they are already tensors."""
    feeder = feeder_of(model)
    if feeder is None or isinstance(inputs, LazyInputs):
        return None
    rows, ops = inputs[key], feeder.ops
    if not isinstance(rows, RaggedBatch) and not ops.are_rows(rows):
        if model.started or tuple(getattr(rows, "shape", ())[1:]) != (len(feeder.steps.columns),):
            return None
        rows = ops.blank_rows(rows)
    read, one_hot = feeder.columns(rows), not model.model_config.get("_disable_preprocessor_api")
    nested = feeder.nested(read, (-1,), one_hot)
    root = feeder.layout.root

    def flat(forward: Any) -> Any:
        if isinstance(root, Numbers):
            return ops.reshape(nested.value, (-1, root.size))
        return feeder.padding.flat(forward)

    return {OBS: nested, FLAT: Deferred(read, (-1,), flat) if one_hot else nested}
