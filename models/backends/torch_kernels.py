"""Quicker kernels for the backbone, with the same weights and results.

On x86, torch runs dense layers and tanh through Intel's MKL, which takes slow paths on AMD
processors. oneDNN, which is always installed beside it, and torch's own sigmoid do not.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

#: Multiplications below which oneDNN's overhead outweighs its speed.
_LEAST_WORK = 2_000_000
#: oneDNN compiles for milliseconds on each new shape, so only round batch sizes, which recur, use
#: it.
_ROUND_BATCH = 32
_LEAST_TANHS = 8192


@cache
def mkl_is_slow() -> bool:
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(libraries) and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


@cache
def _onednn_is_quicker() -> bool:
    """Without AVX-512, which MKL leaves unused, the two are level."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _is_plain(x: Tensor) -> bool:
    tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return x.is_cpu and x.dtype is torch.float32 and not tracing and mkl_is_slow()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias"""
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        product = nn.functional.linear if torch.is_grad_enabled() else _product
        return (
            product(gradient, weight.T) if needs_x else None,
            product(gradient.T, x.T) if needs_weight else None,
            gradient.sum(0) if needs_bias else None,
        )


def _tanh(x: Tensor) -> Tensor:
    return (x + x).sigmoid_().mul_(2).sub_(1)


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        y = _tanh(x.detach())
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)


class QuickLinear(nn.Linear):
    def forward(self, x: Tensor) -> Any:
        is_round = x.numel() % (_ROUND_BATCH * self.in_features) == 0
        is_worth_it = is_round and x.numel() * self.out_features >= _LEAST_WORK
        if not (is_worth_it and _onednn_is_quicker() and _is_plain(x)):
            return super().forward(x)
        product = _Linear.apply if torch.is_grad_enabled() else _product
        if x.ndim == 2:
            return product(x, self.weight, self.bias)
        return product(x.flatten(0, -2), self.weight, self.bias).unflatten(0, x.shape[:-1])


class QuickTanh(nn.Tanh):
    def forward(self, x: Tensor) -> Any:
        if x.numel() < _LEAST_TANHS or not _is_plain(x):
            return x.tanh()
        return _Tanh.apply(x) if x.requires_grad else _tanh(x)
