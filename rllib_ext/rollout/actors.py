"""The collector's view of a policy."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from rllib_ext.ragged import Choices
from rllib_ext.ragged.actions import ActionPart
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
                actions.append(self._floats(limits.part, count))
                continue
            allowed = self.choices.allowed(waiting.observations, limits)
            scores = self.rng.random(allowed.shape) + allowed
            branches = [
                part.argmax(axis=1) for part in np.split(scores, counts.cumsum()[:-1], axis=1)
            ]
            actions.append(np.stack(branches, axis=1) if leaf.shape else branches[0])
        return Decision(actions, {})

    def _floats(self, part: ActionPart, count: int) -> np.ndarray:
        leaf = part.leaf
        assert isinstance(leaf, Numbers)
        shape = (count, *leaf.shape)
        values = np.where(leaf.bounded, self.rng.uniform(-1, 1, shape), self.rng.normal(size=shape))
        if not (self.normalized and self.choices.actions.scales(part)):
            values = part.to_env(values, scale=True, clip=True)
        return values.reshape(count, -1).astype(np.float32)
