"""The ModelV2 API stack, from outside its workers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ray.rllib.connectors.agent.obs_preproc import ObsPreprocessorConnector
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils import metrics as keys
from ray.rllib.utils.policy import create_policy_for_framework
from ray.rllib.utils.spaces.space_utils import get_original_space
from ray.rllib.utils.tf_utils import get_tf_eager_cls_if_necessary
from ray.rllib.utils.typing import AgentConnectorDataType

from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.models.encoder.meaning import require_meaning
from rllib_ext.models.modelv2 import network_of
from rllib_ext.models.options import STORED, stored_layouts, with_spaces
from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.rollout.history import history_for
from rllib_ext.rollout.return_scale import ReturnScale
from rllib_ext.rollout.samplers import ModelSampler

from ..api_stack import ApiStack, Exportable, set_learning_rate, unpickled
from ..divergence import are_finite
from ..learner_threads import watch_learner_thread
from ..own_models import network_in
from ..refusals import algorithm_name
from .actor import PolicyActor, make_actor
from .sending import send_weights_quickly
from .units import units_by_policy

_LOCKS = "_rllib_ext_learns_under_lock"


class ModelV2Stack(ApiStack):
    mapping_keywords = ("worker",)

    def __init__(self) -> None:
        self.empty_result = {}

    def steps_sampled(self, algo: Any) -> int:
        return int(algo._counters[keys.NUM_ENV_STEPS_SAMPLED])

    def diverged_policies(self, algo: Any) -> list[str]:
        policies = algo.env_runner.policy_map.items()
        return [key for key, policy in policies if not are_finite(self.weights_of(policy))]

    def prepare_learners(self, algo: Any) -> None:
        units_by_policy(algo)
        if algorithm_name(algo.config) == "PPO":
            send_weights_quickly(algo.env_runner_group)
        for policy in algo.env_runner.policy_map.values() if hasattr(algo.config, "vtrace") else ():
            if hasattr(policy, "_lock") and not hasattr(policy, _LOCKS):
                # RLlib takes the lock in all its other ways of learning.
                setattr(policy, _LOCKS, True)
                policy.learn_on_loaded_batch = partial(
                    _locked, policy, policy.learn_on_loaded_batch
                )

    def return_scales(self, algo: Any) -> dict[str, ReturnScale]:
        return {key: units.returns for key, units in units_by_policy(algo).items()}

    def set_return_scales(self, algo: Any, scales: dict[str, ReturnScale]) -> None:
        for key, units in units_by_policy(algo).items():
            units.returns = scales.get(key, units.returns)

    def watch_learner_threads(self, algo: Any) -> Callable[[], None]:
        return watch_learner_thread(algo._learner_thread)

    def learned_weights(self, algo: Any, policy_id: str) -> Any:
        return algo.get_policy(policy_id).get_weights()

    def weights_loader(self, policy_id: str, weights: Any) -> Callable[[Any], None]:
        return lambda worker: worker.policy_map[policy_id].set_weights(weights)

    def restore_keeping_settings(self, algo: Any, checkpoint: str) -> None:
        configs = {key: policy.config for key, policy in algo.env_runner.policy_map.items()}
        algo.load_checkpoint(checkpoint)
        for key, config in configs.items():
            policy = algo.get_policy(key)
            # The weights keep the meaning that they were stored with.
            config["model"]["custom_model_config"] = policy.config["model"]["custom_model_config"]
            policy.config = config
            is_torch = getattr(policy, "framework", None) == "torch"
            for optimizer in policy._optimizers if is_torch else ():
                set_learning_rate(optimizer, policy.cur_lr)

    def live_policy(self, algo: Any, policy_id: str) -> Any:
        return algo.get_policy(policy_id)

    def unchanging(self, policy: Any) -> AbstractContextManager[Any]:
        return getattr(policy, "_lock", nullcontext())

    def stored_policy(self, folder: Path, policy_id: str, spaces: tuple[Any, Any] | None) -> Any:
        state = unpickled(folder / "policies" / policy_id / "policy_state.pkl")
        spec = PolicySpec.deserialize(state["policy_spec"])
        config = spec.config | {"num_gpus": 0}
        stored = config["model"]["custom_model_config"]
        if spaces and stored.get(STORED, {}).get("rows"):
            options = config["model"]["custom_model_config"] = with_spaces(stored, *spaces)
            if "own_spaces" in options[STORED]:
                options[STORED]["own_spaces"] = spaces
            else:
                require_meaning(network_of(stored).meaning, network_of(options).meaning)
            if not config["model"]["custom_action_dist"]:
                spec.action_space = stored_layouts(options)[1].policy_space()
        policy_class = get_tf_eager_cls_if_necessary(spec.policy_class, config)
        policy = create_policy_for_framework(
            policy_id, policy_class, config, spec.observation_space, spec.action_space
        )
        policy.set_weights(state["weights"])
        policy.restore_connectors(state)
        return policy

    def weights_of(self, policy: Any) -> dict[str, Any]:
        weights = policy.get_weights()
        if isinstance(weights, list) and hasattr(policy, "variables"):  # Names may repeat.
            names = (f"{index} {own.name}" for index, own in enumerate(policy.variables()))
            return dict(zip(names, weights, strict=True))
        return weights if isinstance(weights, dict) else {"": weights}

    def sampler(
        self, policy: Any, config: Any, explore: bool, seed: Any, in_framework: bool
    ) -> ModelSampler:
        if network := network_in(policy.model):
            choices, history = network.choices, history_for(network.steps)
        else:
            layout = Layout(get_original_space(policy.observation_space))
            choices, history = Choices(layout, ActionLayout(policy.action_space), ""), None
        if getattr(policy.model, "reads_rows", False):
            actor = make_actor(policy, choices, seed, in_framework)
        else:
            actor = _PaddedActor(policy, choices)
        actor.explore = explore
        scaling = policy.config["normalize_actions"], policy.config["clip_actions"]
        return ModelSampler(choices, actor, *scaling, history=history)

    def exportable(self, policy: Any, config: Any) -> Exportable:
        distribution = None if policy.config["model"]["custom_action_dist"] else "plain"
        return Exportable(policy.model, distribution, policy.get_session())


def _locked(policy: Any, learn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with policy._lock:
        return learn(*args, **kwargs)


class _PaddedActor(PolicyActor):
    """For a policy that was trained on RLlib's own sampler."""

    def __init__(self, policy: Any, choices: Choices) -> None:
        super().__init__(policy, choices)
        self.layout = choices.layout

    def _observations(self, batch: RaggedBatch) -> np.ndarray:
        steps = [
            AgentConnectorDataType("0", "0", {"obs": raw}) for raw in self.layout.unpack(batch)
        ]
        for connector in self.policy.agent_connectors[ObsPreprocessorConnector]:
            steps = connector(steps)
        return np.stack([step.data["obs"] for step in steps])
