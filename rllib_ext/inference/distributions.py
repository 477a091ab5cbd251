"""Actions from a policy's `logits`, in numpy."""

import numpy as np

from rllib_ext.errors import DivergenceError
from rllib_ext.ragged import ActionLayout
from rllib_ext.ragged.choices import FORBIDDEN

_LOG_SQRT_TWO_PI = 0.5 * np.log(2 * np.pi)


def draw_categories(
    logits: np.ndarray, rng: np.random.Generator | None, scored: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """One choice for each row, with its log-probability if `scored`, and else 0.

    Without `rng`, it is the likeliest, with 0.
    """
    if rng is None or not scored:
        noisy = logits if rng is None else logits + rng.gumbel(size=logits.shape)
        return noisy.argmax(axis=1), np.zeros(len(logits), np.float32)
    shifted = logits - logits.max(axis=1, keepdims=True)
    totals = np.exp(shifted).cumsum(axis=1, dtype=np.float64)
    # `<=` steps over choices of no chance, even when the number drawn is 0.
    chosen = (totals <= rng.random((len(logits), 1)) * totals[:, -1:]).sum(axis=1)
    return chosen, shifted[np.arange(len(logits)), chosen] - np.log(totals[:, -1], dtype=np.float32)


def _draw_floats(
    inputs: np.ndarray, rng: np.random.Generator | None, squashed: bool
) -> tuple[np.ndarray, np.ndarray]:
    means, log_deviations = np.split(inputs, 2, axis=1)
    if rng is None:
        return np.tanh(means) if squashed else means, np.zeros(len(inputs), np.float32)
    if squashed:
        log_deviations = log_deviations.clip(-20, 20)
    noise = rng.standard_normal(means.shape, np.float32)
    values = means + np.exp(log_deviations) * noise
    log_densities = -0.5 * noise**2 - log_deviations - _LOG_SQRT_TWO_PI
    if squashed:
        log_densities -= 2 * (np.log(2) - values - np.logaddexp(0, -2 * values))
    return np.tanh(values) if squashed else values, log_densities.sum(axis=1, dtype=np.float32)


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
    parts, log_probabilities, start = [], [], 0
    for part in actions.parts:
        if part.counts is None:
            drawn = [
                _draw_floats(logits[:, start : start + part.width], rng, distribution == "squashed")
            ]
            start += part.width
        else:
            drawn = []
            for count in part.counts.tolist():
                drawn.append(draw_categories(logits[:, start : start + count], rng, scored))
                start += count
        values = [value for value, _ in drawn]
        parts.append(
            np.stack(values, axis=1) if part.counts is not None and part.leaf.shape else values[0]
        )
        log_probabilities += [log_probability for _, log_probability in drawn]
    return parts, sum(log_probabilities[1:], log_probabilities[0])


def epsilon_greedy(values: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    require_finite(values)
    at_random = rng.random((len(values), 1)) < epsilon
    ranks = np.where(at_random, (1 - rng.random(values.shape)) * (values > FORBIDDEN), values)
    return np.asarray(ranks.argmax(axis=1))
