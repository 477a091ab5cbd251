"""Has a ModelV2's policy make PPO's epochs in `rllib_ext.rllib.ppo`."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.models.modelv2 import ModelV2
from ray.rllib.models.torch import torch_action_dist
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils import metrics as keys
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rllib_ext.models.backends.torch_resident import rows_for
from rllib_ext.models.torch_model import TorchEntityModel

from ..hooks import overrides
from ..own_models import network_in
from ..ppo.descent import Descent, is_plain_adam
from ..ppo.loss import COLUMNS, Categorical, Gaussian, Loss
from ..ppo.update import Batch, Step, epochs_of
from ..ppo.wrapping import has_other_wrappers, students_in
from ..structured import clipping_for
from .own_model import ReadsRows

#: Methods of RLlib's loop, which the user may have wrapped.
_STEPS = {"loss", "learn_on_batch", "learn_on_loaded_batch", "extra_grad_process", "stats_fn"}
_QUICKER = {
    torch_action_dist.TorchCategorical: Categorical,
    torch_action_dist.TorchDiagGaussian: Gaussian,
}


def makes_epochs_itself(algo: Any, batches: dict[str, SampleBatch]) -> bool:
    """Whether RLlib's loop would do nothing that ours does not."""
    return (
        not (algo.config.simple_optimizer or algo.reward_estimators)
        and all(_is_plain(algo.get_policy(key), batch) for key, batch in batches.items())
        and bool(batches)
    )


def _is_plain(policy: Any, batch: SampleBatch) -> bool:
    model = getattr(policy, "model", None)
    hooks = [vars(own) for own in type(model).__mro__ if own not in (ModelV2, ReadsRows)]
    return (
        type(policy) is PPOTorchPolicy
        and getattr(model, "reads_rows", False)
        and len(batch) > 0
        and len(policy.devices) == 1
        and not (policy.is_recurrent() or overrides(policy.callbacks, "on_learn_on_batch"))
        and not any("custom_loss" in own or "metrics" in own for own in hooks)
        and not has_other_wrappers(policy, _STEPS)
        and is_plain_adam(policy._optimizers)
    )


def make_epochs(algo: Any, whole: Any, batches: dict[str, SampleBatch]) -> dict[str, Any]:
    """As RLlib's `multi_gpu_train_one_step`, for the trained `batches` of the `whole`."""
    with (timer := algo._timers[keys.LEARN_ON_BATCH_TIMER]):
        results = {
            key: _learn(algo.get_policy(key), own, algo.config) for key, own in batches.items()
        }
    timer.push_units_processed(whole.count)
    algo._counters[keys.NUM_ENV_STEPS_TRAINED] += whole.count
    algo._counters[keys.NUM_AGENT_STEPS_TRAINED] += whole.agent_steps()
    return results


def _learn(policy: Any, batch: SampleBatch, config: Any) -> dict[str, Any]:
    settings, model, (optimizer,) = policy.config, policy.model, policy._optimizers
    size = min(config.minibatch_size or config.train_batch_size, len(batch))
    minibatches = [
        np.arange(size) + number * size
        for _ in range(config.num_epochs)
        for number in np.random.permutation(len(batch) // size)
    ]
    kl_coeff = policy.kl_coeff * settings["use_kl_loss"]
    loss = Loss(
        _QUICKER.get(getattr(policy.dist_class, "func", policy.dist_class))
        or _Distribution(policy.dist_class, model),
        settings["clip_param"],
        settings["vf_clip_param"],
        measures_kl=settings["use_kl_loss"],
        penalizes_kl=kl_coeff > 0,
    )
    ops, limit = model.ops if type(model) is TorchEntityModel else None, settings["grad_clip"]
    columns = _columns(policy, batch, with_all=ops is None)
    predict = partial(_predict, policy)
    coefficients = settings["vf_loss_coeff"], policy.entropy_coeff, kl_coeff
    with policy._lock:
        student = next(iter(students_in(policy).values()), None)
        step = Step(model.train(), predict, loss, Descent(optimizer, limit, skips=False), student)
        epochs = epochs_of(optimizer, ops)
        found = epochs.learn(step, columns, minibatches, *coefficients, reports_all=True)
    found["grad_gnorm"] = np.minimum(found.pop("gradient_norm"), limit or np.inf)
    del found["vf_loss_unclipped"]
    # RLlib reports the mean over the minibatches, even of these counts.
    updates = policy.num_grad_updates + (len(minibatches) + 1) / 2
    policy.num_grad_updates += len(minibatches)
    used = {"cur_kl_coeff": policy.kl_coeff, "cur_lr": policy.cur_lr, "allreduce_latency": 0.0}
    return {
        "learner_stats": {key: values.mean(dtype=float) for key, values in found.items()}
        | used
        | {"entropy_coeff": policy.entropy_coeff},
        "model": {},
        "custom_metrics": {},
        keys.NUM_AGENT_STEPS_TRAINED: float(size),
        keys.NUM_GRAD_UPDATES_LIFETIME: updates,
        keys.DIFF_NUM_GRAD_UPDATES_VS_SAMPLER_POLICY: updates - 1 - (batch.num_grad_updates or 0),
    }


def _columns(policy: Any, batch: SampleBatch, with_all: bool) -> Batch:
    network, columns = network_in(policy.model), dict(batch.decompress_if_needed())
    assert network
    seen = network.steps.from_rows(columns.pop(SampleBatch.OBS))
    for name in list(columns):
        if not (with_all or name in COLUMNS):
            del columns[name]
        elif getattr(columns[name], "dtype", None) != np.dtype(object):
            columns[name] = convert_to_torch_tensor(columns[name], policy.device)
    rows = rows_for(policy.device, seen, np.arange(len(seen)), prepares=True)
    return columns | {SampleBatch.OBS: rows}


@dataclass(frozen=True)
class _Distribution:
    """Unlike a `partial`, it equals the last batch's, whose CUDA graph can then be kept."""

    kind: Any
    model: Any

    def __call__(self, logits: Any) -> Any:
        return self.kind(logits, self.model)


def _predict(policy: Any, batch: Batch) -> tuple[Any, Any]:
    model = policy.model
    with clipping_for(policy, batch):
        if type(model) is TorchEntityModel:
            logits, _ = model.forward(batch, [], None)
        else:
            logits, _ = model(SampleBatch(batch, _is_training=True))
    return logits, model.value_function() if policy.config["use_critic"] else None
