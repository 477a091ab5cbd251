"""Tune's own loggers, kept from writing hundreds of megabytes an hour of short iterations."""

import time
from typing import Any

from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback

#: After so many iterations, a result is logged only so many seconds after the last that was.
_ALL_LOGGED, _SECONDS_BETWEEN = 200, 1


class _Sparing:
    def __init__(self) -> None:
        super().__init__()
        self._logged_at: dict[str, float] = {}

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        is_due = time.monotonic() - self._logged_at.get(trial.trial_id, 0) >= _SECONDS_BETWEEN
        is_rare = result.get("done") or "evaluation" in result
        if is_due or is_rare or result["training_iteration"] <= _ALL_LOGGED:
            self._logged_at[trial.trial_id] = time.monotonic()
            super().log_trial_result(iteration, trial, result)  # type: ignore[misc]


class _CSV(_Sparing, CSVLoggerCallback):
    pass


class _JSON(_Sparing, JsonLoggerCallback):
    pass


class _TensorBoard(_Sparing, TBXLoggerCallback):
    pass


def loggers() -> list[Any]:
    """Tune takes them in place of their base classes."""
    return [_CSV(), _JSON(), _TensorBoard()]
