"""What RLlib's learner connectors make from episodes, made column by column instead."""

from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from rllib_ext.models.backends.torch_resident import rows_for
from rllib_ext.ragged import RaggedBatch
from rllib_ext.rollout.advantages import generalized_advantages
from rllib_ext.rollout.return_scale import ReturnScale

from ..own_models import network_in
from ..sequences import Sequences
from ..taking import taken
from .chunks import OUTPUTS, grouped, joined, joined_observations

Batch = dict[str, Any]
#: Rows of one forward pass for values. More would not be quicker, and would take more memory.
_VALUE_ROWS = {"cpu": 1024, "gpu": 65_536}


def chunks_by_module(episodes: Sequence[Any]) -> dict[str, list[Any]]:
    """The single-agent episodes within `episodes` that hold steps."""
    chunks = defaultdict(list)
    for episode in episodes:
        for chunk in getattr(episode, "agent_episodes", {None: episode}).values():
            if len(chunk):
                chunks[chunk.module_id or DEFAULT_MODULE_ID].append(chunk)
    return chunks


def on_policy_batch(
    chunks: Sequence[Any],
    module: Any,
    config: Any,
    device: Any,
    advantages: bool,
    scale: ReturnScale | None = None,
) -> Batch:
    """Each chunk gives its steps, then one masked row for the value of its last observation.

    With `advantages`, that row is used up here, and `scale` gives the units of values.
    """
    chunks = grouped(chunks)
    lengths = np.array([len(chunk) + 1 for chunk in chunks])
    lasts = lengths.cumsum() - 1
    is_step = np.ones(lasts[-1] + 1, bool)
    is_step[lasts] = False
    steps = is_step.cumsum() - 1  # A masked row repeats the step before it.

    def by_row(name: str, key: str | None = None) -> Any:
        return tree.map_structure(lambda values: values[steps], joined(chunks, name, key))

    def ends(flags: Sequence[bool]) -> np.ndarray:
        column = np.zeros(len(steps), bool)
        column[lasts - 1] = flags
        return column

    network = network_in(module)
    assert network
    layout = network.steps
    observations, numbers = joined_observations(chunks, layout)
    batch = {
        Columns.OBS: numbers,
        Columns.ACTIONS: by_row("actions"),
        Columns.REWARDS: np.where(is_step, by_row("rewards"), 0.0),
        Columns.TERMINATEDS: ends([chunk.is_terminated for chunk in chunks]),
        Columns.TRUNCATEDS: ends([chunk.is_truncated or not chunk.is_done for chunk in chunks]),
        Columns.LOSS_MASK: is_step,
    }
    for key in chunks[0].extra_model_outputs.keys() - {Columns.STATE_OUT}:
        batch[key] = by_row(OUTPUTS, key)
    sequences = (
        _Sequences(lengths, module.model_config["max_seq_len"]) if module.is_stateful() else None
    )
    flat, batch = batch, sequences.padded(batch, chunks, module) if sequences else batch
    if sequences:  # Padding is a blank observation, which costs nothing to encode.
        batch[Columns.OBS].ravel()[~sequences.filled] = len(observations)
        observations = RaggedBatch.concatenate(
            [observations, layout.from_rows(layout.blank_rows(1))]
        )
    batch[Columns.OBS] = rows_for(device, observations, batch[Columns.OBS], prepares=advantages)
    batch = convert_to_torch_tensor(batch, device)
    if advantages:
        values = _values(module, batch, torch.device(device), config.minibatch_size).ravel()
        columns = _advantages(
            flat, values[sequences.filled] if sequences else values, config, scale
        )
        batch |= convert_to_torch_tensor(
            tree.map_structure(sequences.pad, columns) if sequences else columns, device
        )
        # Rows and sequences that hold only a last observation have done their job.
        kept = np.flatnonzero(sequences.pad(is_step).any(axis=1) if sequences else is_step)
        if not sequences:
            del batch[Columns.LOSS_MASK]  # On a GPU, each masked mean would wait for the host.
        batch = taken(batch, kept, device)
    return dict(batch)


@torch.no_grad()
def _values(module: Any, batch: Batch, device: torch.device, minibatch: int | None) -> np.ndarray:
    rows = _VALUE_ROWS["cpu" if device.type == "cpu" else "gpu"]
    if device.type == "cpu":  # A small minibatch may be so for its long lists.
        rows = min(rows, 2 * (minibatch or rows))
    step = max(rows * len(batch[Columns.OBS]) // batch[Columns.REWARDS].numel(), 1)
    parts, changes = [], []
    for at in range(0, len(batch[Columns.OBS]), step):
        given = tree.map_structure(itemgetter(slice(at, at + step)), batch)
        before = dict(given)
        parts.append(module.compute_values(given))
        changes.append({key: own for key, own in given.items() if own is not before.get(key)})
    # A module may prepare the train batch here, as RLlib's example of action masks does.
    if changes[0] and all(isinstance(own, torch.Tensor) for own in tree.flatten(changes)):
        batch |= tree.map_structure(lambda *own: torch.cat(own), *changes)
    return np.asarray(torch.cat(parts).numpy(force=True))


def _advantages(batch: Batch, values: np.ndarray, config: Any, scale: ReturnScale | None) -> Batch:
    terminated, rewards = batch[Columns.TERMINATEDS], batch[Columns.REWARDS]
    next_values = np.where(terminated, 0.0, np.append(values[1:], [0.0]))
    is_last = terminated | batch[Columns.TRUNCATEDS]
    # RLlib standardises advantages together with those of the masked rows, which mean nothing.
    counted: Any = slice(None)
    if scale and scale.adapts:
        counted, rewards = batch[Columns.LOSS_MASK], rewards.astype(np.float64)
        discounts = config.gamma * ~terminated[counted]
        rewards[counted] = scale.rescaled(rewards[counted], discounts, is_last[counted])
    advantages = generalized_advantages(
        rewards, values, next_values, is_last, config.gamma, config.lambda_
    )
    mean, deviation = advantages[counted].mean(), advantages[counted].std()
    return {
        Columns.ADVANTAGES: (advantages - mean)
        / max(scale.least_deviation if scale else 1e-4, deviation),
        Columns.VALUE_TARGETS: advantages + values,
    }


class _Sequences(Sequences):
    """Chunks of `lengths` rows, cut into sequences that are padded to `size`."""

    def __init__(self, lengths: np.ndarray, size: int) -> None:
        self.counts = -(-lengths // size)
        cut = np.full(self.counts.sum(), size, np.int32)
        cut[self.counts.cumsum() - 1] -= self.counts * size - lengths
        super().__init__(cut, size)

    def padded(self, batch: Batch, chunks: Sequence[Any], module: Any) -> Batch:
        initial = convert_to_numpy(module.get_initial_state())
        states = []
        for chunk, count in zip(chunks, self.counts.tolist(), strict=True):
            buffer = chunk.extra_model_outputs[Columns.STATE_OUT]
            before = np.arange(count) * self.size + buffer.lookback - 1
            states.append([leaf[before] for leaf in tree.flatten(buffer.data)])
            if chunk.t_started == 0:
                for leaf, start in zip(states[-1], tree.flatten(initial), strict=True):
                    leaf[0] = start
        return {
            **tree.map_structure(self.pad, batch),
            Columns.STATE_IN: tree.unflatten_as(
                initial, list(map(np.concatenate, zip(*states, strict=True)))
            ),
            Columns.SEQ_LENS: self.lengths,
        }
