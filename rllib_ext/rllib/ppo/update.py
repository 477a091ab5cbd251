"""The loop over a train batch's minibatches."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from torch import Tensor

from ..divergence import DroppedGradients
from ..taking import taken
from .descent import Descent
from .loss import COLUMNS, FIGURES, Loss
from .static import StaticSteps, obstacle_to_static_shapes

logger = logging.getLogger(__name__)

Batch = dict[str, Any]
_ATTRIBUTE = "_rllib_ext_epochs"
_IN_RLLIB = (
    "memory, several learners, or a loss, optimizer or callback of your own needs RLlib's loop"
)


@dataclass
class Step:
    """Learns from one minibatch."""

    model: torch.nn.Module
    #: Gives the logits, and the values unless there is no critic.
    predict: Callable[[Batch], tuple[Tensor, Tensor | None]]
    loss: Loss
    descent: Descent
    #: A `TorchStudent`, if the policy has or has had a teacher.
    student: Any = None

    @property
    def is_taught(self) -> bool:
        return bool(self.student and (self.student.penalty or not self.student.is_free))

    def __call__(self, batch: Batch, rates: Tensor, reports: bool, fillers: int = 0) -> Tensor:
        """Gives the gradient's norm, and then any figures.

        `rates` are the learning rate and the loss's coefficients. The last `fillers` observations
        only make up a fixed size, and no other column has them.
        """
        # First, as a ModelV2 keeps the values of its last call.
        penalty = self.student.penalty_loss(self.model) if self.is_taught else None
        logits, values = self.predict(batch)
        if penalty is not None:
            logits = self.student.held(logits)
        if fillers:
            logits, values = logits[:-fillers], values if values is None else values[:-fillers]
        loss, figures = self.loss(logits, values, batch, rates[1:], reports)
        norm = self.descent.step(loss if penalty is None else loss + penalty, rates[0])[None]
        return norm if figures is None else torch.cat([norm, figures])


class Epochs:
    """For one policy. `ops` are the built-in model's, and None for a model of the user's own."""

    def __init__(self, ops: Any) -> None:
        self.ops, self.dropped = ops, DroppedGradients()
        self.static: StaticSteps | None = None

    def learn(
        self,
        step: Step,
        batch: Batch,
        minibatches: Sequence[np.ndarray],
        vf_loss_coeff: float,
        entropy_coeff: float,
        kl_coeff: float,
        reports_all: bool,
    ) -> dict[str, np.ndarray]:
        """`minibatches` number the rows of each. Gives the figures of the last one, or of all."""
        device = step.descent.flat.device
        if self.ops is not None:
            batch = {name: batch[name] for name in (Columns.OBS, *COLUMNS)}
        rates = step.descent.group["lr"], 1, vf_loss_coeff, -entropy_coeff, kl_coeff
        given = torch.tensor(rates, dtype=torch.float32, device=device)
        # The last one is always made in Python, where the statistics of observations note it.
        results = self._at_static_shapes(step, batch, minibatches[:-1], given)
        for number in range(len(results), len(minibatches)):
            reports = reports_all or number == len(minibatches) - 1
            results.append(step(taken(batch, minibatches[number], device), given, reports))
        norms = torch.stack([own[0] for own in results]).numpy(force=True)
        self.dropped.count(are_finite := np.isfinite(norms).tolist())
        if not all(are_finite):
            logger.warning(
                "%d gradients were not finite, and were dropped.", are_finite.count(False)
            )
        reported = torch.stack(results if reports_all else results[-1:]).numpy(force=True)
        return dict(zip(("gradient_norm", *FIGURES), reported.T, strict=True))

    def _at_static_shapes(
        self, step: Step, batch: Batch, minibatches: Sequence[np.ndarray], rates: Tensor
    ) -> list[Tensor]:
        if rates.is_cpu or not minibatches:
            return []
        obstacle = obstacle_to_static_shapes(step, self.ops, batch[Columns.OBS])
        results = []
        if not obstacle:
            if self.static is None or not self.static.makes(step):
                self.static = StaticSteps(step, self.ops)
            results = self.static.learn(batch, minibatches, rates)
            obstacle = self.static.replayed.obstacle
        if obstacle:
            note_obstacle(rates.device, obstacle)
        return results


def epochs_of(optimizer: Any, ops: Any) -> Epochs:
    """They live as long as the optimizer, whose stored state has no such attribute."""
    if _ATTRIBUTE not in vars(optimizer):
        vars(optimizer)[_ATTRIBUTE] = Epochs(ops)
    epochs: Epochs = vars(optimizer)[_ATTRIBUTE]
    return epochs


@cache
def note_obstacle(device: torch.device, obstacle: str = _IN_RLLIB) -> None:
    """Says each one once, and only to a GPU's user."""
    if torch.device(device).type != "cpu":
        logger.warning("PPO learns without a CUDA graph, and so more slowly: %s.", obstacle)
