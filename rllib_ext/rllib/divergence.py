"""Whether a policy's weights can still give finite outputs, and still learn."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import tree

from rllib_ext.errors import DivergenceError
from rllib_ext.models.encoder import statistics

#: The product of two larger numbers would be infinite in float32.
_LARGEST = 1e19
#: A gradient that is not finite is dropped. After this many in a row, none will be.
_MOST_DROPPED = 100


def are_finite(weights: Mapping[str, Any]) -> bool:
    """Statistics are in the environment's units, so they may be of any size."""
    learned = [own for name, own in weights.items() if statistics.NAME not in str(name)]
    arrays = map(np.asarray, tree.flatten(learned))
    return all(
        np.abs(array).max(initial=0) < _LARGEST for array in arrays if array.dtype.kind == "f"
    )


@torch.no_grad()
def are_parameters_finite(parameters: Iterable[torch.Tensor]) -> bool:
    return bool(torch.nn.utils.get_total_norm(list(parameters)) < _LARGEST)


class DroppedGradients:
    in_a_row = 0

    def count(self, are_finite: Iterable[bool]) -> None:
        for is_finite in are_finite:
            self.in_a_row = 0 if is_finite else self.in_a_row + 1
            if self.in_a_row >= _MOST_DROPPED:
                raise DivergenceError(
                    f"Training has diverged: {_MOST_DROPPED} gradients in a row were not finite."
                )
