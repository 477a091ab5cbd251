"""Trained policies, from a live algorithm or a checkpoint. Reading one starts no Ray."""

import pickle
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.connectors.agent.obs_preproc import ObsPreprocessorConnector
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils.policy import create_policy_for_framework
from ray.rllib.utils.spaces.space_utils import get_original_space
from ray.rllib.utils.tf_utils import get_tf_eager_cls_if_necessary
from ray.rllib.utils.typing import AgentConnectorDataType

from rllib_ext.errors import DivergenceError, FormatError, InputError, SettingError, suggestion
from rllib_ext.models.encoder.meaning import require_meaning
from rllib_ext.models.modelv2 import network_of
from rllib_ext.models.options import STORED, stored_layouts, with_spaces
from rllib_ext.ragged import ActionLayout, Choices, Layout, RaggedBatch
from rllib_ext.rollout.lanes import ModelLane
from rllib_ext.rollout.records import Waiting

from .checkpoints import find_checkpoint, path_of
from .divergence import are_finite
from .heuristics import scripts
from .new_stack import actor as new_stack
from .old_stack import actor as old_stack
from .registry import register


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
        self.is_new_stack = self.config.enable_env_runner_and_connector_v2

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
            stored = _unpickled(arguments)["ctor_args_and_kwargs"][0][0]
        else:
            stored = _unpickled(self.folder / "algorithm_state.pkl")["config"]
        return (AlgorithmConfig.from_state(stored) if isinstance(stored, dict) else stored).copy(
            copy_frozen=False
        )

    def policy_id(self, wanted: str | None) -> str:
        """`wanted`, or else the one policy that is trained."""
        learned = [key for key in self.config.policies if key not in scripts(self.config)]
        trained = self.config.policies_to_train
        candidates = learned if trained is None or callable(trained) else list(trained)
        if wanted in learned or (wanted is None and len(candidates) == 1):
            return str(wanted or candidates[0])
        raise SettingError(f"Name a learned policy, not {wanted!r}. {suggestion(wanted, learned)}")

    def policy(self, policy_id: str, spaces: tuple[Any, Any] | None = None) -> Any:
        """A checkpoint's weights may be put to work on other `spaces`, such as longer lists."""
        policy = self._policy(policy_id, spaces)
        if not are_finite(policy.get_state() if self.is_new_stack else policy.get_weights()):
            raise DivergenceError(
                f"The weights of {policy_id} are not finite: its training has diverged."
            )
        return policy

    def _policy(self, policy_id: str, spaces: tuple[Any, Any] | None) -> Any:
        if self.algo and self.is_new_stack:
            module = self.algo.get_module(policy_id)
            # APPO and IMPALA hand their runners new weights only now and then.
            module.set_state(self.algo.learner_group.get_weights([policy_id])[policy_id])
            return module
        if self.algo:
            return self.algo.get_policy(policy_id)
        if self.is_new_stack:
            folder = self.folder / "learner_group" / "learner" / "rl_module" / policy_id
            module = self._read(lambda: RLModule.from_checkpoint(str(folder)))
            if spaces and hasattr(module, "network"):
                state, arguments = module.get_state(), module.get_ctor_args_and_kwargs()[1]
                module = type(module)(
                    **arguments | {"observation_space": spaces[0], "action_space": spaces[1]}
                )
                module.set_state(state)
            return module
        state = self._read(
            lambda: _unpickled(self.folder / "policies" / policy_id / "policy_state.pkl")
        )
        spec = PolicySpec.deserialize(state["policy_spec"])
        config = spec.config | {"num_gpus": 0}
        stored = config["model"]["custom_model_config"]
        if spaces and stored.get(STORED, {}).get("rows"):
            options = config["model"]["custom_model_config"] = with_spaces(stored, *spaces)
            require_meaning(network_of(stored).meaning, network_of(options).meaning)
            spec.action_space = stored_layouts(options)[1].policy_space()
        policy_class = get_tf_eager_cls_if_necessary(spec.policy_class, config)
        policy = create_policy_for_framework(
            policy_id, policy_class, config, spec.observation_space, spec.action_space
        )
        policy.set_weights(state["weights"])
        policy.restore_connectors(state)
        return policy

    def lane(
        self, policy: Any, explore: bool, seed: Any = None, compiled: bool = True
    ) -> ModelLane:
        """`compiled` allows onnxruntime to stand in for the framework."""
        actor: Any
        if self.is_new_stack:
            if not hasattr(policy, "network"):
                raise SettingError(
                    f"A {type(policy).__name__} is no entity module. Use RLlib's own tools."
                )
            choices, settings = policy.network.choices, self.config
            actor = new_stack.make_actor(policy, seed, not compiled)
            actor.timestep = lambda: sys.maxsize  # Schedules have run their course.
        elif getattr(policy.model, "reads_rows", False):
            choices, settings = policy.model.network.choices, policy.config
            actor = old_stack.make_actor(policy, choices.actions, seed, not compiled)
        else:
            choices, settings = _padded_choices(policy), policy.config
            actor = _PaddedActor(policy, choices)
        actor.explore = explore
        return ModelLane(choices, actor, settings["normalize_actions"], settings["clip_actions"])


def _unpickled(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def _padded_choices(policy: Any) -> Choices:
    network = getattr(policy.model, "network", None)
    if isinstance(getattr(network, "choices", None), Choices):
        return network.choices  # type: ignore[no-any-return,union-attr]
    return Choices(
        Layout(get_original_space(policy.observation_space)), ActionLayout(policy.action_space), ""
    )


class _PaddedActor(old_stack.PolicyActor):
    """For a policy that was trained on RLlib's own sampler."""

    def __init__(self, policy: Any, choices: Choices) -> None:
        super().__init__(policy, choices.actions)
        self.layout = choices.layout

    def _observations(self, batch: RaggedBatch) -> np.ndarray:
        steps = [
            AgentConnectorDataType("0", "0", {"obs": raw}) for raw in self.layout.unpack(batch)
        ]
        for connector in self.policy.agent_connectors[ObsPreprocessorConnector]:
            steps = connector(steps)
        return np.stack([step.data["obs"] for step in steps])


def first_steps(batch: RaggedBatch) -> Waiting:
    """As if each observation were a new agent's first."""
    slots = np.arange(len(batch))
    return Waiting(slots, slots, batch, None, np.ones(len(batch), bool), np.zeros(len(batch)))


def compute_actions(
    source: Any,
    observations: Sequence[Any],
    *,
    policy_id: str | None = None,
    explore: bool = False,
    infos: Sequence[Any] | None = None,
) -> list[Any]:
    """An action for each raw observation, from a live algorithm or a checkpoint.

    Give `infos`, one for each observation, if the environment puts its action masks there.
    """
    trained = Trained(source)
    lane = trained.lane(trained.policy(trained.policy_id(policy_id)), explore, compiled=False)
    if lane.actor.states.initial:  # type: ignore[attr-defined]
        raise SettingError(
            "The policy has memory, which one call cannot keep. Export it, and use a ModelRunner."
        )
    batch = lane.layout.pack(observations)
    if not len(batch):
        return []
    name = "observation {} of the batch".format
    if infos is not None:
        if len(infos) != len(batch):
            raise SettingError(f"There are {len(infos)} infos for {len(batch)} observations.")
        batch = lane.choices.with_info_masks(batch, infos, name)
    lane.choices.check(batch, name)
    actions = lane.actor.decide(first_steps(batch)).actions
    return lane.actions.split(lane.actions.to_env(actions, lane.normalize_actions, clip=True))
