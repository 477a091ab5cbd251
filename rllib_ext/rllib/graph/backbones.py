"""Each of RLlib's backbones, from the entity network's features to the head's inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rllib_ext.actions import ActionLayout
from rllib_ext.models.backends.onnx_ops import OnnxOps, Value
from rllib_ext.models.encoder.last_action import coded_action
from rllib_ext.models.layer_norms import keras_tower

from .layers import Memory, UnknownLayer, beside, keras_layers, torch_layers, torch_weight


def _with_history(ops: OnnxOps, backbone: Any, actions: ActionLayout, x: Value) -> Value:
    """`x` with the last action and reward, as RLlib's LSTM wrapper reads them."""
    parts = [x]
    if backbone.use_prev_action:
        last = [
            ops.input(f"prev_action_{index}", "float32", ("batch", part.leaf.size))
            for index, part in enumerate(actions.parts)
        ]
        parts.append(coded_action(ops, actions, last))
    if backbone.use_prev_reward:
        parts.append(ops.reshape(ops.input("prev_reward", "float32", ("batch",)), (-1, 1)))
    return ops.concat(parts)


def torch_modelv2(memory: Memory, model: Any, features: Value) -> tuple[Value, Callable[[], Value]]:
    """The outputs, and what adds the value branch."""
    ops, backbone = memory.ops, _plain_or_lstm(model)
    hidden = torch_layers(ops, backbone._hidden_layers, features)
    if hasattr(backbone, "lstm"):
        hidden = memory.torch_step(
            backbone.lstm, _with_history(ops, backbone, model.network.actions, hidden), "hc"
        )
        return torch_layers(ops, backbone._logits_branch, hidden), lambda: torch_layers(
            ops, backbone._value_branch, hidden
        )
    outputs = torch_layers(ops, backbone._logits, hidden) if backbone._logits else hidden
    if backbone.free_log_std:
        outputs = beside(ops, outputs, torch_weight(ops, backbone._append_free_log_std.log_std))

    def value() -> Value:
        separate = backbone._value_branch_separate
        return torch_layers(
            ops,
            backbone._value_branch,
            torch_layers(ops, separate, features) if separate else hidden,
        )

    return outputs, value


def tf_modelv2(
    memory: Memory, model: Any, features: Value, weight: Callable[[Any], Value]
) -> tuple[Value, Callable[[], Value]]:
    ops, backbone = memory.ops, _plain_or_lstm(model)
    named = backbone.base_model.get_layer

    def through(x: Value, *chosen: Any) -> Value:
        return keras_layers(ops, list(chosen), x, weight)

    hidden = through(features, *keras_tower(backbone, "fc_"))
    if recurrent := getattr(backbone, "_rnn_model", None):
        cell, x = (
            recurrent.get_layer("lstm").cell,
            _with_history(ops, backbone, model.network.actions, hidden),
        )
        fed = ops.linear(x, weight(cell.kernel), weight(cell.bias))
        hidden = memory.step(
            lambda h: fed + ops.linear(h, weight(cell.recurrent_kernel)), cell.units
        )
        return through(hidden, recurrent.get_layer("logits")), lambda: through(
            hidden, recurrent.get_layer("values")
        )
    outputs = through(hidden, named("fc_out"))
    if hasattr(backbone, "log_std_var"):
        outputs = beside(ops, outputs, weight(backbone.log_std_var))
    separate = keras_tower(backbone, "fc_value_")
    return outputs, lambda: through(
        through(features, *separate) if separate else hidden, named("value_out")
    )


def _plain_or_lstm(model: Any) -> Any:
    if model.model_config.get("use_attention"):
        raise UnknownLayer("RLlib's attention over time")
    if not type(model.backbone).__module__.startswith("ray."):
        raise UnknownLayer(f"The backbone {type(model.backbone).__name__}")
    return model.backbone


def module_encoder(memory: Memory, encoder: Any, features: Value) -> Value:
    if not hasattr(encoder, "lstm"):
        return torch_layers(memory.ops, encoder, features)
    return memory.torch_step(
        encoder.lstm, torch_layers(memory.ops, encoder.tokenizer, features), "ch"
    )


def module_head(ops: OnnxOps, head: Any, hidden: Value, width: int) -> Value:
    """`width` is that of the output."""
    if not type(head).__module__.startswith("ray."):
        raise UnknownLayer(f"The layer {type(head).__name__}")
    outputs = torch_layers(ops, head.net, hidden)
    if hasattr(head, "log_std"):
        outputs = beside(ops, outputs, torch_weight(ops, head.log_std))
    if not head.clip_log_std:
        return outputs
    limit, means = float(head.log_std_clip_param), ops.columns(outputs, 0, width // 2)
    return ops.concat([means, ops.clip(ops.columns(outputs, width // 2, width), -limit, limit)])


def q_values(ops: OnnxOps, module: Any, hidden: Value, score: Callable[[Value], Value]) -> Value:
    advantages, choices = (
        score(torch_layers(ops, module.af.net, hidden)),
        module.network.actions.parts[0].width,
    )
    if module.num_atoms > 1:  # What dueling adds to every atom alike, the softmax takes away.
        chances = ops.node("Softmax", ops.reshape(advantages, (-1, module.num_atoms)))
        atoms = np.linspace(module.v_min, module.v_max, module.num_atoms)[:, None]
        return ops.reshape(ops.linear(chances, ops.lift(atoms, "float32")), (-1, choices))
    if not module.uses_dueling:
        return advantages
    centred: Value = advantages - ops.row_sum(advantages) / choices
    return centred + torch_layers(ops, module.vf.net, hidden)
