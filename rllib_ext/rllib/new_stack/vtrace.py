"""Lets APPO and IMPALA bootstrap from a trajectory's last observation.

RLlib adds a masked row for that observation, and V-trace takes it for a step that earns nothing.
Its error then cancels the value that the step before has bootstrapped from, as if each fragment
ended its episode. A row whose action has no weight leaves that value as it is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ray.rllib.core.columns import Columns

_ATTRIBUTE = "_rllib_ext_bootstraps"
#: A log-probability of the sampling policy beside which that of any other is nothing.
_WITHOUT_WEIGHT = 1e4


def bootstrap_in(learner: Any) -> None:
    if hasattr(learner.config, "vtrace") and not hasattr(learner, _ATTRIBUTE):
        setattr(learner, _ATTRIBUTE, True)
        learner._update = partial(_update, learner._update)


def _update(own: Callable[[Any], Any], batches: dict[str, Any]) -> Any:
    for batch in batches.values():
        if Columns.LOSS_MASK in batch and Columns.ACTION_LOGP in batch:
            is_step = batch[Columns.LOSS_MASK].bool()
            batch[Columns.ACTION_LOGP] = batch[Columns.ACTION_LOGP].where(is_step, _WITHOUT_WEIGHT)
    return own(batches)
