"""RLlib's backbones of both stacks and frameworks, read into one form."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from torch import nn

from rllib_ext.models.encoder.axes import Axis, Segment, coded_actions, unnamed, width_of
from rllib_ext.models.layer_norms import keras_activation, keras_tower
from rllib_ext.models.modelv2 import EntityModelV2
from rllib_ext.models.rl_module import EntityRLModule

from .layers import Backbone, Handle, Layer, Stage, torch_handle

#: The attributes under which the entity models hold what `read_backbone` reads.
ATTRIBUTES = ("backbone", "encoder", "pi", "vf")
#: The form of a last layer whose outputs have names.
OUTPUTS = "outputs"
#: Log deviations never come near this limit, which is the RLModules' default.
_NO_CLIP = 20.0
_LSTM = "an LSTM"


def read_backbone(model: Any, handle: Callable[[Any], Handle]) -> Backbone | None:
    """None for one that is not RLlib's plain one of PPO, APPO and IMPALA."""
    if isinstance(model, EntityRLModule) and type(model.catalog) is PPOCatalog:
        backbone, previous = _of_module(model), tuple[Segment, ...]()
    elif isinstance(model, EntityModelV2) and _is_plain(model):
        inner, previous = model.backbone, _previous(model)
        backbone = _of_torch(inner) if isinstance(inner, nn.Module) else _of_keras(inner, handle)
    else:
        return None
    network = model.network
    for tower in filter(None, (backbone.policy, backbone.value)):
        tower[0].layers[0].inputs = network.axis
    for stage in (own for own in backbone.policy if previous and own.form.startswith(_LSTM)):
        layer = stage.layers[0]
        hidden = unnamed("hidden", layer.shapes[0][0] - width_of(previous))
        layer.inputs = (layer.inputs or hidden) + previous
    last = next(own for own in reversed(backbone.policy) if own.form.isdigit())
    if last is backbone.policy[-1] and int(last.form) == width_of(network.head.axis):
        last.form, last.layers[0].outputs = OUTPUTS, network.head.axis
    clip = getattr(getattr(model, "pi", None), "log_std_clip_param", _NO_CLIP)
    if clip < _NO_CLIP and model.pi.clip_log_std:
        backbone.policy.append(Stage(f"log deviations within {float(clip)}"))
    return backbone


def _is_plain(model: Any) -> bool:
    is_rllibs = type(model.backbone).__module__.startswith("ray.")
    return is_rllibs and not model.model_config.get("use_attention")


def _previous(model: Any) -> Axis:
    """What a ModelV2's LSTM reads of the step before."""
    sees = [getattr(model.backbone, f"use_prev_{own}", False) for own in ("action", "reward")]
    action = coded_actions(model.network.actions) if sees[0] else ()
    return action + unnamed("last reward", 1) * sees[1]


def _of_module(module: Any) -> Backbone:
    def tower(encoder: Any) -> list[Stage]:
        if hasattr(encoder, "lstm"):
            return [*_torch_stages(encoder.tokenizer), _torch_lstm(encoder.lstm)]
        return _torch_stages(encoder)

    towers = module.encoder
    trunk = tower(towers.encoder if towers.config.shared else towers.actor_encoder)
    backbone = Backbone(trunk + _torch_stages(module.pi.net), [])
    if not module.inference_only:
        own = trunk if towers.config.shared else tower(towers.critic_encoder)
        backbone.value = own + _torch_stages(module.vf.net)
    if hasattr(module.pi, "log_std"):
        _add_constants(backbone, torch_handle(module.pi.log_std))
    return backbone


def _of_torch(inner: Any) -> Backbone:
    trunk, value = _torch_stages(inner._hidden_layers), _torch_stages(inner._value_branch)
    if hasattr(inner, "lstm"):
        trunk.append(_torch_lstm(inner.lstm))
        return Backbone(trunk + _torch_stages(inner._logits_branch), trunk + value)
    own = _torch_stages(inner._value_branch_separate) or trunk
    backbone = Backbone(trunk + _torch_stages(inner._logits), own + value)
    if inner.free_log_std:
        _add_constants(backbone, torch_handle(inner._append_free_log_std.log_std))
    return backbone


