"""An exported policy in the collector."""

from typing import Any

import numpy as np

from rllib_ext.actions import ActionLayout
from rllib_ext.errors import DivergenceError, SpaceError
from rllib_ext.inference.exported import ExportedPolicy
from rllib_ext.inference.model import NotFinite
from rllib_ext.inference.tensors import Batch
from rllib_ext.rollout.actors import Decision
from rllib_ext.rollout.records import Waiting
from rllib_ext.rollout.samplers import ModelSampler


class FrozenActor:
    def __init__(self, policy: ExportedPolicy, seed: Any) -> None:
        self.policy, self.rng, self.explore = policy, np.random.default_rng(seed), True
        policy.generator["prev_reward"] = lambda batch: batch.observations["prev_reward"]

    def decide(self, waiting: Waiting) -> Decision:
        inputs = {**waiting.observations.as_dict(), "prev_reward": waiting.rewards}
        forbidden = waiting.observations.forbidden
        masks = None if forbidden is None else ~forbidden[:, self.policy.is_choice]
        batch = Batch(waiting.agent_episodes.tolist(), inputs, masks, self.rng, not self.explore)
        try:
            self.policy.run(batch, waiting.slots, waiting.fresh)
        except NotFinite as error:
            agent = waiting.agent_episodes[error.rows[0]]
            raise DivergenceError(
                f"An exported policy's outputs are not finite ({agent})."
            ) from None
        return Decision(list(batch.actions.values()), {})


def frozen_sampler(
    name: str, policy: ExportedPolicy, spaces: tuple[Any, Any], seed: Any
) -> ModelSampler:
    """Observations are checked against the file's own space, as they come."""
    theirs, ours = (
        [(part.name, str(part.leaf)) for part in actions.parts]
        for actions in (policy.action_layout, ActionLayout(spaces[1]))
    )
    if theirs != ours:
        raise SpaceError(
            f"The exported policy {name!r} makes {theirs}, but its agents take {ours}."
        )
    return ModelSampler(policy.choices, FrozenActor(policy, seed), policy.normalize, True)
