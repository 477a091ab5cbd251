"""The collector's view of a policy."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rllib_ext.actions import Choices, StructuredChoices
from rllib_ext.actions.drawing import draw_actions, require_finite
from rllib_ext.actions.kinds import Generator
from rllib_ext.errors import SettingError
from rllib_ext.ragged import RaggedBatch

from .records import Waiting


class Decision(NamedTuple):
    #: A value for each part of the action space, as the policy makes them.
    actions: list[Any]
    #: Whatever else a learner needs, with one item for each agent.
    extras: dict[Any, np.ndarray]
    #: The columns that a structured action adds to its observations.
    columns: Sequence[np.ndarray] = ()


def decision_from(
    choices: Choices, batch: RaggedBatch, outputs: Any, distribution: str, rng: Generator
) -> Decision:
    """From a model's logits, or from the summary and the columns of an action that it has drawn."""
    columns: Sequence[np.ndarray] = ()
    if isinstance(choices, StructuredChoices):
        if not isinstance(outputs, tuple):
            raise SettingError("The model must give what its ActionHead returns, unchanged.")
        outputs, *columns = outputs
        require_finite(outputs)
        actions, logp = choices.assemble(batch, columns), outputs[:, 0]
    else:
        actions, logp = draw_actions(choices.actions, outputs, distribution, rng)
    return Decision(actions, {"action_dist_inputs": outputs, "action_logp": logp}, columns)


class Actor(Protocol):
    def decide(self, waiting: Waiting) -> Decision: ...


class Recalled(NamedTuple):
    """What a model is given besides observations, with an item for each agent."""

    states: list[np.ndarray]
    #: Under RLlib's names, such as the last actions.
    inputs: dict[str, Any]


class ModelActor(Actor, Protocol):
    """One whose model can be taught."""

    def refresh(self) -> None:
        """Take the model's current weights."""

    def recall(self, waiting: Waiting) -> Recalled:
        """What `decide` would give its model now."""

    def overrule(self, slots: np.ndarray, actions: list[Any]) -> None:
        """Remember these as the agents' last actions, in place of those that it decided on."""


class RandomActor:
    """Draws evenly among the allowed actions. `normalized` is how its floats will be read."""

    def __init__(self, choices: Choices, normalized: bool, seed: Any) -> None:
        self.choices, self.normalized = choices, normalized
        self.rng = np.random.default_rng(seed)

    def decide(self, waiting: Waiting) -> Decision:
        actions, columns = self.choices.at_random(waiting.observations, self.normalized, self.rng)
        return Decision(actions, {}, columns)
