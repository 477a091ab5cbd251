"""Has an RLModule's learner make PPO's epochs in `rllib_ext.rllib.ppo`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from ray.rllib.algorithms.ppo import ppo
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch import torch_distribution
from ray.rllib.core.rl_module.apis import SelfSupervisedLossAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.metrics import MODULE_TRAIN_BATCH_SIZE_MEAN

from rllib_ext.models.rl_module import EntityRLModule

from ..ppo.descent import Descent, is_plain_adam
from ..ppo.loss import Categorical, Loss
from ..ppo.update import Batch, Step, epochs_of
from ..ppo.wrapping import has_other_wrappers, students_in

#: Methods of RLlib's loop, which the user may have wrapped.
_STEPS = {
    "compute_losses",
    "compute_loss_for_module",
    "compute_gradients",
    "postprocess_gradients",
    "apply_gradients",
}


def makes_epochs_itself(learner: Any, batches: Mapping[str, Any]) -> bool:
    """Whether RLlib's loop would do nothing that ours does not."""
    config = learner.config
    weights = sum(map(len, learner._optimizer_parameters.values()))
    return (
        config.num_learners <= 1
        and not config.torch_compile_learner
        and learner._grad_scalers is None
        and learner._lr_scheduler_classes is None
        and not has_other_wrappers(learner, _STEPS)
        and type(learner.module) is MultiRLModule
        and weights == len(learner._params)  # Modules share none.
        and all(_is_plain(learner, module_id) for module_id in batches)
    )


def _is_plain(learner: Any, module_id: str) -> bool:
    module, config = learner.module[module_id], learner.config.get_config_for_module(module_id)
    optimizers = [own for _, own in learner.get_optimizers_for_module(module_id)]
    return (
        not (module.is_stateful() or isinstance(module, SelfSupervisedLossAPI))
        and module.get_train_action_dist_cls() is module.get_exploration_action_dist_cls()
        and (not config.grad_clip or config.grad_clip_by == "global_norm")
        and is_plain_adam(optimizers)
    )


def make_epochs(
    learner: Any, batch: MultiAgentBatch, minibatches: Mapping[str, list[np.ndarray]]
) -> None:
    """It logs what RLlib's loop would."""
    learner._compute_off_policyness(batch.policy_batches)
    for module_id, rows in minibatches.items():
        _learn(learner, module_id, dict(batch[module_id]), rows)
    seen = {key: SampleBatch({Columns.T: np.concatenate(own)}) for key, own in minibatches.items()}
    in_all = MultiAgentBatch(seen, len(batch) * max(map(len, minibatches.values())))
    learner._log_metrics(batch=in_all)
    learner._log_steps_trained_metrics(in_all)
    for module_id, rows in minibatches.items():
        learner.metrics.delete(key := (module_id, MODULE_TRAIN_BATCH_SIZE_MEAN))
        learner.metrics.log_value(key, len(rows[0]), reduce="mean")


def _learn(learner: Any, module_id: str, batch: Batch, minibatches: list[np.ndarray]) -> None:
    module, config = learner.module[module_id], learner.config.get_config_for_module(module_id)
    ((name, optimizer),) = learner.get_optimizers_for_module(module_id)
    distribution = module.get_train_action_dist_cls()
    kl_coeff = float(learner.curr_kl_coeffs_per_module[module_id]) * config.use_kl_loss
    loss = Loss(
        Categorical
        if distribution is torch_distribution.TorchCategorical
        else distribution.from_logits,
        config.clip_param,
        config.vf_clip_param,
        measures_kl=config.use_kl_loss,
        penalizes_kl=kl_coeff > 0,
    )
    descent = Descent(optimizer, config.grad_clip, skips=config.torch_skip_nan_gradients)
    predict = partial(_predict, module, config.use_critic)
    step = Step(module, predict, loss, descent, students_in(learner).get(module_id))
    entropy_coeff = float(
        learner.entropy_coeff_schedulers_per_module[module_id].get_current_value()
    )
    epochs = epochs_of(optimizer, module.entities if _is_built_in(module) else None)
    coefficients = config.vf_loss_coeff, entropy_coeff, kl_coeff
    found = epochs.learn(step, batch, minibatches, *coefficients, reports_all=False)
    figures = {key: values[-1] for key, values in found.items()}
    figures[ppo.LEARNER_RESULTS_KL_KEY], norm = figures.pop("kl"), figures.pop("gradient_norm")
    if config.grad_clip or config.log_gradients:
        figures[f"gradients_{name}_global_norm"] = norm
    learner.metrics.log_dict(figures, key=module_id, window=1)


def _is_built_in(module: Any) -> bool:
    return (
        type(module) is EntityRLModule and module.backbone_catalog is type(module).backbone_catalog
    )


def _predict(module: Any, has_critic: bool, batch: Batch) -> tuple[Any, Any]:
    outputs = module.forward_train(batch)
    embeddings = outputs.get(Columns.EMBEDDINGS)
    values = module.compute_values(batch, embeddings=embeddings) if has_critic else None
    return outputs[Columns.ACTION_DIST_INPUTS], values
