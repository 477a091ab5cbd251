"""An exported policy in the collector."""

from typing import Any

import numpy as np

from rllib_ext.errors import DivergenceError, SpaceError
from rllib_ext.inference.exported import ExportedPolicy
from rllib_ext.inference.model import NotFinite
from rllib_ext.inference.tensors import Batch
from rllib_ext.ragged.action_nodes import Reread
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Leaf
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import column_name
from rllib_ext.ragged.spaces import describe
from rllib_ext.ragged.steps import AGENT
from rllib_ext.rollout.actors import Decision
from rllib_ext.rollout.records import Waiting
from rllib_ext.rollout.samplers import ModelSampler


class FrozenActor:
    def __init__(self, policy: ExportedPolicy, seed: Any, explore: bool) -> None:
        self.policy, self.rng, self.explore = policy, np.random.default_rng(seed), explore
        policy.generator["prev_reward"] = lambda batch: batch.observations["prev_reward"]
        policy.generator[AGENT] = lambda batch: policy.steps.agent_numbers(
            [getattr(own, "agent_id", own) for own in batch.agent_ids]
        )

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
        return Decision(self.policy.parts(batch), {})


def frozen_sampler(
    name: str, policy: ExportedPolicy, spaces: tuple[Any, Any], seed: Any, explore: bool
) -> ModelSampler:
    """Observations are checked against the file's own space, as they come."""
    theirs, ours = map(_taken, (policy.action_layout.root, describe(spaces[1], root_name="action")))
    if theirs != ours:
        raise SpaceError(
            f"The exported policy {name!r} makes {theirs}, but its agents take {ours}."
        )
    return ModelSampler(policy.choices, FrozenActor(policy, seed, explore), policy.normalize, True)


def _taken(root: Node) -> list[tuple[str, str]]:
    """The arrays of an action, as an environment takes them."""
    nodes = ((path, own.leaf if isinstance(own, Reread) else own) for path, own in walk(root))
    return [(column_name(path, "action"), str(own)) for path, own in nodes if isinstance(own, Leaf)]
