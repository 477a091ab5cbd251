"""The units in which a policy's values are learned."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .advantages import discounted_sums

#: About how many steps are remembered, and at least how many batches.
_HORIZON, _LEAST_BATCHES = 30_000, 10
#: With a discount of 1, rewards are summed over at most about this many steps.
_LONGEST = 1000


@dataclass
class ReturnScale:
    """The running mean and spread of returns. A value `v` stands for `mean + spread * v`.

    Both are estimated from rewards alone. Estimates from a critic would feed back on themselves.
    """

    #: False leaves rewards as they are.
    adapts: bool = True
    #: DQN's values are not shifted, since it explores by starting from zero.
    shifts: bool = True
    #: The steps counted, and the means of their rewards and of 1 minus their discounts.
    steps: float = 0.0
    reward: float = 0.0
    ending: float = 1.0
    #: The steps of the batches in which returns varied, and the variance in those.
    varied_steps: float = 0.0
    variance: float = 0.0

    @property
    def mean(self) -> float:
        # While all returns are alike, a critic that starts above them leads to untried states.
        return self._usual_return * (self.shifts and self.variance > 0)

    @property
    def spread(self) -> float:
        return float(np.sqrt(self.variance)) or abs(self._usual_return) or 1.0

    @property
    def least_deviation(self) -> float:
        """By which advantages are divided.

        Once a task is solved they are only the critic's error, and at full size would undo it.
        """
        return 0.1 if self.variance > 0 else 1e-4

    @property
    def _usual_return(self) -> float:
        return self.reward / max(self.ending, 1 / _LONGEST)

    def rescaled(
        self, rewards: np.ndarray, discounts: np.ndarray, is_last: np.ndarray | None = None
    ) -> np.ndarray:
        """Count these steps, and give the rewards whose returns are in the new units.

        Args:
            rewards: As the environment gave them.
            discounts: Of what follows each step, and so 0 for a terminal one.
            is_last: Marks the end of each trajectory, where the steps are in order.
        """
        if not (self.adapts and len(rewards)):
            return rewards
        rewards, discounts = rewards.astype(np.float64), discounts.astype(np.float64)
        self._count(rewards, discounts, is_last)
        # Lowering every value by the same amount is a shaping, which changes no best policy.
        return np.asarray((rewards - self.mean * (1 - discounts)) / self.spread)

    def _count(
        self, rewards: np.ndarray, discounts: np.ndarray, is_last: np.ndarray | None
    ) -> None:
        share = _share(len(rewards), self.steps)
        self.steps += len(rewards)
        self.reward += share * (float(rewards.mean()) - self.reward)
        self.ending += share * (1 - float(discounts.mean()) - self.ending)
        errors = rewards - self._usual_return * (1 - discounts)
        # This would be the variance of returns if the steps were independent.
        variance = np.mean(errors**2) / max(1 - np.mean(discounts**2), 1 / _LONGEST)
        if is_last is not None:
            variance = max(variance, np.mean(discounted_sums(errors, discounts * ~is_last) ** 2))
        if not self.shifts:
            variance = max(variance, np.mean(rewards**2))
        if np.sqrt(variance) > 1e-4 * np.abs(rewards).max() > 0:  # Less may be only rounding.
            share = _share(len(rewards), self.varied_steps)
            self.varied_steps += len(rewards)
            self.variance += share * (float(variance) - self.variance)

    def agree(self, all_: Sequence["ReturnScale"]) -> None:
        """Take the means over all learners, each of which has counted its share of the batches."""
        for count, names in (("steps", ("reward", "ending")), ("varied_steps", ("variance",))):
            counts = [getattr(own, count) for own in all_]
            for name in names if any(counts) else ():
                values = [getattr(own, name) for own in all_]
                setattr(self, name, float(np.average(values, weights=counts)))
            setattr(self, count, max(counts))


def _share(new: int, earlier: float) -> float:
    return new / (min(earlier, max(_HORIZON, _LEAST_BATCHES * new)) + new)
