"""The RLModule API stack, from outside its runners and learners."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ray.rllib.core.rl_module.rl_module import RLModule
from ray.rllib.utils import metrics as keys

from rllib_ext.errors import SettingError
from rllib_ext.models.rl_module import EntityModuleBase
from rllib_ext.models.surroundings import surroundings_of, with_surroundings
from rllib_ext.rollout.history import history_for
from rllib_ext.rollout.return_scale import ReturnScale
from rllib_ext.rollout.samplers import ModelSampler

from ..api_stack import ApiStack, Exportable, has_fast_sampler, set_learning_rate
from ..divergence import are_parameters_finite
from ..learner_threads import watch_learner
from ..own_models import network_in
from .actor import distribution_of, make_actor
from .own_module import prepare_learner, prepare_module
from .units import standardize_in, units_of
from .vtrace import bootstrap_in


def on_learners(algo: Any, function: Callable[[Any], Any]) -> Any:
    """Call `function` on each learner, and return the first one's result."""
    return [result.get() for result in algo.learner_group.foreach_learner(function)][0]  # noqa: RUF015


class RLModuleStack(ApiStack):
    empty_result, mapping_keywords = None, ()

    def steps_sampled(self, algo: Any) -> int:
        key = (keys.ENV_RUNNER_RESULTS, keys.NUM_ENV_STEPS_SAMPLED_LIFETIME)
        return int(algo.metrics.peek(key, default=0))

    def diverged_policies(self, algo: Any) -> list[str]:
        return list(on_learners(algo, _diverged_modules))

    def prepare_learners(self, algo: Any) -> None:
        if has_fast_sampler(algo.config):
            on_learners(algo, prepare_learner)
        on_learners(algo, standardize_in)
        on_learners(algo, bootstrap_in)

    def return_scales(self, algo: Any) -> dict[str, ReturnScale]:
        return dict(on_learners(algo, _return_scales))

    def set_return_scales(self, algo: Any, scales: dict[str, ReturnScale]) -> None:
        on_learners(algo, partial(_set_return_scales, scales=scales))

    def watch_learner_threads(self, algo: Any) -> Callable[[], None]:
        on_learners(algo, watch_learner)
        return lambda: None

    def learned_weights(self, algo: Any, policy_id: str) -> Any:
        return algo.learner_group.get_weights([policy_id])[policy_id]

    def set_weights(self, algo: Any, policy_id: str, weights: Any) -> None:
        algo.learner_group.set_weights({policy_id: weights})
        super().set_weights(algo, policy_id, weights)

    def weights_loader(self, policy_id: str, weights: Any) -> Callable[[Any], None]:
        def load(runner: Any) -> None:
            module = runner.module[policy_id] if runner.config.is_multi_agent else runner.module
            module.set_state(weights)

        return load

    def restore_keeping_settings(self, algo: Any, checkpoint: str) -> None:
        rates = on_learners(algo, _learning_rates)
        algo.load_checkpoint(checkpoint)
        on_learners(algo, partial(_set_learning_rates, rates=rates))

    def live_policy(self, algo: Any, policy_id: str) -> Any:
        module = algo.get_module(policy_id)
        # APPO and IMPALA hand their runners new weights only now and then.
        module.set_state(self.learned_weights(algo, policy_id))
        return module

    def stored_policy(self, folder: Path, policy_id: str, spaces: tuple[Any, Any] | None) -> Any:
        path = folder / "learner_group" / "learner" / "rl_module" / policy_id
        module = RLModule.from_checkpoint(str(path))
        if spaces and isinstance(module, EntityModuleBase):
            state, arguments = module.get_state(), module.get_ctor_args_and_kwargs()[1]
            seen = with_surroundings(spaces[0], surroundings_of(module.observation_space))
            module = type(module)(
                **arguments | {"observation_space": seen, "action_space": spaces[1]}
            )
            module.set_state(state)
        return module

    def weights_of(self, policy: Any) -> dict[str, Any]:
        return dict(policy.get_state())

    def sampler(
        self, policy: Any, config: Any, explore: bool, seed: Any, in_framework: bool
    ) -> ModelSampler:
        if has_fast_sampler(config):
            prepare_module(policy, config)
        if (network := network_in(policy)) is None:
            raise SettingError(
                f"The {type(policy).__name__} ran on RLlib's own sampler. Use RLlib's tools."
            )
        actor = make_actor(policy, config, seed, in_framework)
        actor.explore, actor.timestep = explore, lambda: sys.maxsize  # Past all schedules.
        scaling = config.normalize_actions, config.clip_actions
        return ModelSampler(network.choices, actor, *scaling, history=history_for(network.steps))

    def exportable(self, policy: Any, config: Any) -> Exportable:
        return Exportable(policy, distribution_of(policy, config))


def _diverged_modules(learner: Any) -> list[str]:
    return [
        key
        for key, module in learner.module.items()
        if isinstance(module, torch.nn.Module) and not are_parameters_finite(module.parameters())
    ]


def _return_scales(learner: Any) -> dict[str, ReturnScale]:
    return {key: units.returns for key, units in (units_of(learner) or {}).items()}


def _set_return_scales(learner: Any, scales: dict[str, ReturnScale]) -> None:
    for key, units in (units_of(learner) or {}).items():
        units.returns = scales.get(key, units.returns)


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
        set_learning_rate(learner._named_optimizers[name], rate)