def _of_keras(inner: Any, handle: Callable[[Any], Handle]) -> Backbone:
    def stages(*layers: Any) -> list[Stage]:
        found = []
        for own in layers:
            found.append(Stage(str(own.units), [Layer(handle(own.kernel), handle(own.bias))]))
            if norm := getattr(own, "norm", None):
                found.append(_norm(handle(norm.gamma), handle(norm.beta)))
            function = keras_activation(own)
            found += _activation(getattr(function, "__name__", type(function).__name__))
        return found

    trunk = stages(*keras_tower(inner, "fc_"))
    if recurrent := getattr(inner, "_rnn_model", None):
        cell = recurrent.get_layer("lstm").cell
        trunk.append(_lstm(*map(handle, (cell.kernel, cell.bias, cell.recurrent_kernel))))
        policy, value = (stages(recurrent.get_layer(name)) for name in ("logits", "values"))
        return Backbone(trunk + policy, trunk + value)
    policy, value = (stages(inner.base_model.get_layer(name)) for name in ("fc_out", "value_out"))
    backbone = Backbone(trunk + policy, (stages(*keras_tower(inner, "fc_value_")) or trunk) + value)
    if hasattr(inner, "log_std_var"):
        _add_constants(backbone, handle(inner.log_std_var))
    return backbone


def _torch_stages(module: nn.Module | None) -> list[Stage]:
    stages = []
    for own in module.modules() if module is not None else ():
        if isinstance(own, nn.Linear):
            layer = Layer(torch_handle(own.weight).transposed(), torch_handle(own.bias))
            stages.append(Stage(str(own.out_features), [layer]))
        elif isinstance(own, nn.LayerNorm):
            stages.append(_norm(torch_handle(own.weight), torch_handle(own.bias)))
        elif not isinstance(own, nn.Sequential) and not list(own.children()):
            stages += _activation(type(own).__name__)
    return stages


def _torch_lstm(lstm: Any) -> Stage:
    first, second = torch_handle(lstm.bias_ih_l0), torch_handle(lstm.bias_hh_l0)

    def write(bias: np.ndarray) -> None:
        first.write(bias)
        second.write(np.zeros_like(bias))

    fed, kept = (torch_handle(own).transposed() for own in (lstm.weight_ih_l0, lstm.weight_hh_l0))
    return _lstm(fed, Handle(lambda: first.read() + second.read(), write), kept)


def _lstm(fed: Handle, bias: Handle, kept: Handle) -> Stage:
    """Both frameworks have the gates in the same order."""
    return Stage(f"{_LSTM} of {len(kept.read())}", [Layer(fed, bias), Layer(kept)])


def _norm(gain: Handle, bias: Handle) -> Stage:
    return Stage("layer norm", [Layer(gain), Layer(bias)])


def _activation(name: str) -> list[Stage]:
    name = name.lower().removeprefix("quick").replace("swish", "silu")
    return [] if name in ("linear", "identity") else [Stage(name)]


def _add_constants(backbone: Backbone, constants: Handle) -> None:
    """Free log deviations are further outputs of the last layer, whose weights are zeros."""
    stage, count = backbone.policy[-1], len(constants.read())
    weight, bias = stage.layers[0].handles

    def write_bias(values: np.ndarray) -> None:
        bias.write(values[:-count])
        constants.write(values[-count:])

    stage.layers[0] = Layer(
        Handle(
            lambda: np.pad(weight.read(), ((0, 0), (0, count))),
            lambda values: weight.write(values[:, :-count]),
        ),
        Handle(lambda: np.concatenate([bias.read(), constants.read()]), write_bias),
    )
    stage.form, backbone.constants = str(int(stage.form) + count), count
