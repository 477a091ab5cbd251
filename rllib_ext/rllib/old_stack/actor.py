"""A ModelV2 policy as the collector's actor."""

from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.exploration import StochasticSampling
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rllib_ext.actions import Choices
from rllib_ext.actions.drawing import require_finite
from rllib_ext.actions.layout import refuse_with_structured
from rllib_ext.errors import SettingError
from rllib_ext.memory import Memory
from rllib_ext.ragged import RaggedBatch
from rllib_ext.rollout.actors import Decision, Recalled, decision_from
from rllib_ext.rollout.records import Waiting

from ..graph.live import LiveGraph
from ..own_models import feeder_of, network_in

OBS, PREV_ACTIONS, PREV_REWARDS = (
    SampleBatch.OBS,
    SampleBatch.PREV_ACTIONS,
    SampleBatch.PREV_REWARDS,
)
_SERVED_VIEWS = ("state_in_", "state_out_", OBS, PREV_ACTIONS, PREV_REWARDS)
#: The logits, the values and the new states.
Outputs = tuple[Any, np.ndarray, list[np.ndarray]]


class PolicyActor:
    """Its extras hold what the policy was given besides observations, and what it gave back."""

    def __init__(self, policy: Any, choices: Choices) -> None:
        actions = choices.actions.in_batches
        self.policy, self.choices, self.actions = policy, choices, actions
        #: None for the policy's own setting.
        self.explore: bool | None = None
        self.feeder = feeder_of(policy.model)
        views = policy.model.view_requirements
        for name, view in views.items():
            if not name.startswith(_SERVED_VIEWS) or len(view.shift_arr) > 1:
                raise SettingError(
                    f"The fast sampler cannot honour the model's view requirement {name!r}. To "
                    "keep RLlib's sampler, set env_runner_cls=RolloutWorker."
                )
        if PREV_ACTIONS in views and choices.actions.is_structured:
            refuse_with_structured("lstm_use_prev_action, or a view of prev_actions,")
        self.states = Memory(policy.get_initial_state())
        self.state_names = [f"state_in_{index}" for index in range(len(self.states.initial))]
        spaces = [part.policy_space() for part in actions.parts] if PREV_ACTIONS in views else []
        self.last_actions = Memory([np.zeros(space.shape or (), space.dtype) for space in spaces])
        self.sees_rewards = PREV_REWARDS in views

    def refresh(self) -> None:
        """Before each sample."""

    def recall(self, waiting: Waiting) -> Recalled:
        inputs = self.inputs(self._remembered(waiting))
        return Recalled([inputs.pop(name) for name in self.state_names], inputs)

    def overrule(self, slots: np.ndarray, actions: list[Any]) -> None:
        if self.last_actions.initial:
            self.last_actions.write(slots, actions)

    def _remembered(self, waiting: Waiting) -> dict[Any, np.ndarray]:
        slots, fresh = waiting.slots, waiting.fresh
        extras: dict[Any, np.ndarray] = dict(
            zip(self.state_names, self.states.read(slots, fresh), strict=True)
        )
        for index, part in enumerate(self.last_actions.read(slots, fresh)):
            extras[PREV_ACTIONS, index] = part
        if self.sees_rewards:
            extras[PREV_REWARDS] = waiting.rewards.astype(np.float32)
        return extras

    def decide(self, waiting: Waiting) -> Decision:
        slots, extras = waiting.slots, self._remembered(waiting)
        network, batch = network_in(self.policy.model), waiting.observations
        batch = network.steps.completed(batch) if network else batch
        decision, states = self._compute(batch, self.inputs(extras))
        self.states.write(slots, states)
        self.overrule(slots, decision.actions)
        extras |= {f"state_out_{index}": state for index, state in enumerate(states)}
        return decision._replace(extras=extras | decision.extras)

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
        with torch.no_grad():
            model(given)
            return np.asarray(convert_to_numpy(model.value_function()))

    def _compute(self, batch: RaggedBatch, inputs: dict[str, Any]) -> tuple[Decision, Any]:
        given = self._input_dict(batch, inputs)
        actions, states, outputs = self.policy.compute_actions_from_input_dict(given, self.explore)
        if (logits := outputs.get(SampleBatch.ACTION_DIST_INPUTS)) is not None:
            require_finite(logits)
            if self.feeder:
                self.feeder.require_agreement(logits)
        return Decision(self.actions.leaves(actions), outputs), states

    def _input_dict(self, batch: RaggedBatch, inputs: dict[str, Any]) -> SampleBatch:
        if self.state_names:
            inputs = {**inputs, SampleBatch.SEQ_LENS: np.ones(len(batch), np.int32)}
        return SampleBatch({OBS: self._observations(batch), **inputs})

    def _observations(self, batch: RaggedBatch) -> np.ndarray:
        return batch.to_rows()


