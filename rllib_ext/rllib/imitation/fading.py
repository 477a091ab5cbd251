"""Lets the teacher's penalty fade only while the return holds up.

Where rewards are noisy, an algorithm on its own may settle far below a policy that it was given.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean, stdev

#: In shares of the fade: how long the return is watched first, and how far back its mean looks.
_WATCHED, _REMEMBERED = 0.1, 0.05
#: Fewer returns say too little of their noise.
_LEAST_RETURNS = 8


@dataclass
class Fade:
    """It goes back for as long as the return is below `floor`."""

    #: How far it has come.
    steps: int = 0
    first_returns: list[float] = field(default_factory=list)
    #: One deviation under the mean of the first returns.
    floor: float | None = None
    recent: float = 0.0

    def advance(self, steps: int) -> None:
        if self.floor is None or self.recent >= self.floor:
            self.steps += steps
            return
        self.steps = max(self.steps - steps, 0)
        if not self.steps:  # The whole penalty has not helped, so the problem has become harder.
            self.first_returns, self.floor = [], None

    def note(self, earned: float, steps: int, length: int) -> None:
        """An iteration of so many `steps` reports the return `earned`."""
        if not (steps and math.isfinite(earned)):
            return
        if self.floor is not None:
            self.recent += min(steps / (_REMEMBERED * length), 1) * (earned - self.recent)
            return
        self.first_returns.append(earned)
        if self.steps >= _WATCHED * length and len(self.first_returns) >= _LEAST_RETURNS:
            self.recent = fmean(self.first_returns)
            self.floor, self.first_returns = self.recent - stdev(self.first_returns), []
