"""One class for each kind of action. A part is one leaf of an action space."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_ext.errors import SpaceError
from rllib_ext.ragged.leaves import Categories, Flags, Leaf, Numbers, Selection
from rllib_ext.ragged.paths import Path

#: The most choices in one discrete action.
MAX_CHOICES = 1_000_000
_LOG_SQRT_TWO_PI = 0.5 * np.log(2 * np.pi)

#: None asks for the likeliest action.
Generator = np.random.Generator | None


class ActionPart(ABC):
    #: How many numbers describe its distribution.
    width: int
    #: How many stand for one action, as the input of a model.
    coded_width: int
    #: Whether it is a Box of floats with a number that lacks a bound.
    is_open_ended = False

    def __init__(self, path: Path, leaf: Leaf, name: str) -> None:
        self.path, self.leaf, self.name = path, leaf, name
        self.dtype = np.dtype(getattr(leaf, "dtype", leaf.stored_dtype))
        #: What the environment's numbers are greater by than a policy's.
        self.starts = np.zeros(leaf.size, np.int64)

    @abstractmethod
    def policy_space(self) -> spaces.Space[Any]:
        """With no `start` and no axis but one, which RLlib's distributions can handle."""

    @cached_property
    def made_shape(self) -> tuple[int, ...]:
        """That of one action as a policy makes it."""
        return self.policy_space().shape or ()

    def head_inputs(self, entity_width: int) -> int:
        """How many numbers the backbone gives for it."""
        return self.width

    @abstractmethod
    def draw(
        self, inputs: np.ndarray, rng: Generator, squashed: bool, scored: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """From (n, `width`), actions as a policy makes them, and their log-probabilities.

        Those are zeros without `rng`, and may be unless `scored`.
        """

    @abstractmethod
    def coded(self, ops: Any, actions: Any) -> list[Any]:
        """From (n, size) floats, the pieces of (n, `coded_width`), by an encoder's `ops`."""

    @abstractmethod
    def to_env(self, actions: np.ndarray, scale: bool, clip: bool) -> np.ndarray:
        """A new array of shape (n, *shape), which an environment is free to change."""


class DiscretePart(ActionPart):
    """Branches that each take one choice: a Discrete, MultiDiscrete, MultiBinary or integer Box."""

    def __init__(self, path: Path, leaf: Leaf, name: str) -> None:
        super().__init__(path, leaf, name)
        #: The choices of each branch.
        self.counts: np.ndarray = np.full(leaf.size, 2)
        if isinstance(leaf, Categories):
            self.counts, self.starts = leaf.counts.ravel(), leaf.starts.ravel()
        elif isinstance(leaf, Numbers):
            self.starts = leaf.low.ravel().astype(np.int64)
            spans = leaf.high.ravel().astype(float) - self.starts + 1
            self.counts = spans.clip(max=2**40).astype(int)
        self.width = self.coded_width = int(self.counts.sum())
        if self.width > MAX_CHOICES:
            raise SpaceError(f"{self.name} is {leaf}, which has over {MAX_CHOICES} choices.")
        #: Where each branch starts among the choices.
        self.firsts = self.counts.cumsum() - self.counts
        self._spans = list(map(slice, self.firsts.tolist(), self.counts.cumsum().tolist()))
        self._is_shifted = bool(self.starts.any())

    def policy_space(self) -> spaces.Space[Any]:
        counts = self.counts
        return spaces.MultiDiscrete(counts) if self.leaf.shape else spaces.Discrete(counts[0])

    def mask_size(self, by_flag: bool) -> int:
        """The values of its mask. `by_flag` is Gymnasium's form, with one for each flag."""
        return self.leaf.size if by_flag and isinstance(self.leaf, Flags) else self.width

    def draw(
        self, inputs: np.ndarray, rng: Generator, squashed: bool, scored: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        drawn = [draw_categories(inputs[:, span], rng, scored) for span in self._spans]
        if not self.leaf.shape:
            return drawn[0]
        choices, scores = zip(*drawn, strict=True)
        return np.stack(choices, axis=1), sum(scores[1:], scores[0])

    def at_random(self, allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Evenly among the `allowed` choices."""
        return self.draw(rng.random(allowed.shape) + allowed, None, False, False)[0]

    def coded(self, ops: Any, actions: Any) -> list[Any]:
        pieces = []
        for branch, count in enumerate(self.counts.tolist()):
            gaps = ops.columns(actions, branch, branch + 1) - ops.cast(ops.arange(count), "float32")
            pieces.append(ops.cast(gaps * gaps < 0.5, "float32"))
        return pieces

    def to_env(self, actions: np.ndarray, scale: bool, clip: bool) -> np.ndarray:
        if self._is_shifted:
            actions = actions.reshape(-1, self.leaf.size) + self.starts
        return actions.reshape(-1, *self.leaf.shape).astype(self.dtype)


class SelectPart(DiscretePart):
    """One entity of a list. The backbone gives a query, which scores each."""

    leaf: Selection

    def __init__(self, path: Path, leaf: Selection, name: str) -> None:
        super().__init__(path, leaf, name)
        self.width *= leaf.is_bounded  # Without an `n`, no mask can cover it.

    def head_inputs(self, entity_width: int) -> int:
        return entity_width


class FloatPart(ActionPart):
    """A Box of floats, drawn from a Gaussian of means and then log deviations."""

    leaf: Numbers

    def __init__(self, path: Path, leaf: Numbers, name: str) -> None:
        super().__init__(path, leaf, name)
        self.width, self.coded_width = 2 * leaf.size, leaf.size
        self.is_open_ended = not leaf.bounded.all()

    @cached_property
    def scaling(self) -> tuple[np.ndarray, np.ndarray]:
        """What 0 stands for, and what 1 adds: each number by its own bounds."""
        low, high = self.leaf.effective_bounds
        return (low + high) / 2, np.where(self.leaf.bounded, (high - low) / 2, 1.0)

    def policy_space(self) -> spaces.Space[Any]:
        return spaces.Box(self.leaf.low.ravel(), self.leaf.high.ravel(), dtype=self.dtype.type)

    def draw(
        self, inputs: np.ndarray, rng: Generator, squashed: bool, scored: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        means, log_deviations = np.split(inputs, 2, axis=1)
        if rng is None:
            return np.tanh(means) if squashed else means, np.zeros(len(inputs), np.float32)
        if squashed:
            log_deviations = log_deviations.clip(-20, 20)
        noise = rng.standard_normal(means.shape, np.float32)
        values = means + np.exp(log_deviations) * noise
        log_densities = -0.5 * noise**2 - log_deviations - _LOG_SQRT_TWO_PI
        if squashed:
            log_densities -= 2 * (np.log(2) - values - np.logaddexp(0, -2 * values))
        return np.tanh(values) if squashed else values, log_densities.sum(axis=1, dtype=np.float32)

    def at_random(self, count: int, scaled: bool, rng: np.random.Generator) -> np.ndarray:
        """Evenly within its bounds. `scaled` says that `to_env` will scale the result."""
        shape = (count, *self.leaf.shape)
        values = np.where(self.leaf.bounded, rng.uniform(-1, 1, shape), rng.normal(size=shape))
        values = values if scaled else self.to_env(values, scale=True, clip=True)
        return values.reshape(count, self.leaf.size).astype(np.float32)

    def coded(self, ops: Any, actions: Any) -> list[Any]:
        return [actions]

    def to_env(self, actions: np.ndarray, scale: bool, clip: bool) -> np.ndarray:
        actions = actions.reshape(-1, *self.leaf.shape)
        if clip:
            centre, radius = self.scaling
            actions = centre + radius * actions if scale else actions
            actions = np.clip(actions, self.leaf.low, self.leaf.high)
        return actions.astype(self.dtype)

    def unscaled(self, actions: np.ndarray) -> np.ndarray:
        """The inverse of the scaling in `to_env`."""
        centre, radius = self.scaling
        return np.asarray((actions - centre) / np.where(radius > 0, radius, 1))


def part_for(path: Path, leaf: Leaf, name: str) -> ActionPart:
    if isinstance(leaf, Numbers) and leaf.stored_dtype.kind == "f":
        return FloatPart(path, leaf, name)
    if isinstance(leaf, Selection):
        return SelectPart(path, leaf, name)
    return DiscretePart(path, leaf, name)


def draw_categories(
    logits: np.ndarray, rng: np.random.Generator | None, scored: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """One choice for each row, with its log-probability if `scored`, and else 0.

    Without `rng`, it is the likeliest, with 0.
    """
    if rng is None or not scored:
        noisy = logits if rng is None else logits + rng.gumbel(size=logits.shape)
        return noisy.argmax(axis=1), np.zeros(len(logits), np.float32)
    shifted = logits - logits.max(axis=1, keepdims=True)
    totals = np.exp(shifted).cumsum(axis=1, dtype=np.float64)
    # `<=` steps over choices of no chance, even when the number drawn is 0.
    chosen = (totals <= rng.random((len(logits), 1)) * totals[:, -1:]).sum(axis=1)
    return chosen, shifted[np.arange(len(logits)), chosen] - np.log(totals[:, -1], dtype=np.float32)
