"""Holds a config to the standings of its settings."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.models import MODEL_DEFAULTS

from rllib_ext.errors import SettingError
from rllib_ext.models.model_keys import check_modelv2_config
from rllib_ext.models.options import STORED
from rllib_ext.standings import CONFIG, NEW, OLD, raise_all, unknown_keys

from .api_stack import has_fast_sampler
from .heuristics import is_of_format_1
from .registry import is_own_model
from .replay_settings import replay_settings

#: APPO's config is also IMPALA's, so it comes first.
ALGORITHMS = {
    "PPO": PPOConfig,
    "APPO": APPOConfig,
    "IMPALA": IMPALAConfig,
    "DQN": DQNConfig,
    "SAC": SACConfig,
}
_FOR_RLLIBS_SAMPLER = """
observation_filter observation_fn _env_to_module_connector _module_to_env_connector input_ output
remote_worker_envs render_env sample_collector episodes_to_numpy torch_compile_worker
"""
_MODEL_KEYS_FOR_RLLIBS_SAMPLER = (
    "use_attention",
    "_time_major",
    "custom_preprocessor",
    "dim",
    "framestack",
    "grayscale",
    "zero_mean",
)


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
    if _is_async(config):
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
    if not new_stack and not is_own_model(config.model["custom_model"]):
        check_modelv2_config(config.model, on_fast_sampler=config.framework_str != "tf")


def need_for_rllibs_sampler(config: Any, options: Mapping[str, Any]) -> str | None:
    """The setting, if any, that only RLlib's sampler honours, and a user's model may rely on."""
    algorithm, new_stack = algorithm_name(config), config.enable_env_runner_and_connector_v2
    defaults, runner = defaults_of(algorithm, new_stack), config.env_runner_cls
    names = [
        name for name in _FOR_RLLIBS_SAMPLER.split() if getattr(config, name) != defaults[name]
    ]
    if runner is not None and not has_fast_sampler(config):
        names.append("env_runner_cls")
    if _is_async(config):
        names.append("gym_env_vectorize_mode")
    if new_stack:
        container = getattr(config._rl_module_spec, "multi_rl_module_class", MultiRLModule)
        names += ["multi_rl_module_class"] * (container is not MultiRLModule)
    else:
        model = MODEL_DEFAULTS | config.model
        names += [
            key for key in _MODEL_KEYS_FOR_RLLIBS_SAMPLER if model[key] != MODEL_DEFAULTS[key]
        ]
        names += ["framework"] * (config.framework_str == "tf")
        names += ["env"] * str(config.env).startswith(("ALE/", "ale_py:"))  # For Atari's wrappers.
    if options.get(STORED, {}).get("format_version") == 1:
        return "a run of format 1"
    return f"the setting {names[0].strip('_')!r}" if names else None


def _is_async(config: Any) -> bool:
    mode = getattr(config.gym_env_vectorize_mode, "value", config.gym_env_vectorize_mode)
    return str(mode).lower() == "async"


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
