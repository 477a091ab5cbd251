"""Which of a config's policies are trained."""

from collections.abc import Callable
from typing import Any

from .heuristics import scripts


def trains(config: Any) -> Callable[[str], bool]:
    """Tells by a policy's id. A function in `policies_to_train` is asked without a batch."""
    trained, scripted = config.policies_to_train, scripts(config)

    def is_trained(policy_id: str) -> bool:
        if policy_id in scripted:
            return False
        if callable(trained):
            return bool(trained(policy_id, None))
        return trained is None or policy_id in trained

    return is_trained


def learned_ids(config: Any) -> list[str]:
    """The policies that have weights, such as self-play's snapshots."""
    return [key for key in config.policies if key not in scripts(config)]


def trained_ids(config: Any) -> list[str]:
    """A function in `policies_to_train` is not called: a checkpoint's may be unable to run."""
    trained = config.policies_to_train
    return learned_ids(config) if trained is None or callable(trained) else list(trained)
