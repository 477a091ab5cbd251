"""A train batch that a processor goes through several times, with its rows' inputs made once.

Most of a row's encoding, such as scaled numbers, counts and places, depends on no weight. It holds
for as long as the statistics of observations do, which under PPO is a whole train batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.batch import Selection, ranges

from ..encoder import ForwardPass
from ..encoder.forward_pass import Field
from ..encoder.leaves import Coded, Scaled, Unscaled
from ..encoder.lists import Bag, Ones, Pooled
from ..encoder.recording import PASSES
from ..encoder.relative import Relative
from ..encoder.unpadding import as_layout

#: About so many rows are prepared at a time, so that what is made on the way stays in the cache.
_CHUNK = 16_384


class Prepared:
    """A source of numbered rows."""

    def __init__(self, batch: RaggedBatch) -> None:
        self.batch, self.columns, self.take = batch, batch.columns, batch.take
        self.arrays, self.shared_column = batch.arrays, batch.shared_column
        self._lists: dict[tuple[Pooled, Any], _PreparedList] = {}

    def cut(self, numbers: np.ndarray) -> tuple[Sequence[Tensor], Tensor | None]:
        """The columns of these observations, and their part of `forbidden`."""
        columns = _Columns(Selection(self.batch, numbers), range(len(self.columns)))
        forbidden = self.batch.forbidden
        return columns, None if forbidden is None else torch.from_numpy(forbidden[numbers])

    def first_layer(
        self,
        read: Callable[[RaggedBatch], ForwardPass],
        numbers: np.ndarray,
        entities: Pooled,
        forward: ForwardPass,
        sizes: Sequence[int],
    ) -> Iterator[Tensor]:
        """A `FirstLayer`. `forward` is what `read` gives of the observations at `numbers`."""
        if (key := (entities, forward.ops)) not in self._lists:
            self._lists[key] = _PreparedList(entities, self.batch, read, forward)
        return self._lists[key].first_layer(forward, numbers, sizes)


@dataclass
class _Columns(Sequence[Tensor]):
    """Each is cut when it is read, and most of a prepared list's never are."""

    selection: Selection
    numbers: range

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Columns(self.selection, self.numbers[index])
        return torch.from_numpy(self.selection.column(self.numbers[index]))


class _PreparedList:
    def __init__(
        self,
        entities: Pooled,
        batch: RaggedBatch,
        read: Callable[[RaggedBatch], ForwardPass],
        like: ForwardPass,
    ) -> None:
        ops: Any = like.ops
        self.entities = entities
        self.fixed, self.learned, self.bags = list[Field](), list[Field](), list[Bag]()
        self._sort_fields()
        self.edges = batch.bounds()[entities.path]
        width = len(self.fixed_rows) + sum(bag.cells for bag in self.bags) + 1
        # The last input is 1, for the bias.
        self.inputs = torch.ones(int(self.edges[-1]), width)
        chunks = np.array_split(
            np.arange(len(batch)), min(len(self.inputs) // _CHUNK + 1, len(batch))
        )
        with torch.no_grad(), ops.not_recording():
            ops.start_recording()
            for numbers in chunks:
                forward = as_layout(read(batch.take(numbers)), like.layout, ops)
                rows = slice(self.edges[numbers[0]], self.edges[numbers[-1] + 1])
                if parts := self._parts(forward):
                    self.inputs[rows, :-1] = torch.cat(parts, 1)
            if len(chunks) > PASSES:  # Or the statistics would follow only the last episodes.
                ops.start_recording()
                drawn = np.random.default_rng(0).permutation(len(batch))[: len(chunks[0])]
                self._parts(as_layout(read(batch.take(drawn)), like.layout, ops))
            self.noted = ops.noted

    def _sort_fields(self) -> None:
        """Also finds the rows of the first layer's weight that each kind of field meets."""
        fixed, learned, start = list[int](), list[int](), 0
        self.order_rows: list[slice] = []
        for field in self.entities.row.fields:
            rows, start = range(start, start + field.width), start + field.width
            if isinstance(field, Bag) and field.order:
                self.bags.append(field)
                self.order_rows.append(slice(rows[field.kinds], start))
                rows = rows[: field.kinds]
            (self.fixed if _is_fixed(field) else self.learned).append(field)
            (fixed if _is_fixed(field) else learned).extend(rows)
        fixed += range(start, start + (self.entities.place.width if self.entities.place else 0))
        self.fixed_rows, self.learned_rows = (torch.tensor(own).long() for own in (fixed, learned))

    def _parts(self, forward: ForwardPass) -> list[Tensor]:
        parts, places = [], []
        for field in self.fixed:
            own, *by_place = field.inputs(forward) if isinstance(field, Bag) else [field(forward)]
            parts.append(own)
            places += by_place
        return parts + (self.entities.place.parts(forward) if self.entities.place else []) + places

    def first_layer(
        self, forward: ForwardPass, numbers: np.ndarray, sizes: Sequence[int]
    ) -> Iterator[Tensor]:
        ops: Any = forward.ops
        if ops.noted is not None:
            ops.noted |= self.noted
        starts = self.edges[numbers]
        rows = torch.from_numpy(ranges(starts, self.edges[numbers + 1] - starts))
        weight, bias = ops.weight(self.entities.first.weight), ops.weight(self.entities.first.bias)
        # A bag's own weight is folded into the layer's, so no gradient is needed for any input.
        pairs = zip(self.bags, self.order_rows, strict=True)
        folded = [ops.weight(bag.order).mm(weight[own]) for bag, own in pairs]
        whole = torch.cat([weight.index_select(0, self.fixed_rows), *folded, bias[None]])
        if self.learned:
            others = torch.cat([field(forward) for field in self.learned], 1).split(list(sizes))
            of_others = weight.index_select(0, self.learned_rows)
        for number, block in enumerate(rows.split(list(sizes))):
            outputs = self.inputs.index_select(0, block).mm(whole)
            if self.learned:
                outputs.addmm_(others[number], of_others)
            yield outputs.relu_()


def _is_fixed(field: Field) -> bool:
    if isinstance(field, Coded):
        return not field.is_embedded
    return isinstance(field, Scaled | Unscaled | Relative | Ones | Bag)
