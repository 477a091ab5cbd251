"""PPO's loss, and the figures that RLlib reports of it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

#: What the loss reads of a train batch.
COLUMNS = (
    Columns.ACTIONS,
    Columns.ACTION_LOGP,
    Columns.ACTION_DIST_INPUTS,
    Columns.ADVANTAGES,
    Columns.VALUE_TARGETS,
)
FIGURES = (
    "total_loss",
    "policy_loss",
    "vf_loss",
    "entropy",
    "kl",
    "vf_loss_unclipped",
    "vf_explained_var",
)
_HALF_LOG_TAU = math.log(math.tau) / 2


class Categorical:
    """RLlib's takes five times as many operations, and some of them wait for a GPU."""

    def __init__(self, logits: Tensor) -> None:
        # A user's mask may be -inf, which times a probability of 0 would be NaN.
        self.logps = logits.log_softmax(1).clamp(min=-1e30)
        self.probabilities = self.logps.exp()

    def logp(self, actions: Tensor) -> Tensor:
        return self.logps.gather(1, actions.long().view(-1, 1)).view(-1)

    def entropy(self) -> Tensor:
        return -(self.probabilities * self.logps).sum(1)

    def kl(self, other: "Categorical") -> Tensor:
        return (self.probabilities * (self.logps - other.logps)).sum(1)


class Gaussian:
    """From means, and then logarithms of deviations."""

    def __init__(self, inputs: Tensor) -> None:
        self.mean, self.log_std = inputs.chunk(2, dim=1)

    def logp(self, actions: Tensor) -> Tensor:
        gaps = (actions.reshape_as(self.mean) - self.mean) / self.log_std.exp()
        return -(gaps.square() / 2 + self.log_std + _HALF_LOG_TAU).sum(1)

    def entropy(self) -> Tensor:
        return (self.log_std + (_HALF_LOG_TAU + 0.5)).sum(1)

    def kl(self, other: "Gaussian") -> Tensor:
        logs, gaps = self.log_std - other.log_std, (self.mean - other.mean) / other.log_std.exp()
        return (((2 * logs).exp() + gaps.square() - 1) / 2 - logs).sum(1)


@dataclass(frozen=True)
class Loss:
    #: From logits to one of RLlib's distributions.
    distribution: Callable[[Tensor], Any]
    clip_param: float
    vf_clip_param: float
    measures_kl: bool
    penalizes_kl: bool

    def __call__(
        self,
        logits: Tensor,
        values: Tensor | None,
        batch: Mapping[str, Any],
        coefficients: Tensor,
        reports: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """The loss, and if it `reports`, the `FIGURES`.

        `coefficients` weigh the policy's loss, the values' loss, the entropy and the divergence.
        """
        current, targets = self.distribution(logits), batch[Columns.VALUE_TARGETS]
        ratio = (current.logp(batch[Columns.ACTIONS]) - batch[Columns.ACTION_LOGP]).exp()
        clipped, costs = (
            ratio.clamp(1 - self.clip_param, 1 + self.clip_param),
            -batch[Columns.ADVANTAGES],
        )
        errors = torch.zeros_like(targets) if values is None else (values - targets).square()
        terms = [
            torch.maximum(costs * ratio, costs * clipped),
            errors.clamp(max=self.vf_clip_param),
            current.entropy(),
        ]
        if self.penalizes_kl or (self.measures_kl and reports):
            terms.append(self.distribution(batch[Columns.ACTION_DIST_INPUTS]).kl(current))
        counted = 3 + self.penalizes_kl
        loss = torch.stack(terms[:counted]).mean(1).dot(coefficients[:counted])
        if not reports:
            return loss, None
        with torch.no_grad():
            unmeasured = [torch.zeros_like(errors)] * (4 - len(terms))
            means = torch.stack([*terms, *unmeasured, errors]).mean(1)
            unexplained = targets if values is None else targets - values
            explained = (1 - unexplained.var() / (targets.var() + 1e-6)).clamp(min=-1)
            return loss, torch.cat([loss[None], means, explained[None]])
