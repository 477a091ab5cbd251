"""The entity network in torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.numpy_ops import NUMPY
from rllib_ext.ragged.rows import Rows, are_rows, read_numbered

from ..encoder import ForwardPass, Segments
from ..encoder.network import Network
from ..encoder.recording import Recording
from .torch_attention import attend
from .torch_blocks import plain_first_layer, pooled_in_blocks
from .torch_prepared import Prepared
from .torch_resident import Resident

_DTYPES = {"float32": torch.float32, "float64": torch.float64, "int64": torch.int64}


class TorchOps(Recording, nn.Module):
    """Holds the network's weights, and binds `Ops`."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network: Any = network
        for name, initial in network.weights.trainable.items():
            deviation = torch.as_tensor(initial.deviation, dtype=torch.float32)
            values = torch.randn(initial.shape) * deviation + initial.mean
            self.register_parameter(name, nn.Parameter(values))
        for name, constant in network.weights.constants.items():
            self.register_buffer(name, torch.from_numpy(constant), persistent=False)
        for name, statistics in network.weights.statistics.items():
            self.register_buffer(name, torch.from_numpy(statistics.initial()))
        self.register_buffer("anchor", torch.zeros(0), persistent=False)
        self.users_modules = nn.ModuleList(
            encoder for encoder in network.users_encoders if isinstance(encoder, nn.Module)
        )

    @property
    def device(self) -> torch.device:
        return self.weight("anchor").device

    def read(self, observations: RaggedBatch | Rows) -> ForwardPass:
        layout = self.network.steps
        source = observations.flat[0] if isinstance(observations, np.ndarray) else None
        if isinstance(source, Prepared) and not layout.decided:  # That head reads a row's fields.
            _, numbers = read_numbered(np.asarray(observations))
            forward = ForwardPass.of_steps(self, layout, *source.cut(numbers))
            forward.first_layer = partial(source.first_layer, self.read, numbers)
            forward.pooled = partial(pooled_in_blocks, forward.first_layer)
            return forward
        if isinstance(source, Resident):
            resident, numbers = read_numbered(np.asarray(observations))
            tensors, count = resident.cut(numbers), len(layout.columns)
        else:
            batch = observations
            if not isinstance(batch, RaggedBatch):
                batch = layout.from_rows(batch)
            given = batch.arrays if batch.forbidden is None else [*batch.arrays, batch.forbidden]
            tensors, count = [torch.from_numpy(array) for array in given], len(batch.arrays)
            if (device := self.device).type != "cpu":
                tensors = [tensor.to(device, non_blocking=True) for tensor in tensors]
        forward = ForwardPass.of_steps(self, layout, tensors[:count], *tensors[count:])
        if self.device.type == "cpu":
            forward.pooled = partial(pooled_in_blocks, plain_first_layer)
        return forward

    def encode(self, observations: RaggedBatch | Rows) -> tuple[Tensor, ForwardPass]:
        forward = self.read(observations)
        return self.network.features(forward), forward

    are_rows = staticmethod(are_rows)

    def blank_rows(self, like: Tensor) -> Any:
        """As many blank observations as `like` has rows."""
        return self.network.steps.blank_rows(len(like))

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, Tensor)

    def is_float(self, x: Tensor) -> bool:
        return x.is_floating_point()

    def tensor(self, value: Any) -> Tensor:
        return torch.as_tensor(value, device=self.device)

    def nonzero(self, x: Tensor) -> Tensor:
        return x.nonzero()[:, 0]

    def longest(self, lengths: Tensor) -> Any:
        return max(int(lengths.max()), 1) if len(lengths) else 1

    def spread(self, x: Tensor, places: Tensor, count: int) -> Tensor:
        return x.new_zeros(count, *x.shape[1:]).index_put_((places,), x)

    def weight(self, name: str) -> Tensor:
        # Not getattr, which costs as much as a small operation.
        found = self._parameters[name] if name in self._parameters else self._buffers[name]
        assert found is not None
        return found

    constant = tensor

    def statistics(self, name: str) -> Callable[[Any], Tensor]:
        rows = self.weight(name).unbind()
        return lambda row: rows[row.value]  # torch.compile cannot index by an enum.

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return x.numpy(force=True)

    def read_statistics(self, name: str) -> np.ndarray:
        return self.to_numpy(self.weight(name))

    def write_statistics(self, name: str, table: np.ndarray) -> None:
        self.weight(name).copy_(torch.from_numpy(table))

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x if x.dtype is _DTYPES[dtype] else x.to(_DTYPES[dtype])

    def count(self, x: Tensor) -> int:
        return x.shape[0]

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x.reshape(shape)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(*axes)

    def concat(self, parts: Sequence[Tensor], axis: int = 1) -> Tensor:
        return torch.cat(list(parts), axis)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop]

    def gather(self, x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index)

    def row_sum(self, x: Tensor) -> Tensor:
        return x.sum(1, keepdim=True)

    def argmax(self, x: Tensor) -> Tensor:
        return x.argmax(1, keepdim=True)

    def clip(self, x: Tensor, low: float | None, high: float | None) -> Tensor:
        return x.clamp(low, high)

    def minimum(self, x: Tensor, other: Tensor) -> Tensor:
        return torch.minimum(x, other)

    def abs(self, x: Tensor) -> Tensor:
        return x.abs()

    def sign(self, x: Tensor) -> Tensor:
        return x.sign()

    def where(self, condition: Tensor, x: Tensor, otherwise: Any) -> Tensor:
        return torch.where(condition, x, otherwise)

    def relu(self, x: Tensor) -> Tensor:
        return x.relu()

    def log1p(self, x: Tensor) -> Tensor:
        return x.log1p()

    def exp(self, x: Tensor) -> Tensor:
        return x.exp()

    def cumsum(self, x: Tensor) -> Tensor:
        return x.cumsum(0)

    def greatest(self, x: Tensor, index: Tensor, size: int) -> Tensor:
        return x.new_full((size,), -torch.inf).scatter_reduce_(0, index, x.detach(), "amax")

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return x.mm(weight) if bias is None else bias.addmm(x, weight)

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return functional.layer_norm(x, gain.shape, gain, bias)

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor, stride: int) -> Tensor:
        x = functional.conv2d(x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1), bias, stride, 1)
        return x.permute(0, 2, 3, 1)

    def segments(self, lengths: Tensor, rows: int | None) -> Segments:
        # numpy is several times quicker at this integer work.
        if lengths.is_cpu and not torch.compiler.is_compiling():
            own = NUMPY.segments(lengths.numpy())
            starts, owner, position = map(torch.from_numpy, (own.starts, own.owner, own.position))
            return Segments(lengths, starts, owner, position)
        firsts = lengths.cumsum(0) - lengths
        owners = torch.repeat_interleave(lengths, output_size=rows)
        return Segments(lengths, firsts, owners, self.arange(len(owners)) - firsts[owners])

    def histogram(self, index: Tensor, size: int, values: Tensor | None = None) -> Tensor:
        if values is None:
            values = torch.ones(1, device=index.device).expand(len(index))
        return values.new_zeros(size).scatter_add_(0, index, values)

    def segment_sum(self, x: Tensor, owner: Tensor, count: int) -> Tensor:
        return x.new_zeros(count, x.shape[1]).index_add_(0, owner, x)

    def pool(self, x: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        pool = _Pool.apply if x.requires_grad else _pool
        found: tuple[Tensor, Tensor] = pool(x, segments.owner, segments.starts)
        return found

    def attend(self, qkv: Tensor, segments: Segments, heads: int, width: int) -> Tensor:
        return attend(qkv, segments, heads, width)


def scaling_of_format_1(model: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """What a state of that format lacks: statistics that scale by the bounds, and never change."""
    return {
        f"{prefix}{path}.{name}": torch.from_numpy(replace(statistics, adapts=False).initial())
        for path, ops in model.named_modules()
        if isinstance(ops, TorchOps)
        for name, statistics in ops.network.weights.statistics.items()
    }


def _sums(x: Tensor, owner: Tensor, starts: Tensor) -> Tensor:
    if x.is_cpu and len(x):  # This takes a fifth of the time of `index_add_`.
        return functional.embedding_bag(torch.arange(len(x)), x, starts, mode="sum")
    return x.new_zeros(len(starts), x.shape[1]).index_add_(0, owner, x)


def _pool(x: Tensor, owner: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    maxima, index = x.new_zeros(len(starts), x.shape[1]), owner[:, None].expand_as(x)
    return maxima.scatter_reduce_(0, index, x, "amax"), _sums(x, owner, starts)


class _Pool(torch.autograd.Function):
    """The gradient of `scatter_reduce`, in a third of the time, with that of the sums."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, owner: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        maxima, sums = _pool(x.detach(), owner, starts)
        ctx.save_for_backward(x, owner, starts, maxima)
        return maxima, sums

    @staticmethod
    def backward(ctx: Any, of_maxima: Tensor, of_sums: Tensor) -> tuple[Tensor, None, None]:
        x, owner, starts, maxima = ctx.saved_tensors
        wins = maxima.index_select(0, owner).eq_(x)
        shares = (of_maxima / _sums(wins, owner, starts).clamp_(min=1)).index_select(0, owner)
        return of_sums.contiguous().index_select(0, owner).addcmul_(wins, shares), None, None
