"""The collector's view of a policy."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from rllib_ext.ragged import Choices
from rllib_ext.ragged.leaves import Numbers

from .records import Waiting


class Decision(NamedTuple):
    #: An array for each part of the action space, as the policy makes them.
    actions: list[np.ndarray]
    #: Whatever else a learner needs, with one item for each agent.
    extras: dict[Any, np.ndarray]


class Actor(Protocol):
    def decide(self, waiting: Waiting) -> Decision: ...


class RandomActor:
    """Draws evenly among the allowed actions. `normalized` is how its floats will be read."""

    def __init__(self, choices: Choices, normalized: bool, seed: Any) -> None:
        self.choices, self.normalized = choices, normalized
        self.rng = np.random.default_rng(seed)

    def decide(self, waiting: Waiting) -> Decision:
        count, actions = len(waiting.slots), []
        for limits in self.choices.limits:
            leaf, counts = limits.part.leaf, limits.part.counts
            if counts is None:
                assert isinstance(leaf, Numbers)
                actions.append(self._floats(leaf, count))
                continue
            allowed = self.choices.allowed(waiting.observations, limits)
            scores = self.rng.random(allowed.shape) + allowed
            branches = [
                part.argmax(axis=1) for part in np.split(scores, counts.cumsum()[:-1], axis=1)
            ]
            actions.append(np.stack(branches, axis=1) if leaf.shape else branches[0])
        return Decision(actions, {})

    def _floats(self, leaf: Numbers, count: int) -> np.ndarray:
        shape = (count, leaf.size)
        if self.normalized and leaf.bounded.all():
            return self.rng.uniform(-1, 1, shape).astype(np.float32)
        low, high, bounded = leaf.low.ravel(), leaf.high.ravel(), leaf.bounded.ravel()
        even = self.rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 0), shape)
        return np.where(bounded, even, self.rng.normal(size=shape).clip(low, high)).astype(
            np.float32
        )
