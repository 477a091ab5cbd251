"""Trained policies, from a live algorithm or a checkpoint. Reading one starts no Ray."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.tune import Checkpoint, Result

from rllib_ext.errors import SettingError
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.steps import NEEDS_A_RUNNER
from rllib_ext.rollout.records import Waiting
from rllib_ext.rollout.samplers import ModelSampler

from .checkpoints import path_of
from .saved import Saved
from .stacks import stack_of
from .supervision import supervisor_of

#: A live algorithm, or whatever names a checkpoint. A result has it as its `checkpoint`.
type Source = Algorithm | Checkpoint | Result | str | os.PathLike[str]


class Trained(Saved):
    """`config`, and each learned policy: a ModelV2 `Policy` or an `RLModule`."""

    def __init__(self, source: Any) -> None:
        self.algo: Any = None
        if (path := path_of(source)) is not None:
            super().__init__(path)
        elif hasattr(source, "env_runner_group"):
            self.algo, self.config, self.manifest = source, source.config, {}
            self.stack = stack_of(self.config)
        else:
            raise SettingError(
                f"Expected an Algorithm, a Checkpoint or a path, not a {type(source).__name__}."
            )

    def _policy(self, policy_id: str, spaces: tuple[Any, Any] | None) -> Any:
        if not self.algo:
            return super()._policy(policy_id, spaces)
        policy = self.stack.live_policy(self.algo, policy_id)
        if supervisor := supervisor_of(self.algo):
            supervisor.lent.note_all()
        return policy

    def sampler(
        self, policy: Any, explore: bool, seed: Any = None, compiled: bool = True
    ) -> ModelSampler:
        """`compiled` allows onnxruntime to stand in for the framework."""
        return self.stack.sampler(policy, self.config, explore, seed, not compiled)


def first_steps(batch: RaggedBatch) -> Waiting:
    """As if each observation were a new agent's first."""
    slots = np.arange(len(batch))
    return Waiting(slots, slots, batch, None, np.ones(len(batch), bool), np.zeros(len(batch)))


def compute_actions(
    source: Source,
    observations: Sequence[Any],
    *,
    policy_id: str | None = None,
    explore: bool = False,
    infos: Sequence[Any] | None = None,
) -> list[Any]:
    """Decide for raw observations, with a policy that has no memory.

    Args:
        source: A live `Algorithm`, a checkpoint, a run's folder, or the result of `algo.save()`.
        observations: As the environment gives them.
        policy_id: Which policy, if several are trained.
        explore: Whether to sample actions, instead of taking the likeliest.
        infos: One for each observation, if the environment puts its action masks there.

    Returns:
        An action for each observation, as the environment takes it.

    Example:
        >>> from rllib_ext import default_config
        >>> from rllib_ext.envs import RPG
        >>> algo, env = default_config(RPG).build_algo(), RPG()
        >>> [action] = compute_actions(algo, [env.reset()[0]])
        >>> action in env.action_space
        True
        >>> algo.stop()
    """
    trained = Trained(source)
    sampler = trained.sampler(trained.policy(trained.policy_id(policy_id)), explore, compiled=False)
    if sampler.history or sampler.actor.states.initial:  # type: ignore[attr-defined]
        raise SettingError(NEEDS_A_RUNNER)
    batch = sampler.layout.pack(observations)
    if not len(batch):
        return []
    name = "observation {} of the batch".format
    if infos is not None:
        if len(infos) != len(batch):
            raise SettingError(f"There are {len(infos)} infos for {len(batch)} observations.")
        batch = sampler.choices.with_info_masks(batch, infos, name)
    sampler.choices.check(batch, name)
    actions = sampler.actor.decide(first_steps(batch)).actions
    return sampler.actions.split(
        sampler.actions.to_env(actions, sampler.normalize_actions, clip=True)
    )
