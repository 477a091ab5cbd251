"""The layers of RLlib's backbones, read from live torch and Keras objects."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from rllib_ext.errors import SettingError
from rllib_ext.models.backends.onnx_ops import OnnxOps, Read, Value
from rllib_ext.models.layer_norms import keras_activation

#: By torch's class name or Keras's function name, in lower case.
_ACTIVATIONS = {
    "tanh": "Tanh",
    "relu": "Relu",
    "elu": "Elu",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "leakyrelu": "LeakyRelu",
}


class UnknownLayer(SettingError):
    def __init__(self, layer: Any) -> None:
        super().__init__(f"{layer} cannot be exported: it has no ONNX form in rllib_ext.")
        self.layer = layer


#: The arguments of torch's layers that ONNX's take too, all as `alpha`.
_ALPHAS = ("negative_slope", "alpha")
#: With any other value, a layer computes what its ONNX form does not.
_PLAIN_ARGUMENTS = {"approximate": "none", "beta": 1.0, "threshold": 20.0}


def activate(ops: OnnxOps, name: str, x: Value, **attributes: float) -> Value:
    if name in ("linear", "identity"):
        return x
    if name in ("swish", "silu"):
        return x * ops.node("Sigmoid", x)
    if name == "mish":  # Its own operator is too new for Unity.
        return x * ops.node("Tanh", ops.node("Softplus", x))
    if name == "gelu":
        return x * (ops.node("Erf", x * 0.5**0.5) + 1.0) * 0.5
    if name not in _ACTIVATIONS:
        raise UnknownLayer(f"The layer {name!r}")
    return ops.node(_ACTIVATIONS[name], x, dtype=None, **attributes)


def read_tensor(tensor: Any) -> np.ndarray:
    return np.asarray(tensor.numpy(force=True))


def torch_weights(module: nn.Module) -> dict[str, Read]:
    tensors = module.state_dict(keep_vars=True)
    return {name: partial(read_tensor, own) for name, own in tensors.items()}


def torch_weight(ops: OnnxOps, tensor: Any) -> Value:
    return ops.parameter(partial(read_tensor, tensor))


def torch_layers(ops: OnnxOps, module: nn.Module, x: Value) -> Value:
    """Every layer of a plain stack, in the order in which they were added."""
    for layer in module.modules():
        if not type(layer).__module__.startswith(("torch.", "ray.", "rllib_ext.")):
            raise UnknownLayer(f"The layer {type(layer).__name__}")
        if isinstance(layer, nn.Linear):
            bias = None if layer.bias is None else torch_weight(ops, layer.bias)
            x = ops.linear(x, torch_weight(ops, layer.weight), bias, transposed=True)
        elif isinstance(layer, nn.LayerNorm):
            x = ops.layer_norm(
                x, torch_weight(ops, layer.weight), torch_weight(ops, layer.bias), layer.eps
            )
        elif not isinstance(layer, nn.Sequential) and not list(layer.children()):
            if any(getattr(layer, name, own) != own for name, own in _PLAIN_ARGUMENTS.items()):
                raise UnknownLayer(f"The layer {layer}")
            slopes = [float(getattr(layer, name)) for name in _ALPHAS if hasattr(layer, name)]
            alpha = {"alpha": slopes[0]} if slopes else {}
            x = activate(ops, type(layer).__name__.lower().removeprefix("quick"), x, **alpha)
    return x


def keras_layers(
    ops: OnnxOps, layers: list[Any], x: Value, weight: Callable[[Any], Value]
) -> Value:
    for layer in layers:
        x = ops.linear(x, weight(layer.kernel), weight(layer.bias))
        if norm := getattr(layer, "norm", None):
            x = ops.layer_norm(x, weight(norm.gamma), weight(norm.beta), norm.epsilon)
        function = keras_activation(layer)  # One of the user's own may have any name.
        if not getattr(function, "__module__", "").startswith(("tensorflow.", "tf_keras.")):
            raise UnknownLayer(f"The activation {function!r}")
        x = activate(ops, getattr(function, "__name__", repr(function)), x)
    return x


def beside(ops: OnnxOps, x: Value, vector: Value) -> Value:
    """`x` with the same `vector` after each row."""
    return ops.concat([x, ops.columns(x, 0, 1) * 0.0 + vector])


class Memory:
    """Adds an LSTM step to a graph, with `state_in_N` and `state_out_N` in RLlib's order."""

    def __init__(self, ops: OnnxOps) -> None:
        self.ops = ops
        self.sizes: list[int] = []

    def step(self, gates: Callable[[Value], Value], size: int, order: str = "hc") -> Value:
        """`gates(h)` gives the input, forget, cell and output gates, side by side."""
        ops, first = self.ops, len(self.sizes)
        self.sizes += [size, size]
        numbers = {name: first + order.index(name) for name in "hc"}
        given = {
            name: ops.input(f"state_in_{numbers[name]}", "float32", ("batch", size))
            for name in order
        }
        joined = gates(given["h"])
        admit, keep, cell, show = (ops.columns(joined, i * size, (i + 1) * size) for i in range(4))
        sigmoid, tanh = partial(ops.node, "Sigmoid"), partial(ops.node, "Tanh")
        new = {"c": sigmoid(keep) * given["c"] + sigmoid(admit) * tanh(cell)}
        new["h"] = sigmoid(show) * tanh(new["c"])
        for name in order:
            ops.output(f"state_out_{numbers[name]}", new[name], ("batch", size))
        return new["h"]

    def torch_step(self, lstm: Any, x: Value, order: str) -> Value:
        def affine(values: Value, kind: str) -> Value:
            weights = (getattr(lstm, f"{name}_{kind}_l0") for name in ("weight", "bias"))
            weight, bias = (torch_weight(self.ops, tensor) for tensor in weights)
            return self.ops.linear(values, weight, bias, transposed=True)

        return self.step(lambda h: affine(x, "ih") + affine(h, "hh"), lstm.hidden_size, order)
