"""The collector's view of a policy."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from rllib_ext.actions import Choices
from rllib_ext.actions.kinds import DiscretePart, FloatPart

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
        choices, actions = self.choices, []
        for own in choices.restrictions:
            if isinstance(part := own.part, DiscretePart):
                actions.append(part.at_random(choices.allowed(waiting.observations, own), self.rng))
            elif isinstance(part, FloatPart):
                scaled = self.normalized and choices.actions.scales(part)
                actions.append(part.at_random(len(waiting.slots), scaled, self.rng))
        return Decision(actions, {})
