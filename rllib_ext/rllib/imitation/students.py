"""An algorithm's students, from outside its learners."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..new_stack.stack import on_learners
from ..ppo.wrapping import students_in
from ..stacks import stack_of
from .student import Student
from .torch_students import ModuleStudent, TorchPolicyStudent


def on_student[Result](algo: Any, policy_id: str, function: Callable[[Any], Result]) -> Result:
    """Call `function` on a policy's student in each learner, and give the first one's result."""
    if algo.config.enable_rl_module_and_learner:
        found: Result = on_learners(algo, lambda own: function(_student(own, policy_id)))
        return found
    return function(_student(algo.get_policy(policy_id), policy_id))


def _student(holder: Any, policy_id: str) -> Student:
    """`holder` is a learner or a policy."""
    known: dict[str, Student] = students_in(holder)
    if policy_id not in known:
        if hasattr(holder, "compute_losses"):
            known[policy_id] = ModuleStudent(holder, policy_id)
        elif holder.framework == "torch":
            known[policy_id] = TorchPolicyStudent(holder)
        else:
            from .tf_student import TFPolicyStudent

            known[policy_id] = TFPolicyStudent(holder)
    return known[policy_id]


def publish(algo: Any, policy_id: str) -> None:
    """Give all that act the weights that a student has studied for."""
    stack, is_new = stack_of(algo.config), algo.config.enable_rl_module_and_learner
    weights = stack.learned_weights(algo, policy_id)
    if is_new and algo.config.num_learners > 1:  # On GPUs or in threads, they may have drifted.
        on_student(algo, policy_id, partial(_load, weights))
    load = stack.weights_loader(policy_id, weights)
    # On the ModelV2 stack, the local worker is the one that learns.
    algo.env_runner_group.foreach_env_runner(load, local_env_runner=is_new)


def _load(weights: Any, student: ModuleStudent) -> None:
    with student.lock:
        student.model.set_state(weights)
