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

from rllib_ext.ragged.rows import are_numbered, are_rows, read_numbered


def minibatches(plan: Any, epochs: int | None = None) -> Iterator[MultiAgentBatch]:
    """`plan` is RLlib's iterator, over batches from `on_policy_batch`.

    With `epochs`, each policy makes so many over its own rows. In RLlib, all make as many updates
    as the one with the most rows, which learners that work together must keep to.
    """
    batches, total, size = (
        plan._batch.policy_batches,
        plan._num_total_minibatches,
        plan._minibatch_size,
    )
    counts, sizes = dict.fromkeys(batches, total), dict.fromkeys(batches, size)
    if epochs:
        sizes = {key: min(size, len(batch)) for key, batch in batches.items()}
        counts = {key: -(-epochs * len(batches[key]) // own) for key, own in sizes.items()}
    cycles = {key: _cycle(batch, plan, sizes[key]) for key, batch in batches.items()}
    for number in range(max(counts.values())):
        parts = {key: next(cycle) for key, cycle in cycles.items() if number < counts[key]}
        yield MultiAgentBatch(parts, len(plan._batch))


def _cycle(batch: SampleBatch, plan: Any, minibatch_size: int) -> Iterator[SampleBatch]:
    rows, size = plan._len_and_step(batch, minibatch_size)
    steps = shared_steps(batch[Columns.OBS])
    columns, device = dict(batch), batch[Columns.REWARDS].device
    if Columns.SEQ_LENS in columns:
        columns[Columns.SEQ_LENS] = columns[Columns.SEQ_LENS].cpu()
    order, ahead = np.arange(rows), np.arange(0)
    while True:
        while len(ahead) < size:
            if plan._shuffle_batch_per_epoch:
                order = order[np.random.permutation(rows)]
                if steps is not None:
                    order = order[np.random.permutation(steps.max() + 1)[steps[order]].argsort()]
            ahead = np.concatenate([ahead, order])
        yield SampleBatch(taken(columns, ahead[:size], device), _zero_padded=batch.zero_padded)
        ahead = ahead[size:]


def shared_steps(rows: Any) -> np.ndarray | None:
    """Where agents share a state or a team, the step of each row or sequence.

    Its agents belong in one minibatch, or that would be encoded once for each.
    """
    if not are_rows(rows) or not are_numbered(rows):
        return None
    source, numbers = read_numbered(rows[:, 0] if rows.ndim > 2 else rows)
    index = getattr(source, "shared_column", None)
    return None if index is None else np.asarray(source.arrays[index][numbers])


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
