"""Quicker traffic between PPO's learner and its remote workers, which adds up with many of them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import ray
from ray.rllib.algorithms.ppo.ppo_torch_policy import PPOTorchPolicy
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_ext.ragged.paths import SHARED
from rllib_ext.ragged.rows import numbered_rows

from ..own_models import network_in


def in_columns(batch: SampleBatch, policy: Any) -> None:
    """Has the learner unpickle a few arrays, and no object for each cell or each empty info."""
    network = network_in(policy.model) if type(policy) is PPOTorchPolicy else None
    if network and SHARED not in network.steps.index and not policy.is_recurrent():
        whole = network.steps.from_rows(batch[SampleBatch.OBS])
        batch[SampleBatch.OBS] = numbered_rows(whole, np.arange(len(whole)))
        if isinstance(infos := batch.get(SampleBatch.INFOS), np.ndarray):
            infos[[isinstance(own, dict) and not own for own in infos]] = {}


def send_weights_quickly(group: Any) -> None:
    """RLlib sends each worker a closure, and pickling that searches all loaded modules."""
    if "sync_weights" not in vars(group):
        group.sync_weights = partial(_sync_weights, group, group.sync_weights)


def _sync_weights(group: Any, own: Callable[..., None], *args: Any, **given: Any) -> None:
    is_usual = given.keys() == {"from_worker_or_learner_group", "policies", "global_vars"}
    if args or not is_usual or given["from_worker_or_learner_group"] or not given["global_vars"]:
        return own(*args, **given)
    weights = ray.put(group.local_env_runner.get_weights(given["policies"]))
    load = partial(_set_weights, weights, given["global_vars"])
    group.foreach_env_runner(load, local_env_runner=False, timeout_seconds=0.0)
    group.local_env_runner.set_global_vars(given["global_vars"])


def _set_weights(weights: Any, global_vars: dict[str, Any], worker: Any) -> None:
    worker.set_weights(ray.get(weights), global_vars)
