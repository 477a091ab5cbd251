"""Quicker forms of torch's layers and optimizers, with the same weights and results."""

from collections.abc import Iterable

import torch
import torch.utils.deterministic
from torch import nn

from rllib_ext.models.backends.torch_kernels import QuickLinear, QuickTanh, mkl_is_slow

_QUICK_CLASSES: dict[type, type] = {nn.Linear: QuickLinear, nn.Tanh: QuickTanh}


def use_quick_kernels(model: object) -> None:
    # With a seed, RLlib turns on a mode in which torch fills each new tensor before writing to it.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if isinstance(model, nn.Module) and mkl_is_slow():
        for layer in model.modules():
            layer.__class__ = _QUICK_CLASSES.get(type(layer), type(layer))


def fuse(optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Have Adam update all weights in one call. Its results and its stored state stay the same."""
    for optimizer in optimizers:
        if type(optimizer) is torch.optim.Adam:
            for group in optimizer.param_groups:
                group["fused"] = not group["foreach"]
