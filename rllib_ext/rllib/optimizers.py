"""torch's optimizers, with less Python for each step."""

from collections.abc import Iterable

import torch


def fuse(optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Have Adam update all weights in one call. Its results and its stored state stay the same."""
    for optimizer in optimizers:
        if type(optimizer) is torch.optim.Adam:
            for group in optimizer.param_groups:
                group["fused"] = not group["foreach"]
