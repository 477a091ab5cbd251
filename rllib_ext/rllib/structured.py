"""Has RLlib's own losses learn a structured action, on either API stack."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from rllib_ext.models.encoder.structured_head import clipping
from rllib_ext.models.summary_distribution import SummaryDistribution

from .ppo.wrapping import Mirrored
from .refusals import algorithm_name

_ADVANTAGES, _ATTRIBUTE = "advantages", "_rllib_ext_clips"


def prepare_structured_module(module: Any, config: Any, module_id: str | None) -> None:
    module.action_dist_cls = SummaryDistribution
    if module_id and algorithm_name(config) == "PPO" and not hasattr(module, _ATTRIBUTE):
        limit = config.get_config_for_module(module_id).clip_param
        name = "forward_train" if "forward_train" in vars(module) else "_forward_train"
        vars(module).update(
            {_ATTRIBUTE: True, name: partial(_clipped, limit, 0, getattr(module, name))}
        )


def prepare_structured_policy(policy: Any) -> None:
    policy.dist_class = SummaryDistribution
    if "vtrace" not in policy.config:
        policy.loss = Mirrored(_clipped, policy.config["clip_param"], 2, policy.loss)


def clipping_for(policy: Any, batch: Any) -> AbstractContextManager[Any]:
    """What its own loss runs in."""
    if policy.dist_class is not SummaryDistribution:
        return nullcontext()
    return clipping(batch[_ADVANTAGES], policy.config["clip_param"])


def _clipped(limit: float, place: int, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The train batch is the argument at `place`."""
    if _ADVANTAGES not in args[place]:
        return own(*args, **kwargs)
    with clipping(args[place][_ADVANTAGES], limit):
        return own(*args, **kwargs)
