"""Small functions, by tensor name, that fill a model's inputs and apply its outputs."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rllib_ext.errors import FormatError


@dataclass
class Batch:
    """The agents of one decision. Every array has a row for each."""

    agent_ids: Sequence[Hashable]
    #: By input name.
    observations: Mapping[str, np.ndarray]
    #: Flat, with 1 for what is allowed; None if no agent gave one.
    action_masks: np.ndarray | None
    rng: np.random.Generator
    deterministic: bool
    #: What these agents carry from one decision to the next. Appliers replace its arrays.
    memory: dict[str, np.ndarray] = field(default_factory=dict)
    #: The parts of the action, which appliers fill.
    actions: dict[Any, np.ndarray] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return len(self.agent_ids)


Generate = Callable[[Batch], np.ndarray]
Apply = Callable[[np.ndarray, Batch], None]


class TensorGenerator(dict[str, Generate]):
    """A dict from each input's name to a `function(batch)` that gives its tensor.

    A `ModelRunner` has one as its `generator`, and adds its argument `generators` to it.

    Example:
        >>> generators = TensorGenerator(prev_reward=lambda batch: np.zeros(batch.size, "float32"))
    """

    def require(self, inputs: Iterable[str]) -> None:
        if missing := [name for name in inputs if name not in self]:
            raise FormatError(
                f"The model has inputs with no generator: {', '.join(missing)}. Pass "
                f"generators={{{missing[0]!r}: function}}."
            )

    def generate(self, inputs: Iterable[str], batch: Batch) -> dict[str, np.ndarray]:
        return {name: self[name](batch) for name in inputs}


class TensorApplier(dict[str, Apply]):
    """A dict from each output's name to a `function(tensor, batch)` that reads it.

    A `ModelRunner` has one as its `applier`, and adds its argument `appliers` to it. The functions
    run in the order in which they were added.

    Example:
        >>> appliers = TensorApplier(summary=lambda tensor, batch: print(batch.agent_ids, tensor))
    """

    def apply(self, outputs: Sequence[np.ndarray], batch: Batch) -> None:
        for function, tensor in zip(self.values(), outputs, strict=True):
            function(tensor, batch)


def batch_size(batch: Batch) -> np.ndarray:
    return np.array([batch.size])


def sequence_length(batch: Batch) -> np.ndarray:
    return np.array([1])


def observation(name: str) -> Generate:
    """A vector, visual or entity observation, which the runner has checked and batched."""
    return lambda batch: batch.observations[name]


def recalled(name: str) -> Generate:
    """A recurrent state or the previous action; zeros for a new agent."""
    return lambda batch: batch.memory[name]


def action_mask(width: int) -> Generate:
    def generate(batch: Batch) -> np.ndarray:
        masks = batch.action_masks
        return np.ones((batch.size, width), np.float32) if masks is None else masks

    return generate


def normal_noise(width: int) -> Generate:
    """Zeros where the runner is deterministic."""

    def generate(batch: Batch) -> np.ndarray:
        shape = (batch.size, width)
        return (
            np.zeros(shape, np.float32)
            if batch.deterministic
            else batch.rng.standard_normal(shape, np.float32)
        )

    return generate


def remember(name: str) -> Apply:
    def apply(tensor: np.ndarray, batch: Batch) -> None:
        batch.memory[name] = tensor

    return apply


def keep_action(number: int) -> Apply:
    def apply(tensor: np.ndarray, batch: Batch) -> None:
        batch.actions[number] = tensor

    return apply
