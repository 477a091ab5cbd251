"""A train batch's observations, uploaded once, from which minibatches are cut on the device."""

from collections.abc import Mapping

import numpy as np
import torch

from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.paths import Path
from rllib_ext.ragged.rows import numbered_rows

from .torch_prepared import Prepared

#: Kinds of device. On a CPU, numpy cuts a minibatch more quickly.
RESIDENT_ON = {"cuda", "mps"}


class Resident:
    """Each column ends in one blank item, from which `cut_to_fit` makes its spare rows."""

    def __init__(self, batch: RaggedBatch, device: torch.device) -> None:
        self.columns, self.take, self.device = batch.columns, batch.take, device
        #: The number of the blank observation.
        self.blank = len(batch)
        self.tensors = [self._uploaded(_indexable(array)) for array in batch.arrays]
        self.within = [column.within for column in batch.columns]
        if batch.forbidden is not None:
            self.tensors.append(self._uploaded(batch.forbidden))
            self.within.append(None)
        bounds = {path: edges for path, edges in batch.bounds().items() if path is not None}
        #: By list, its rows in each observation. The host's copy gives sizes without waiting.
        self.counts = {path: np.diff(edges) for path, edges in bounds.items()}
        self.blanks = {path: int(edges[-1]) for path, edges in bounds.items()}
        self.spans = {
            path: self._uploaded(np.stack([bounds[path][:-1], counts], axis=1))
            for path, counts in self.counts.items()
        }
        for path, spans in self.spans.items():
            spans[-1, 0].fill_(self.blanks[path])

    def _uploaded(self, array: np.ndarray) -> torch.Tensor:
        # `torch.tensor` would first copy it on the host.
        is_usable = array.flags.writeable and array.flags.c_contiguous
        on_device = torch.from_numpy(array if is_usable else array.copy()).to(self.device)
        return torch.cat([on_device, on_device.new_zeros(1, *array.shape[1:])])

    def cut(self, numbers: np.ndarray) -> list[torch.Tensor]:
        """The columns of these observations, and then their part of `forbidden`, if any."""
        totals = {path: int(counts[numbers].sum()) for path, counts in self.counts.items()}
        return self._cut(torch.from_numpy(numbers).to(self.device, non_blocking=True), totals)

    def cut_to_fit(self, chosen: torch.Tensor, room: Mapping[Path, int]) -> list[torch.Tensor]:
        """As `cut`, with so many rows in each list.

        The last of `chosen` is the `blank` observation, which gets the spare ones: at least one.
        """
        tensors = self._cut(chosen, room, fills=True)
        for column, lengths in zip(self.columns, tensors, strict=False):
            if column.holds_lengths:
                lengths[-1:] += room[column.path] - lengths.sum()
        return tensors

    def _cut(
        self, chosen: torch.Tensor, totals: Mapping[Path, int], fills: bool = False
    ) -> list[torch.Tensor]:
        items: dict[Path | None, torch.Tensor] = {None: chosen}
        for path, spans in self.spans.items():
            total, (starts, counts) = totals[path], spans.index_select(0, chosen).unbind(1)
            shifts = starts + counts - counts.cumsum(0)
            if fills:
                counts[-1:] += total - counts.sum()
            shifts = shifts.repeat_interleave(counts, output_size=total)
            items[path] = shifts + torch.arange(total, device=self.device)
            if fills:
                items[path].clamp_(max=self.blanks[path])
        pairs = zip(self.within, self.tensors, strict=True)
        return [tensor.index_select(0, items[within]) for within, tensor in pairs]


def _indexable(array: np.ndarray) -> np.ndarray:
    """torch cannot select from unsigned integers of more than a byte."""
    is_wide = array.dtype.kind == "u" and array.itemsize > 1
    return array.astype(np.float64 if array.itemsize == 8 else np.int64) if is_wide else array


def keeps_resident(device: torch.device) -> bool:
    return torch.device(device).type in RESIDENT_ON


def rows_for(
    device: torch.device, batch: RaggedBatch, numbers: np.ndarray, prepares: bool = False
) -> np.ndarray:
    """Numbered rows for a learner on `device`. An upload lives as long as they do.

    It `prepares` a batch only if asked, as the statistics must not change while that is in use.
    """
    # Shared items are told apart on the host, so such a batch is uploaded a minibatch at a time.
    if keeps_resident(device) and batch.shared_column is None:
        return numbered_rows(Resident(batch, device), numbers)
    is_prepared = prepares and torch.device(device).type == "cpu"
    return numbered_rows(Prepared(batch) if is_prepared else batch, numbers)
