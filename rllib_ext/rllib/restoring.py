"""Restoring weights and counters into an algorithm whose settings differ, as under PBT."""

from typing import Any


def restore_keeping_settings(algo: Any, checkpoint: str) -> None:
    """RLlib would also restore the checkpoint's learning rate, and on the old stack its config."""
    if algo.config.enable_rl_module_and_learner:
        rates = next(iter(algo.learner_group.foreach_learner(_learning_rates))).get()
        algo.load_checkpoint(checkpoint)
        algo.learner_group.foreach_learner(lambda learner: _set_learning_rates(learner, rates))
        return
    configs = {key: policy.config for key, policy in algo.env_runner.policy_map.items()}
    algo.load_checkpoint(checkpoint)
    for key, config in configs.items():
        policy = algo.get_policy(key)
        # The weights keep the meaning that they were stored with.
        config["model"]["custom_model_config"] = policy.config["model"]["custom_model_config"]
        policy.config = config
        for optimizer in (
            policy._optimizers if getattr(policy, "framework", None) == "torch" else ()
        ):
            _set_rate(optimizer, policy.cur_lr)


def _learning_rates(learner: Any) -> dict[str, float]:
    """Of the optimizers that follow no schedule."""
    schedules = learner._optimizer_lr_schedules
    return {
        name: optimizer.param_groups[0]["lr"]
        for name, optimizer in learner._named_optimizers.items()
        if optimizer not in schedules or not schedules[optimizer].use_schedule
    }


def _set_learning_rates(learner: Any, rates: dict[str, float]) -> None:
    for name, rate in rates.items():
        _set_rate(learner._named_optimizers[name], rate)


def _set_rate(optimizer: Any, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
