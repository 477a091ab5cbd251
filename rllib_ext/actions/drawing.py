"""Actions from a policy's `logits`, in numpy."""

import numpy as np

from rllib_ext.errors import DivergenceError

from .choices import FORBIDDEN
from .layout import ActionLayout


def require_finite(outputs: np.ndarray) -> None:
    if not np.isfinite(outputs).all():
        raise DivergenceError(
            "The policy's outputs are not finite: its training has diverged, or an observation "
            "holds huge numbers."
        )


def draw_actions(
    actions: ActionLayout,
    logits: np.ndarray,
    distribution: str,
    rng: np.random.Generator | None,
    scored: bool = True,
) -> tuple[list[np.ndarray], np.ndarray]:
    """An array for each part, as a policy makes them, and the log-probability of the whole."""
    require_finite(logits)
    rng = None if distribution == "greedy" else rng
    drawn = [
        part.draw(logits[:, actions.spans[part.path]], rng, distribution == "squashed", scored)
        for part in actions.parts
    ]
    return [values for values, _ in drawn], sum((own for _, own in drawn[1:]), drawn[0][1])


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    require_finite(values)
    at_random = rng.random((len(values), 1)) < epsilon
    ranks = np.where(at_random, (1 - rng.random(values.shape)) * (values > FORBIDDEN), values)
    return np.asarray(ranks.argmax(axis=1))