class DirectPolicyActor(PolicyActor):
    """For RLlib's own policies with its default exploration: the same steps, drawn in numpy."""

    def __init__(self, policy: Any, choices: Choices, seed: Any) -> None:
        super().__init__(policy, choices)
        self.rng = np.random.default_rng(seed)
        #: TensorFlow's graphs, by whether the batch has masks from infos.
        self._traced: dict[bool, Any] = {}

    def values(self, batch: RaggedBatch, inputs: dict[str, Any]) -> np.ndarray:
        return self._run(self.choices.with_noise(batch, None), inputs)[1]

    def _compute(self, batch: RaggedBatch, inputs: dict[str, Any]) -> tuple[Decision, Any]:
        explore = self.policy.config["explore"] if self.explore is None else self.explore
        rng = self.rng if explore else None
        logits, values, states = self._run(self.choices.with_noise(batch, rng), inputs)
        decision = decision_from(self.choices, batch, logits, "plain", rng)
        if self.feeder:
            self.feeder.require_agreement(logits)
        decision.extras[SampleBatch.VF_PREDS] = values
        return decision, states

    def _run(self, batch: RaggedBatch, inputs: dict[str, Any]) -> Outputs:
        if self.state_names:
            inputs = {**inputs, SampleBatch.SEQ_LENS: np.ones(len(batch), np.int32)}
        # The lock is that of APPO's and IMPALA's learner thread, which may use the same model.
        with self.policy._lock:
            is_torch = self.policy.framework == "torch"
            outputs: Outputs = (self._run_torch if is_torch else self._run_tf)(batch, inputs)
        return outputs

    @torch.no_grad()
    def _run_torch(self, batch: RaggedBatch, inputs: dict[str, Any]) -> Any:
        if self.policy.model.training:
            self.policy.model.eval()
        given = convert_to_torch_tensor(inputs, self.policy.device) if inputs else {}
        return tree.map_structure(
            lambda own: own.numpy(force=True), self._forward({OBS: batch, **given})
        )

    def _run_tf(self, batch: RaggedBatch, inputs: dict[str, Any]) -> Any:
        import tensorflow as tf

        has_masks = batch.forbidden is not None
        nested = list(batch.arrays), [batch.forbidden] * has_masks, inputs

        def forward(*tensors: Any) -> Any:
            arrays, masks, given = tree.unflatten_as(nested, tensors)
            return self._forward({OBS: RaggedBatch(batch.columns, arrays, 0, *masks), **given})

        tensors = list(map(tf.constant, tree.flatten(nested)))
        if not self.policy.config["eager_tracing"]:
            return convert_to_numpy(forward(*tensors))
        if has_masks not in self._traced:
            shapes = [tf.TensorSpec((None, *own.shape[1:]), own.dtype) for own in tensors]
            function = tf.function(forward, autograph=False)
            self._traced[has_masks] = function.get_concrete_function(*shapes)
        return tree.map_structure(lambda own: own.numpy(), self._traced[has_masks](*tensors))

    def _forward(self, inputs: dict[str, Any]) -> Any:
        model, batch = self.policy.model, SampleBatch()
        dict.update(batch, inputs)
        states = [inputs[name] for name in self.state_names]
        logits, states = model(batch, states, inputs.get(SampleBatch.SEQ_LENS))
        return logits, model.value_function(), states


class GraphPolicyActor(DirectPolicyActor):
    """For the built-in model, which runs in onnxruntime."""

    def __init__(self, policy: Any, choices: Choices, seed: Any, live: LiveGraph) -> None:
        super().__init__(policy, choices, seed)
        self.live = live

    def refresh(self) -> None:
        self.live.refresh()

    def _run(self, batch: RaggedBatch, inputs: dict[str, Any]) -> Outputs:
        feeds = {name: inputs[name] for name in self.state_names}
        if PREV_REWARDS in inputs:
            feeds["prev_reward"] = inputs[PREV_REWARDS]
        if PREV_ACTIONS in inputs:
            for index, last in enumerate(self.actions.leaves(inputs[PREV_ACTIONS])):
                feeds[f"prev_action_{index}"] = last.reshape(len(batch), -1).astype(np.float32)
        results = self.live.run(batch, feeds)
        states = [results[name.replace("_in_", "_out_")] for name in self.state_names]
        return results["logits"], results["value"], states


def make_actor(policy: Any, choices: Choices, seed: Any, in_framework: bool) -> PolicyActor:
    is_stock = (
        all(cls.__module__.startswith(("ray.", "abc", "builtins")) for cls in type(policy).__mro__)
        and type(policy.exploration) is StochasticSampling
        and not policy.exploration.random_timesteps
        and not policy.config["model"]["custom_action_dist"]
    )
    if not is_stock:
        if choices.actions.is_structured:
            refuse_with_structured(
                "A policy class, exploration_config or custom_action_dist of your own"
            )
        return PolicyActor(policy, choices)
    if not in_framework and (live := LiveGraph.of(policy.model)):
        return GraphPolicyActor(policy, choices, seed, live)
    return DirectPolicyActor(policy, choices, seed)
