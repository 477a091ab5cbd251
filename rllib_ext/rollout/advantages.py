"""Discounted sums over many trajectories at once."""

import numpy as np


def discounted_sums(values: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """out[i] = values[i] + discounts[i] * out[i + 1]. A discount of 0 ends a trajectory.

    Each pass doubles the steps that are summed, so passes grow with the log of the longest.
    """
    sums, weights = values.astype(np.float64), discounts.astype(np.float64)
    reach = 1
    while reach < len(sums) and weights[:-reach].any():
        sums[:-reach] += weights[:-reach] * sums[reach:]
        weights[:-reach] = weights[:-reach] * weights[reach:]
        reach *= 2
    return sums


def generalized_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    is_last: np.ndarray,
    gamma: float,
    lambda_: float,
) -> np.ndarray:
    """`next_values` is 0 after a terminal step, and `is_last` marks each trajectory's last step."""
    errors = rewards + gamma * next_values.astype(np.float64) - values
    return discounted_sums(errors, np.where(is_last, 0.0, gamma * lambda_))
