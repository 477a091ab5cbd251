"""Trained policies, from a live algorithm or a checkpoint. Reading one starts no Ray."""

import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune import Checkpoint, Result

from rllib_ext.errors import DivergenceError, FormatError, InputError, SettingError, suggestion
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.steps import NEEDS_A_RUNNER
from rllib_ext.rollout.records import Waiting
from rllib_ext.rollout.return_scale import ReturnScale
from rllib_ext.rollout.samplers import ModelSampler

from .api_stack import unpickled
from .checkpoints import find_checkpoint, path_of
from .divergence import are_finite
from .heuristics import scripts
from .registry import register
from .stacks import stack_of
from .supervision import supervisor_of
from .supervisor import STATE_KEY

#: A live algorithm, or whatever names a checkpoint. A result has it as its `checkpoint`.
Source: TypeAlias = Algorithm | Checkpoint | Result | str | os.PathLike[str]


class Trained:
    """`config`, and each learned policy: a ModelV2 `Policy` or an `RLModule`."""

    def __init__(self, source: Any) -> None:
        self.algo, self.manifest = None, dict[str, Any]()
        if (path := path_of(source)) is not None:
            self.folder, self.manifest = find_checkpoint(path)
            sys.path += [
                path for path in self.manifest.get("source_folders", ()) if path not in sys.path
            ]
            register()
            self.config = self._read(self._stored_config)
        elif hasattr(source, "env_runner_group"):
            self.algo, self.config = source, source.config
        else:
            raise SettingError(
                f"Expected an Algorithm, a Checkpoint or a path, not a {type(source).__name__}."
            )
        self.stack = stack_of(self.config)

    def _read(self, read: Any) -> Any:
        try:
            return read()
        except InputError:
            raise
        except ImportError as error:
            raise FormatError(
                f"The checkpoint {self.folder} needs code that is not here: {error}"
            ) from error
        except (OSError, EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
            raise FormatError(f"The checkpoint {self.folder} is damaged: {error!r}") from error

    def _stored_config(self) -> Any:
        if (arguments := self.folder / "class_and_ctor_args.pkl").exists():
            stored = unpickled(arguments)["ctor_args_and_kwargs"][0][0]
        else:
            stored = unpickled(self.folder / "algorithm_state.pkl")["config"]
        return (AlgorithmConfig.from_state(stored) if isinstance(stored, dict) else stored).copy(
            copy_frozen=False
        )

    def policy_id(self, wanted: str | None) -> str:
        """`wanted`, or else the one policy that is trained."""
        learned, candidates = learned_ids(self.config), trained_ids(self.config)
        if wanted in learned or (wanted is None and len(candidates) == 1):
            return str(wanted or candidates[0])
        raise SettingError(f"Name a learned policy, not {wanted!r}. {suggestion(wanted, learned)}")

    def policy(self, policy_id: str, spaces: tuple[Any, Any] | None = None) -> Any:
        """A checkpoint's weights may be put to work on other `spaces`, such as longer lists."""
        if self.algo:
            policy = self.stack.live_policy(self.algo, policy_id)
            if supervisor := supervisor_of(self.algo):
                supervisor.lent.note_all()
        else:
            policy = self._read(lambda: self.stack.stored_policy(self.folder, policy_id, spaces))
        if not are_finite(self.stack.weights_of(policy)):
            raise DivergenceError(
                f"The weights of {policy_id} are not finite: its training has diverged."
            )
        return policy

    def return_scale(self, policy_id: str) -> ReturnScale:
        """The units of a checkpoint's values. Where it has none, they are the environment's."""
        state = self._read(lambda: unpickled(self.folder / "algorithm_state.pkl"))
        stored = state.get(STATE_KEY, {}).get("return_scales", {})
        return ReturnScale(**stored.get(policy_id, {"adapts": False}))

    def sampler(
        self, policy: Any, explore: bool, seed: Any = None, compiled: bool = True
    ) -> ModelSampler:
        """`compiled` allows onnxruntime to stand in for the framework."""
        return self.stack.sampler(policy, self.config, explore, seed, not compiled)


def learned_ids(config: Any) -> list[str]:
    """The policies that have weights, such as self-play's snapshots."""
    return [key for key in config.policies if key not in scripts(config)]


def trained_ids(config: Any) -> list[str]:
    trained = config.policies_to_train
    return learned_ids(config) if trained is None or callable(trained) else list(trained)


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
