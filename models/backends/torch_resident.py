"""A train batch's observations, uploaded once, from which minibatches are cut on the device."""

import numpy as np
import torch

from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.paths import Path
from rllib_ext.ragged.rows import numbered_rows

#: Kinds of device. On a CPU, numpy cuts a minibatch more quickly.
RESIDENT_ON = {"cuda", "mps"}


class Resident:
    def __init__(self, batch: RaggedBatch, device: torch.device) -> None:
        self.columns, self.take, self.device = batch.columns, batch.take, device
        self.tensors = [torch.tensor(_indexable(array), device=device) for array in batch.arrays]
        self.within = [column.within for column in batch.columns]
        if batch.forbidden is not None:
            self.tensors.append(torch.tensor(batch.forbidden, device=device))
            self.within.append(None)
        bounds = batch.bounds()
        #: By list, its rows in each observation. The host's copy gives sizes without waiting.
        self.counts = {path: np.diff(edges) for path, edges in bounds.items() if path is not None}
        self.spans = {
            path: torch.from_numpy(np.stack([bounds[path][1:], counts])).to(device)
            for path, counts in self.counts.items()
        }

    def cut(self, numbers: np.ndarray) -> list[torch.Tensor]:
        """The columns of these observations, and then their part of `forbidden`, if any."""
        chosen = torch.from_numpy(numbers).to(self.device, non_blocking=True)
        items: dict[Path | None, torch.Tensor] = {None: chosen}
        for path, spans in self.spans.items():
            total = int(self.counts[path][numbers].sum())
            ends, counts = spans[:, chosen]
            shifts = (ends - counts.cumsum(0)).repeat_interleave(counts, output_size=total)
            items[path] = shifts + torch.arange(total, device=self.device)
        pairs = zip(self.within, self.tensors, strict=True)
        return [tensor.index_select(0, items[within]) for within, tensor in pairs]


def _indexable(array: np.ndarray) -> np.ndarray:
    """torch cannot select from unsigned integers of more than a byte."""
    is_wide = array.dtype.kind == "u" and array.itemsize > 1
    return array.astype(np.float64 if array.itemsize == 8 else np.int64) if is_wide else array


def keeps_resident(device: torch.device) -> bool:
    return torch.device(device).type in RESIDENT_ON


def rows_for(device: torch.device, batch: RaggedBatch, numbers: np.ndarray) -> np.ndarray:
    """Numbered rows for a learner on `device`. An upload lives as long as they do."""
    # Shared items are told apart on the host, so such a batch is uploaded a minibatch at a time.
    is_resident = keeps_resident(device) and batch.shared_column is None
    return numbered_rows(Resident(batch, device) if is_resident else batch, numbers)
