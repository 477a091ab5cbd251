"""Layer norms for RLlib's `FullyConnectedNetwork`, placed as in an RLModule's encoder."""

from itertools import count, takewhile
from typing import Any

from torch import nn

#: That of RLlib's RLModules.
_EPSILON = 1e-3


def keras_tower(backbone: Any, prefix: str) -> list[Any]:
    """The hidden layers of the policy, under "fc_", or those of the value, under "fc_value_"."""
    layers = {layer.name: layer for layer in backbone.base_model.layers}
    names = takewhile(layers.__contains__, (f"{prefix}{number}" for number in count(1)))
    return [layers[name] for name in names]


def add_layer_norms(backbone: Any) -> None:
    """Before the activation of each hidden layer."""
    if isinstance(backbone, nn.Module):
        for tower in (backbone._hidden_layers, backbone._value_branch_separate):
            for layer in tower or ():  # type: ignore[union-attr]
                layer._model.insert(1, nn.LayerNorm(layer._model[0].out_features, _EPSILON))
        return
    from .legacy_keras import legacy_keras  # It loads TensorFlow.

    for layer in (*keras_tower(backbone, "fc_"), *keras_tower(backbone, "fc_value_")):
        layer.norm = legacy_keras().layers.LayerNormalization(epsilon=_EPSILON)
        with legacy_keras().backend.name_scope(f"{layer.name}_norm"):
            layer.norm.build((None, layer.units))
        layer.activation = _AfterNorm(layer.norm, layer.activation)


class _AfterNorm:
    """A Keras model is fixed once it is built, but each layer looks up its activation anew."""

    def __init__(self, norm: Any, activation: Any) -> None:
        self.norm, self.activation = norm, activation

    def __call__(self, x: Any) -> Any:
        return self.activation(self.norm(x))


def keras_activation(layer: Any) -> Any:
    """That of a dense layer, without its `norm`."""
    return layer.activation.activation if hasattr(layer, "norm") else layer.activation
