"""Whether a policy's weights can still give finite outputs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import tree

#: The product of two larger numbers would be infinite in float32.
_LARGEST = 1e19


def are_finite(weights: Any) -> bool:
    """`weights` is any nesting of arrays."""
    arrays = map(np.asarray, tree.flatten(weights))
    return all(
        np.abs(array).max(initial=0) < _LARGEST for array in arrays if array.dtype.kind == "f"
    )


def diverged_policies(algo: Any) -> list[str]:
    if algo.config.enable_rl_module_and_learner:
        return list(next(iter(algo.learner_group.foreach_learner(_diverged_modules))).get())
    policies = algo.env_runner.policy_map.items()
    return [key for key, policy in policies if not are_finite(policy.get_weights())]


def _diverged_modules(learner: Any) -> list[str]:
    modules = learner.module.items()
    return [
        key
        for key, module in modules
        if isinstance(module, torch.nn.Module) and not _are_finite(module.parameters())
    ]


@torch.no_grad()
def _are_finite(parameters: Iterable[torch.Tensor]) -> bool:
    return bool(torch.nn.utils.get_total_norm(list(parameters)) < _LARGEST)
