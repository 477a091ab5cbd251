"""A live model's weights as arrays, whatever its framework."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rllib_ext.models.encoder.axes import Axis, Label


@dataclass(frozen=True)
class Handle:
    """Reads and writes one weight. A matrix is shaped (inputs, outputs)."""

    read: Callable[[], np.ndarray]
    write: Callable[[np.ndarray], None]

    def transposed(self) -> "Handle":
        return Handle(lambda: self.read().T, lambda values: self.write(values.T))


def torch_handle(tensor: torch.Tensor) -> Handle:
    @torch.no_grad()
    def write(values: np.ndarray) -> None:
        tensor.copy_(torch.from_numpy(np.array(values)))

    return Handle(lambda: tensor.numpy(force=True).copy(), write)


def tf_handle(variable: Any, session: Any) -> Handle:
    """`session` is that of a TensorFlow 1 policy."""

    def write(values: np.ndarray) -> None:
        values = values.astype(variable.dtype.name)
        if session:
            session.run(variable.initializer, {variable.initializer.inputs[1]: values})
        else:
            variable.assign(values)

    return Handle(lambda: np.array(session.run(variable) if session else variable.numpy()), write)


@dataclass(eq=False)
class Layer:
    """A `Role`, with the weights that it names."""

    weight: Handle | None
    bias: Handle | None = None
    inputs: Axis | None = None
    outputs: Axis | None = None
    is_added: bool = False
    added_to: Label | None = None

    @property
    def handles(self) -> list[Handle]:
        return [own for own in (self.weight, self.bias) if own]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [own.read().shape for own in self.handles]

    def clear(self) -> None:
        for own in self.handles:
            own.write(np.zeros_like(own.read()))


@dataclass(eq=False)
class Stage:
    """One step of a backbone. Two compute the same from equal weights if their `form` is equal."""

    form: str
    layers: list[Layer] = field(default_factory=list)


@dataclass
class Backbone:
    """From the features to the head's inputs, and to the value. The two may share stages."""

    policy: list[Stage]
    value: list[Stage]
    #: Where it has `free_log_std`: how many of the last outputs are constants.
    constants: int = 0
