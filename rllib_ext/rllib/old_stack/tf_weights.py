"""TensorFlow's weights of format 1, which hold no running statistics."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, wraps
from typing import Any

from ray.rllib.policy.eager_tf_policy_v2 import EagerTFPolicyV2
from ray.rllib.policy.tf_policy import TFPolicy

from ..units import recordings_in


@cache
def accept_format_1() -> None:
    """A policy sets its variables by itself, so its model has no say."""
    for policy_class in (EagerTFPolicyV2, TFPolicy):
        policy_class.set_weights = _completing(policy_class.set_weights)


def _completing(set_weights: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(set_weights)
    def complete(policy: Any, weights: Any) -> Any:
        tables = {
            ops.weights[name].ref(): replace(statistics, adapts=False).initial
            for ops in recordings_in(policy.model)
            for name, statistics in ops.network.weights.statistics.items()
        }
        if isinstance(weights, dict):
            named = {key.deref().op.name: table for key, table in tables.items()}
            others = {own.op.name for own in policy.model.trainable_variables()} if named else set()
            if others <= weights.keys() and not named.keys() & weights.keys():
                weights = weights | {name: table() for name, table in named.items()}
        elif tables and len(weights) + len(tables) == len(variables := policy.variables()):
            given = iter(weights)
            weights = [
                tables[own.ref()]() if own.ref() in tables else next(given) for own in variables
            ]
        return set_weights(policy, weights)

    return complete
