"""Declarations of weights, which each framework then creates, and the layers made from them."""

import re
from copy import copy
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import numpy as np

from .ops import Ops, Tensor
from .statistics import NAME, Statistics


@dataclass(frozen=True)
class Initial:
    """A weight starts as `mean + deviation * standard normal`."""

    shape: tuple[int, ...]
    deviation: float | np.ndarray = 0.0
    mean: float = 0.0


class Weights:
    """Collects weights, constants and statistics under names that every framework accepts."""

    def __init__(self) -> None:
        self.trainable: dict[str, Initial] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.statistics: dict[str, Statistics] = {}
        #: The same in every copy of a network, such as its target network.
        self.origin = uuid4()
        self._prefix = ""

    def under(self, name: str) -> "Weights":
        """A view that adds to the same collection, with a longer prefix."""
        view = copy(self)
        view._prefix = self._prefix + re.sub(r"[^A-Za-z0-9]", "_", name.replace("[]", "_row")) + "/"
        return view

    def add(self, name: str, initial: Initial) -> str:
        name = self._unused(name)
        self.trainable[name] = initial
        return name

    def constant(self, name: str, value: Any, dtype: str = "float32") -> str:
        name = self._unused(name)
        self.constants[name] = np.array(value, dtype)
        return name

    def running(self, statistics: Statistics) -> str:
        name = self._unused(NAME)
        self.statistics[name] = statistics
        return name

    def _unused(self, name: str) -> str:
        name = self._prefix + name
        while name in self.trainable or name in self.constants or name in self.statistics:
            name += "_"
        return name


class Linear:
    """An affine layer. `gain` is the variance it passes on; the last `muted` inputs start at 0."""

    def __init__(
        self, weights: Weights, inputs: int, outputs: int, gain: float = 2.0, muted: int = 0
    ) -> None:
        live = inputs - muted
        deviation = np.sqrt(gain / max(live, 1)) * (np.arange(inputs) < live)[:, None]
        self.weight = weights.add("weight", Initial((inputs, outputs), deviation))
        self.bias = weights.add("bias", Initial((outputs,)))

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(x, ops.weight(self.weight), ops.weight(self.bias))


class LayerNorm:
    def __init__(self, weights: Weights, width: int) -> None:
        self.gain = weights.add("gain", Initial((width,), mean=1.0))
        self.bias = weights.add("bias", Initial((width,)))

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.layer_norm(x, ops.weight(self.gain), ops.weight(self.bias))
