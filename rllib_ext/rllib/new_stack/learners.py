"""RLlib's learners, with the same losses, and quicker ways in and out."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from ray.rllib.algorithms.appo.torch.appo_torch_learner import APPOTorchLearner
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.impala.torch.impala_torch_learner import IMPALATorchLearner
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac.torch.sac_torch_learner import SACTorchLearner
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from ..divergence import DroppedGradients
from ..ppo.update import note_obstacle
from ..speedups import fuse
from .minibatches import minibatch_rows, minibatches
from .ppo_epochs import make_epochs, makes_epochs_itself
from .replay import Transitions
from .train_batches import chunks_by_module, on_policy_batch
from .units import units_of


class ColumnarLearner(TorchLearner):
    reads_columns = True

    @cached_property
    def _dropped(self) -> DroppedGradients:
        return DroppedGradients()

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        super().configure_optimizers_for_module(module_id, config)
        if self._grad_scalers is None:
            fuse(optimizer for _, optimizer in self.get_optimizers_for_module(module_id))

    def postprocess_gradients_for_module(
        self, *, module_gradients_dict: dict[Any, Any], **kwargs: Any
    ) -> Any:
        """A module that is not trained, such as a snapshot, would cost as much as one that is."""
        if all(gradient is None for gradient in module_gradients_dict.values()):
            return module_gradients_dict
        return super().postprocess_gradients_for_module(
            module_gradients_dict=module_gradients_dict, **kwargs
        )

    def apply_gradients(self, gradients_dict: dict[Any, Any]) -> None:
        """RLlib checks each gradient twice, and on a GPU waits for every answer. This asks once."""
        gradients = [gradient for gradient in gradients_dict.values() if gradient is not None]
        is_plain = self._grad_scalers is None and self._lr_scheduler_classes is None
        is_finite = is_plain and torch.nn.utils.get_total_norm(gradients, foreach=True).isfinite()
        if is_plain:
            self._dropped.count([bool(is_finite)])
        if not is_finite:
            super().apply_gradients(gradients_dict)
            return
        for key, gradient in gradients_dict.items():
            self._params[key].grad = gradient
        for optimizer in self._named_optimizers.values():
            weights = (own for group in optimizer.param_groups for own in group["params"])
            if any(own.grad is not None for own in weights):
                optimizer.step()


class OnPolicyLearner(ColumnarLearner):
    needs_advantages = False

    def _joins_columns(self, training_data: Any) -> bool:
        config = self.config
        is_default = config.add_default_connectors_to_learner_pipeline
        return bool(training_data.episodes and is_default and not config._learner_connector)

    def _create_iterator_if_necessary(self, *, training_data: Any, **kwargs: Any) -> Any:
        found = super()._create_iterator_if_necessary(training_data=training_data, **kwargs)
        is_cyclic = isinstance(found, MiniBatchCyclicIterator)
        if not (is_cyclic and self._joins_columns(training_data)):
            return found
        by_policy = self.config.is_multi_agent and self.config.num_learners <= 1
        return self._minibatches(found, kwargs.get("num_epochs", 1) if by_policy else None)

    def _minibatches(self, plan: Any, epochs: int | None) -> Iterator[MultiAgentBatch]:
        return minibatches(plan, epochs)

    def _make_batch_if_necessary(self, training_data: Any) -> Any:
        if not self._joins_columns(training_data):
            return super()._make_batch_if_necessary(training_data)
        episodes, config = training_data.episodes, self.config
        batches = {}
        for module_id, chunks in chunks_by_module(episodes).items():
            if not (callable(config.policies_to_train) or self.should_module_be_updated(module_id)):
                continue
            module, own = (
                self.module[module_id].unwrapped(),
                config.get_config_for_module(module_id),
            )
            scale = units[module_id].returns if (units := units_of(self)) else None
            batch = on_policy_batch(chunks, module, own, self._device, self.needs_advantages, scale)
            batches[module_id] = SampleBatch(batch, _zero_padded=module.is_stateful())
        return MultiAgentBatch(batches, sum(map(len, episodes)))


class ReplayLearner(ColumnarLearner):
    def _make_batch_if_necessary(self, training_data: Any) -> Any:
        if not training_data.episodes or not isinstance(training_data.episodes[0], Transitions):
            return super()._make_batch_if_necessary(training_data)
        (transitions,) = training_data.episodes
        batches = convert_to_torch_tensor(transitions.batches, self._device)
        return MultiAgentBatch(
            {key: SampleBatch(batch) for key, batch in batches.items()}, len(transitions)
        )


class ColumnarPPOLearner(OnPolicyLearner, PPOTorchLearner):
    needs_advantages = True

    def _minibatches(self, plan: Any, epochs: int | None) -> Iterator[MultiAgentBatch]:
        """Where it can, it learns from them itself, and leaves RLlib's loop none."""
        if type(self) is ColumnarPPOLearner and makes_epochs_itself(
            self, plan._batch.policy_batches
        ):
            make_epochs(self, plan._batch, minibatch_rows(plan, epochs))
        else:
            note_obstacle(self._device)
            yield from minibatches(plan, epochs)


class ColumnarIMPALALearner(OnPolicyLearner, IMPALATorchLearner):
    pass


class ColumnarAPPOLearner(OnPolicyLearner, APPOTorchLearner):
    pass


class ColumnarDQNLearner(ReplayLearner, DQNTorchLearner):
    pass


class ColumnarSACLearner(ReplayLearner, SACTorchLearner):
    pass


#: By RLlib's own class. A learner of the user's own is kept, with RLlib's connectors.
LEARNERS = {
    PPOTorchLearner: ColumnarPPOLearner,
    IMPALATorchLearner: ColumnarIMPALALearner,
    APPOTorchLearner: ColumnarAPPOLearner,
    DQNTorchLearner: ColumnarDQNLearner,
    SACTorchLearner: ColumnarSACLearner,
}
