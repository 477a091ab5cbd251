"""A ModelV2 policy as the collector's actor."""

from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.numpy import convert_to_numpy

from rllib_ext.errors import SettingError
from rllib_ext.ragged import ActionLayout, RaggedBatch
from rllib_ext.rollout.actors import Decision, Memory
from rllib_ext.rollout.records import Waiting

OBS, PREV_ACTIONS, PREV_REWARDS = (
    SampleBatch.OBS,
    SampleBatch.PREV_ACTIONS,
    SampleBatch.PREV_REWARDS,
)
_SERVED_VIEWS = ("state_in_", "state_out_", OBS, PREV_ACTIONS, PREV_REWARDS)


class PolicyActor:
    """Its extras hold what the policy was given besides observations, and what it gave back."""

    def __init__(self, policy: Any, actions: ActionLayout) -> None:
        self.policy, self.actions = policy, actions
        #: None for the policy's own setting.
        self.explore: bool | None = None
        views = policy.model.view_requirements
        for name, view in views.items():
            if not name.startswith(_SERVED_VIEWS) or len(view.shift_arr) > 1:
                raise SettingError(
                    f"rllib_ext cannot honour the model's view requirement {name!r}."
                )
        self.states = Memory(policy.get_initial_state())
        self.state_names = [f"state_in_{index}" for index in range(len(self.states.initial))]
        spaces = [part.policy_space() for part in actions.parts] if PREV_ACTIONS in views else []
        self.last_actions = Memory([np.zeros(space.shape or (), space.dtype) for space in spaces])
        self.sees_rewards = PREV_REWARDS in views

    def decide(self, waiting: Waiting) -> Decision:
        slots, fresh = waiting.slots, waiting.fresh
        extras: dict[Any, np.ndarray] = dict(
            zip(self.state_names, self.states.read(slots, fresh), strict=True)
        )
        for index, part in enumerate(self.last_actions.read(slots, fresh)):
            extras[PREV_ACTIONS, index] = part
        if self.sees_rewards:
            extras[PREV_REWARDS] = waiting.rewards.astype(np.float32)
        nested, states, outputs = self._compute(waiting.observations, self.inputs(extras))
        actions = self.actions.leaves(nested)
        self.states.write(slots, states)
        if self.last_actions.initial:
            self.last_actions.write(slots, actions)
        extras |= {f"state_out_{index}": state for index, state in enumerate(states)}
        return Decision(actions, extras | outputs)

    def inputs(self, extras: dict[Any, np.ndarray]) -> dict[str, Any]:
        """The model's inputs besides observations, under RLlib's names."""
        inputs = {key: extras[key] for key in (*self.state_names, PREV_REWARDS) if key in extras}
        if (PREV_ACTIONS, 0) in extras:
            parts = [extras[PREV_ACTIONS, index] for index in range(len(self.actions.parts))]
            inputs[PREV_ACTIONS] = self.actions.nest(parts)
        return inputs

    def values(self, batch: RaggedBatch, inputs: dict[str, Any]) -> np.ndarray:
        model = self.policy.model
        given = self.policy._lazy_tensor_dict(self._input_dict(batch, inputs))
        model(given)
        return np.asarray(convert_to_numpy(model.value_function()))

    def _compute(
        self, batch: RaggedBatch, inputs: dict[str, Any]
    ) -> tuple[Any, Any, dict[str, Any]]:
        given = self._input_dict(batch, inputs)
        actions, states, outputs = self.policy.compute_actions_from_input_dict(given, self.explore)
        return actions, states, outputs

    def _input_dict(self, batch: RaggedBatch, inputs: dict[str, Any]) -> SampleBatch:
        if self.state_names:
            inputs = {**inputs, SampleBatch.SEQ_LENS: np.ones(len(batch), np.int32)}
        return SampleBatch({OBS: self._observations(batch), **inputs})

    def _observations(self, batch: RaggedBatch) -> np.ndarray:
        return batch.to_rows()


class TorchPolicyActor(PolicyActor):
    """For RLlib's own torch policies: their steps, without a SampleBatch or rows on the way."""

    def values(self, batch: RaggedBatch, inputs: dict[str, Any]) -> np.ndarray:
        with self.policy._lock, torch.no_grad():
            self._forward(batch, inputs)
            return np.asarray(self.policy.model.value_function().numpy(force=True))

    def _compute(
        self, batch: RaggedBatch, inputs: dict[str, Any]
    ) -> tuple[Any, Any, dict[str, Any]]:
        policy = self.policy
        explore = policy.config["explore"] if self.explore is None else self.explore
        with policy._lock, torch.no_grad():
            policy.exploration.before_compute_actions(
                explore=explore, timestep=policy.global_timestep
            )
            logits, states = self._forward(batch, inputs)
            actions, logp = policy.exploration.get_exploration_action(
                action_distribution=policy.dist_class(logits, policy.model),
                timestep=policy.global_timestep,
                explore=explore,
            )
            outputs = {
                SampleBatch.ACTION_DIST_INPUTS: logits,
                SampleBatch.ACTION_LOGP: logp,
                SampleBatch.VF_PREDS: policy.model.value_function(),
            }
        policy.global_timestep += len(batch)
        return (
            self.actions.nest([part.numpy(force=True) for part in self.actions.leaves(actions)]),
            [state.numpy(force=True) for state in states],
            {name: output.numpy(force=True) for name, output in outputs.items()},
        )

    def _forward(self, batch: RaggedBatch, inputs: dict[str, Any]) -> Any:
        model, lengths = self.policy.model, None
        if model.training:
            model.eval()
        if inputs:
            device = self.policy.device
            inputs = tree.map_structure(lambda array: torch.from_numpy(array).to(device), inputs)
            lengths = torch.ones(len(batch), dtype=torch.int64)
        return model.forward(
            {OBS: batch, **inputs}, [inputs[name] for name in self.state_names], lengths
        )


def make_actor(policy: Any, actions: ActionLayout) -> PolicyActor:
    is_stock_torch = policy.framework == "torch" and type(policy).__module__.startswith(
        "ray.rllib."
    )
    return (TorchPolicyActor if is_stock_torch else PolicyActor)(policy, actions)
