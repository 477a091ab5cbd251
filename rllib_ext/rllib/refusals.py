"""Holds a config to the standings of its settings."""

from functools import cache
from typing import Any

from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.models import MODEL_DEFAULTS

from rllib_ext.errors import SettingError
from rllib_ext.models.model_keys import check_modelv2_config
from rllib_ext.standings import CONFIG, NEW, OLD, raise_all, unknown_keys

from .heuristics import is_of_format_1
from .replay_settings import replay_settings

#: APPO's config is also IMPALA's, so it comes first.
ALGORITHMS = {
    "PPO": PPOConfig,
    "APPO": APPOConfig,
    "IMPALA": IMPALAConfig,
    "DQN": DQNConfig,
    "SAC": SACConfig,
}


def algorithm_name(config: Any) -> str | None:
    return next((name for name, kind in ALGORITHMS.items() if isinstance(config, kind)), None)


@cache
def defaults_of(algorithm: str, new_stack: bool) -> dict[str, Any]:
    return dict(vars(ALGORITHMS[algorithm]().api_stack(new_stack, new_stack)))


def refuse_unsupported(config: Any) -> None:
    """Every fault is named at once."""
    algorithm, new_stack = algorithm_name(config), config.enable_env_runner_and_connector_v2
    if algorithm is None or is_of_format_1(config):
        return
    defaults, stack = defaults_of(algorithm, new_stack), NEW if new_stack else OLD
    problems = CONFIG.problems(vars(config), defaults, stack, algorithm)
    for overrides in config.algorithm_config_overrides_per_module.values():
        problems += CONFIG.problems(overrides, defaults, stack, algorithm)
    mode = getattr(config.gym_env_vectorize_mode, "value", config.gym_env_vectorize_mode)
    if str(mode).lower() == "async":
        problems.append(
            "rllib_ext cannot honour gym_env_vectorize_mode='async'. Add env runners, or give a "
            "gymnasium VectorEnv as the environment."
        )
    if new_stack:
        problems += [
            f"The new API stack ignores {name!r} in 'model'. Put it in 'model_config', as in "
            "config.rl_module(model_config={...}), or switch to the old API stack."
            for name, value in config.model.items()
            if value != defaults["model"].get(name, ()) and not name.startswith("_")
        ]
    else:
        problems += unknown_keys(config.model, MODEL_DEFAULTS, "model")
    raise_all(problems)
    if not new_stack:
        check_modelv2_config(config.model, on_fast_sampler=config.framework_str != "tf")


def settle(config: Any) -> None:
    """Put the settings that RLlib would pass over where it reads them."""
    algorithm, new_stack = algorithm_name(config), config.enable_env_runner_and_connector_v2
    if algorithm is None or not new_stack or is_of_format_1(config):
        return
    defaults = defaults_of(algorithm, new_stack)
    if config.train_batch_size not in (None, defaults["train_batch_size"]):
        if config._train_batch_size_per_learner == defaults["_train_batch_size_per_learner"]:
            config._train_batch_size_per_learner = None
        elif (
            config._train_batch_size_per_learner
            and config.total_train_batch_size != config.train_batch_size
        ):
            raise SettingError(
                "'train_batch_size' and 'train_batch_size_per_learner' disagree. Set only one."
            )
    if "replay_buffer_config" in defaults:
        config.replay_buffer_config = replay_settings(config, defaults["replay_buffer_config"])
