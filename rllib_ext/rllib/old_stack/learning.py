"""Shapes a train batch on its way into a policy's learner."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tree
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_ext.models.backends.torch_resident import keeps_resident, rows_for
from rllib_ext.ragged import Layout
from rllib_ext.ragged.batch import numbered_in_order
from rllib_ext.ragged.paths import SHARED

from ..own_models import network_in
from ..sequences import Sequences


def prepare_train_batches(policy: Any, layout: Layout) -> None:
    """RLlib can neither pad packed rows nor upload them, so `policy` gets that done beforehand."""

    def preparing(method: Callable[..., Any]) -> Callable[..., Any]:
        def prepared(batch: SampleBatch, *args: Any, **kwargs: Any) -> Any:
            return method(_prepared(batch, policy, layout), *args, **kwargs)

        return prepared

    if policy.framework == "torch" and len(policy.devices) == 1 and keeps_resident(policy.device):
        load = policy.load_batch_into_buffer

        def load_resident(batch: SampleBatch, *args: Any, **kwargs: Any) -> Any:
            batch = batch.copy(shallow=True)
            whole = layout.from_rows(batch[SampleBatch.OBS])
            batch[SampleBatch.OBS] = rows_for(policy.device, whole, np.arange(len(whole)))
            return load(batch, *args, **kwargs)

        policy.load_batch_into_buffer = load_resident
    if policy.is_recurrent() or policy.config.get("vtrace"):
        for name in ("load_batch_into_buffer", "learn_on_batch", "compute_gradients"):
            setattr(policy, name, preparing(getattr(policy, name)))


def _prepared(batch: SampleBatch, policy: Any, layout: Layout) -> SampleBatch:
    if batch.zero_padded or batch.get_interceptor is not None:
        return batch
    columns, longest = dict(batch), None
    if policy.config.get("vtrace"):
        columns |= _sealed(columns, policy.config["gamma"])
    if policy.is_recurrent():
        longest = int(columns[SampleBatch.SEQ_LENS].max())
        columns = _padded(columns, longest, layout)
    elif remainder := -len(batch) % policy.batch_divisibility_req:
        # V-trace needs whole fragments. The last steps come twice; padding would be learned from.
        order = np.concatenate([np.arange(len(batch)), np.arange(-remainder, 0) % len(batch)])
        columns = tree.map_structure(lambda values: values[order], columns)
    return SampleBatch(
        columns, _zero_padded=True, _max_seq_len=longest, _num_grad_updates=batch.num_grad_updates
    )


def by_step(batch: SampleBatch, policy: Any) -> SampleBatch:
    """With the agents that share a state or a team side by side, so a minibatch encodes it once."""
    network = network_in(policy.model) if getattr(policy, "model", None) else None
    if not network or SHARED not in network.steps.index or policy.is_recurrent():
        return batch
    columns = dict(batch.decompress_if_needed())
    steps = numbered_in_order(columns[SampleBatch.OBS][:, network.steps.index[SHARED]])
    order = np.random.permutation(steps.max(initial=-1) + 1)[steps].argsort()
    columns = tree.map_structure(lambda values: values[order], columns)
    return SampleBatch(columns, _num_grad_updates=batch.num_grad_updates)


def trajectory_ends(columns: dict[str, Any]) -> np.ndarray:
    ids = np.stack([columns[SampleBatch.UNROLL_ID], columns[SampleBatch.EPS_ID]], axis=1)
    return np.append((ids[1:] != ids[:-1]).any(axis=1), True)


def _sealed(columns: dict[str, Any], gamma: float) -> dict[str, np.ndarray]:
    """Make each trajectory's last step terminal, with the value of what follows in its reward.

    V-trace knows no other end: it would run on from a cut or truncated trajectory into the next.
    """
    is_last = trajectory_ends(columns)
    future = gamma * columns[SampleBatch.VALUES_BOOTSTRAPPED] * is_last
    return {
        SampleBatch.REWARDS: (columns[SampleBatch.REWARDS] + future).astype(np.float32),
        SampleBatch.TERMINATEDS: is_last,
    }


def _padded(columns: dict[str, Any], longest: int, layout: Layout) -> dict[str, Any]:
    sequences = Sequences(columns[SampleBatch.SEQ_LENS], longest)

    def pad(values: np.ndarray) -> np.ndarray:
        are_rows = values.dtype == object and values.ndim == 2
        padded = sequences.pad(values, layout.blank_rows(1) if are_rows else 0)
        return padded.reshape(-1, *values.shape[1:])

    by_sequence = ("state_in_", SampleBatch.SEQ_LENS, SampleBatch.INFOS)
    return {
        name: values if name.startswith(by_sequence) else tree.map_structure(pad, values)
        for name, values in columns.items()
    }
