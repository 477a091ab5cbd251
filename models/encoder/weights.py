"""Declarations of weights, which each framework then creates, and the layers made from them."""

import re
from copy import copy
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import numpy as np

from .axes import Axis, Label, width_of
from .ops import Ops, Tensor
from .statistics import NAME, Statistics


@dataclass(frozen=True)
class Initial:
    """A weight starts as `mean + deviation * standard normal`."""

    shape: tuple[int, ...]
    deviation: float | np.ndarray = 0.0
    mean: float = 0.0


@dataclass(frozen=True)
class Role:
    """What a `weight`, shaped (inputs, outputs), and its `bias` stand for. Either may be absent.

    An axis that is None has no names, and a weight with neither may have any shape.
    """

    weight: str | None
    bias: str | None = None
    inputs: Axis | None = None
    outputs: Axis | None = None
    #: Whether the result is added to another, so that zeros leave the network as it was.
    is_added: bool = False
    #: The layer whose result that is, if it is a layer's.
    added_to: Label | None = None


class Weights:
    """Collects weights, constants and statistics under names that every framework accepts."""

    def __init__(self) -> None:
        self.trainable: dict[str, Initial] = {}
        self.constants: dict[str, np.ndarray] = {}
        self.statistics: dict[str, Statistics] = {}
        #: By label, the layers whose axes have names. Other weights are only in `labels`.
        self.roles: dict[Label, Role] = {}
        #: By the name of each weight and of each table of statistics.
        self.labels: dict[str, Label] = {}
        #: By the name of a table of statistics, what its columns stand for.
        self.columns: dict[str, Axis] = {}
        #: The encoders from the option `encoders`, which may hold weights of their own.
        self.users_own: dict[Label, Any] = {}
        #: The same in every copy of a network, such as its target network.
        self.origin = uuid4()
        self._prefix, self._taken = "", set[Label]()
        self.label: Label = ()

    def under(self, name: str, label: str | None = None) -> "Weights":
        """A view that adds to the same collection, with a longer prefix.

        A `name` that holds a place in some order needs a `label` that does not.
        """
        view = copy(self)
        view.label = (*self.label, label or name)
        view._prefix = self._prefix + re.sub(r"[^A-Za-z0-9]", "_", name.replace("[]", "_row")) + "/"
        return view

    @property
    def field(self) -> str:
        """In the view that a field's encoder is given, that field's name."""
        return self.label[-1]

    def add(self, name: str, initial: Initial) -> str:
        name = self._labelled(name)
        self.trainable[name] = initial
        return name

    def declare(self, role: Role) -> Label:
        label = self.labels[str(role.weight or role.bias)]
        self.roles[label] = role
        return label

    def constant(self, name: str, value: Any, dtype: str = "float32") -> str:
        name = self._unused(name)
        self.constants[name] = np.array(value, dtype)
        return name

    def running(self, statistics: Statistics, columns: Axis) -> str:
        name = self._labelled(NAME)
        self.statistics[name], self.columns[name] = statistics, columns
        return name

    def _labelled(self, name: str) -> str:
        label = (*self.label, name)
        while label in self._taken:
            label = (*label, "again")
        self._taken.add(label)
        name = self._unused(name)
        self.labels[name] = label
        return name

    def _unused(self, name: str) -> str:
        name = self._prefix + name
        while name in self.trainable or name in self.constants or name in self.statistics:
            name += "_"
        return name


class Linear:
    """An affine layer. `gain` is the variance it passes on; the last `muted` inputs start at 0.

    `added` says that its result is added to that of another layer, or if True, to any other.
    """

    def __init__(
        self,
        weights: Weights,
        inputs: int | Axis,
        outputs: int | Axis,
        gain: float = 2.0,
        muted: int = 0,
        added: "Linear | bool" = False,
    ) -> None:
        axes = [own if isinstance(own, tuple) else None for own in (inputs, outputs)]
        inputs, outputs = width_of(inputs), width_of(outputs)
        self.inputs, live = inputs, inputs - muted
        deviation = np.sqrt(gain / max(live, 1)) * (np.arange(inputs) < live)[:, None]
        self.weight = weights.add("weight", Initial((inputs, outputs), deviation))
        self.bias = weights.add("bias", Initial((outputs,)))
        added_to = added.label if isinstance(added, Linear) else None
        self.label: Label = weights.declare(
            Role(self.weight, self.bias, axes[0], axes[1], bool(added), added_to)
        )

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(x, ops.weight(self.weight), ops.weight(self.bias))


class LayerNorm:
    def __init__(self, weights: Weights, width: int) -> None:
        self.gain = weights.add("gain", Initial((width,), mean=1.0))
        self.bias = weights.add("bias", Initial((width,)))

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.layer_norm(x, ops.weight(self.gain), ops.weight(self.bias))
