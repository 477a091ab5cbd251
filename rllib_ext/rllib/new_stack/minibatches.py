"""The minibatches of RLlib's `MiniBatchCyclicIterator`, cut with less work.

RLlib's slices and then joins each one, and on a GPU waits for the length of every sequence. It also
leaves the first epoch unshuffled, so that each of its minibatches holds only a few trajectories.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from ray.rllib.core.columns import Columns
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from rllib_ext.ragged.rows import are_numbered, are_rows, read_numbered

from ..taking import taken


def minibatch_rows(plan: Any, epochs: int | None = None) -> dict[str, list[np.ndarray]]:
    """By policy, the rows of each minibatch. `plan` is RLlib's iterator, over `on_policy_batch`es.

    With `epochs`, each policy makes so many over its own rows. In RLlib, all make as many updates
    as the one with the most rows, which learners that work together must keep to.
    """
    found = {}
    for key, batch in plan._batch.policy_batches.items():
        count, size = plan._num_total_minibatches, plan._minibatch_size
        if epochs:
            size = min(size, len(batch))
            count = -(-epochs * len(batch) // size)
        found[key] = list(islice(_cycle(batch, plan, size), count))
    return found


def minibatches(plan: Any, epochs: int | None = None) -> Iterator[MultiAgentBatch]:
    """Those that `minibatch_rows` plans."""
    planned, batches = minibatch_rows(plan, epochs), plan._batch.policy_batches
    columns = {key: dict(batch) for key, batch in batches.items()}
    for own in columns.values():
        if Columns.SEQ_LENS in own:
            own[Columns.SEQ_LENS] = own[Columns.SEQ_LENS].cpu()
    for number in range(max(map(len, planned.values()))):
        parts = {
            key: SampleBatch(
                taken(columns[key], rows[number], columns[key][Columns.REWARDS].device),
                _zero_padded=batches[key].zero_padded,
            )
            for key, rows in planned.items()
            if number < len(rows)
        }
        yield MultiAgentBatch(parts, len(plan._batch))


def _cycle(batch: SampleBatch, plan: Any, minibatch_size: int) -> Iterator[np.ndarray]:
    rows, size = plan._len_and_step(batch, minibatch_size)
    steps = shared_steps(batch[Columns.OBS])
    order, ahead = np.arange(rows), np.arange(0)
    while True:
        while len(ahead) < size:
            if plan._shuffle_batch_per_epoch:
                order = order[np.random.permutation(rows)]
                if steps is not None:
                    order = order[np.random.permutation(steps.max() + 1)[steps[order]].argsort()]
            ahead = np.concatenate([ahead, order])
        yield ahead[:size]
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
