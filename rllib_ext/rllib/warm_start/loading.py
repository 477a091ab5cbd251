"""Gives a policy of a live algorithm new weights, wherever it has a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ray.rllib.core.rl_module.apis import TargetNetworkAPI

from ..new_stack.stack import on_learners
from ..stacks import stack_of
from .layers import tf_handle


@contextmanager
def rewritten(algo: Any, policy_id: str) -> Iterator[Any]:
    """An RLModule or a ModelV2 `Policy` to write into. Its weights then go everywhere."""
    stack = stack_of(algo.config)
    if algo.config.enable_rl_module_and_learner:
        # The learners may be on other machines, and a runner's module may lack the value.
        module_class, arguments = on_learners(algo, partial(_recipe, policy_id))
        yield (module := module_class(**arguments))
        stack.set_weights(algo, policy_id, module.get_state())
        on_learners(algo, partial(_copy_to_module_targets, policy_id))
        return
    policy = stack.live_policy(algo, policy_id)
    yield policy
    stack.set_weights(algo, policy_id, policy.get_weights())
    _copy_to_policy_targets(policy)


def _recipe(module_id: str, learner: Any) -> tuple[type, dict[str, Any]]:
    module = learner.module[module_id].unwrapped()
    return type(module), module.get_ctor_args_and_kwargs()[1]


def _copy_to_module_targets(module_id: str, learner: Any) -> None:
    module = learner.module[module_id].unwrapped()
    # The entity module of PPO and IMPALA is APPO's too, but only APPO's learner makes targets.
    has_targets = hasattr(learner.config, "target_network_update_freq")
    if has_targets and isinstance(module, TargetNetworkAPI):
        for own, target in module.get_target_network_pairs():
            target.load_state_dict(own.state_dict())


def _copy_to_policy_targets(policy: Any) -> None:
    """RLlib's own update may move them only a part of the way, and in TensorFlow skips some."""
    if not hasattr(policy, "target_model"):
        return
    if policy.framework == "torch":
        for target in policy.target_models.values():
            target.load_state_dict(policy.model.state_dict())
        return
    session = policy.get_session()
    for own, target in zip(policy.model.variables(), policy.target_model.variables(), strict=True):
        tf_handle(target, session).write(tf_handle(own, session).read())
