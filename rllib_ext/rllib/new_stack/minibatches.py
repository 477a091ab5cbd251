"""The minibatches of RLlib's `MiniBatchCyclicIterator`, cut with less work.

RLlib's slices and then joins each one, and on a GPU waits for the length of every sequence. It also
leaves the first epoch unshuffled, so that each of its minibatches holds only a few trajectories.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch


def minibatches(plan: Any) -> Iterator[MultiAgentBatch]:
    """`plan` is RLlib's iterator, over batches from `on_policy_batch`."""
    cycles = {key: _cycle(batch, plan) for key, batch in plan._batch.policy_batches.items()}
    for _ in range(plan._num_total_minibatches):
        yield MultiAgentBatch({key: next(cycle) for key, cycle in cycles.items()}, len(plan._batch))


def _cycle(batch: SampleBatch, plan: Any) -> Iterator[SampleBatch]:
    rows, size = plan._len_and_step(batch, plan._minibatch_size)
    columns, device = dict(batch), batch[Columns.REWARDS].device
    if Columns.SEQ_LENS in columns:
        columns[Columns.SEQ_LENS] = columns[Columns.SEQ_LENS].cpu()
    order, ahead = np.arange(rows), np.arange(0)
    while True:
        while len(ahead) < size:
            if plan._shuffle_batch_per_epoch:
                order = order[np.random.permutation(rows)]
            ahead = np.concatenate([ahead, order])
        yield SampleBatch(taken(columns, ahead[:size], device), _zero_padded=batch.zero_padded)
        ahead = ahead[size:]


def taken(columns: dict[str, Any], numbers: np.ndarray, device: torch.device) -> dict[str, Any]:
    """Some rows of a train batch, with one upload of their `numbers`."""
    on_host = torch.from_numpy(numbers)
    on_device = on_host.to(device, non_blocking=True)

    def take(column: Any) -> Any:
        if isinstance(column, torch.Tensor):
            return column.index_select(0, on_host if column.is_cpu else on_device)
        if isinstance(column, np.ndarray):
            return column.take(numbers, axis=0)
        return tree.map_structure(take, column)

    return {name: take(column) for name, column in columns.items()}
