"""Gives an AlgorithmConfig the entity model and the fast sampler."""

import inspect
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils import force_list

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.models.options import (
    OPTIONS_KEY,
    SPACE_OPTIONS,
    STORED,
    ModelOptions,
    Options,
    stamp,
)
from rllib_ext.models.q_modules import EntityDQNModule, EntitySACModule
from rllib_ext.models.rl_module import EntityModuleBase, EntityRLModule
from rllib_ext.rollout.heuristics import HeuristicPolicy

from .chosen import follow_changes
from .environments import as_rllib_takes
from .guidance import INIT_FROM, Source, require_fast_sampler, set_guidance
from .heuristics import ScriptedModule, add_heuristics, policy_specs, scripts
from .new_stack.learners import LEARNERS
from .new_stack.runner import ColumnarEnvRunner, ColumnarMultiAgentEnvRunner, ColumnarRunner
from .old_stack.worker import ColumnarRolloutWorker
from .own_models import OPTIONS_ATTRIBUTE, own_options, space_options
from .refusals import algorithm_name, need_for_rllibs_sampler, refuse_unsupported, settle
from .registry import entity_class, is_own_model, register
from .supervision import supervise
from .warm_start import inherit_settings

logger = logging.getLogger(__name__)

Heuristic = Callable[..., Any] | HeuristicPolicy | str | os.PathLike[str]

_FRAMEWORKS = ("torch", "tf2", "tf")
_STACK_CALL = (
    "config.api_stack(enable_rl_module_and_learner={0}, enable_env_runner_and_connector_v2={0})"
)


def configure[Config: AlgorithmConfig](
    config: Config,
    *,
    heuristics: Mapping[str, Heuristic] | None = None,
    imitate: Mapping[str, Any] | None = None,
    init_from: Source | Mapping[str, Source] | None = None,
    curriculum: Sequence[Mapping[str, Any]] | None = None,
    **options: Unpack[ModelOptions],
) -> Config:
    """Give a config the fast sampler, and the entity model wherever it names no model of its own.

    Args:
        config: The finished config of PPO, APPO, IMPALA, DQN or SAC. It is left as it is.
        heuristics: By policy id, a function, a class, a `HeuristicPolicy`, the path of an exported
            policy, or "random".
        imitate: A `teacher`, which is anything that `heuristics` takes, or a folder of recorded
            `data`, to learn from first. `docs/keys.md` has the other keys.
        init_from: A run or a checkpoint whose weights to start from, or one for each policy.
        curriculum: Stages, each with an `env_config` and the results `until` which it lasts.
        **options: Those of the entity model, which `docs/keys.md` lists.

    Returns:
        A copy of `config`, for `build_algo()` or a `Tuner`.

    Raises:
        SettingError: If a setting or an option cannot be honoured. The message names it.

    Example:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> config = configure(PPOConfig().environment("RPG-v0"), width=64)
        >>> isinstance(config, PPOConfig)
        True
    """
    if not isinstance(config, AlgorithmConfig):
        raise SettingError(f"configure takes an AlgorithmConfig, not a {type(config).__name__}.")
    config, given = config.copy(copy_frozen=False), dict(options)
    follow_changes(config)
    _require_pairing(config)
    new_stack = config.enable_env_runner_and_connector_v2
    supervise(config)
    config.env = as_rllib_takes(config.env)
    add_heuristics(config, heuristics or {})
    set_guidance(config, imitate, init_from, curriculum)
    are_own = own_models_in(config)
    if hasattr(config, INIT_FROM) and not any(are_own):
        given = inherit_settings(config, getattr(config, INIT_FROM), given)
    if not any(are_own) and given.get("standardize", True):
        _drop_mean_std_filter(config)
    if any(are_own) and (reason := need_for_rllibs_sampler(config, given)):
        require_fast_sampler(config, reason)
        return _keeping_rllibs_sampler(config, given, reason)
    if all(are_own) and (unused := sorted(given.keys() & {"critic", "critic_only", "agent_id"})):
        raise SettingError(f"The options {unused} need the entity model, or a subclass of it.")
    if all(are_own) and (unused := sorted(given.keys() - {STORED, *SPACE_OPTIONS})):
        raise SettingError(
            f"The options {unused} are for the entity model. Give them to the EntityEncoder in "
            "your own."
        )
    runner = config.env_runner_cls
    if runner is not None and not issubclass(runner, ColumnarRunner | ColumnarRolloutWorker):
        raise SettingError("rllib_ext cannot honour the setting 'env_runner_cls': it sets its own.")
    if config.action_mask_key != Options.action_mask_key:
        given.setdefault("action_mask_key", config.action_mask_key)
    if any(are_own):
        register()
    setattr(config, OPTIONS_ATTRIBUTE, space_options(own_options(config) | given))
    (_configure_new_stack if new_stack else _configure_old_stack)(config, given)
    if config.framework_str == "tf":
        require_fast_sampler(config, "framework='tf'")
    refuse_unsupported(config)
    settle(config)
    return config


def own_models_in(config: Any) -> list[bool]:
    """For each policy that is no heuristic, whether its model is the user's own."""
    return (_own_modules if config.enable_rl_module_and_learner else _own_models)(config)


def _drop_mean_std_filter(config: Any) -> None:
    """The entity model does that filter's work, for lists too."""
    if config.observation_filter in ("MeanStdFilter", "ConcurrentMeanStdFilter"):
        config.observation_filter = "NoFilter"
    if build := config._env_to_module_connector:
        try:
            made = force_list(build(*[None] * min(len(inspect.signature(build).parameters), 3)))
        except Exception:  # It needs an environment, so it is some other, which is refused later.
            return
        if made and all(type(connector) is MeanStdFilter for connector in made):
            config._env_to_module_connector = None


def _keeping_rllibs_sampler[Config: AlgorithmConfig](
    config: Config, options: dict[str, Any], reason: str
) -> Config:
    if unused := sorted(options.keys() - {STORED, "standardize"}):
        raise SettingError(f"The options {unused} need the fast sampler, which {reason} rules out.")
    if config.enable_env_runner_and_connector_v2 and scripts(config):
        raise SettingError(f"Heuristics need the fast sampler, which {reason} rules out.")
    logger.warning("Because of %s, your model runs on RLlib's own sampler.", reason)
    setattr(config, OPTIONS_ATTRIBUTE, space_options(own_options(config) | options))
    settle(config)
    register()
    return config


def _require_pairing(config: Any) -> None:
    name = type(config).__name__.removesuffix("Config")
    new_stack = config.enable_env_runner_and_connector_v2
    if config.framework_str not in _FRAMEWORKS:
        hint = suggestion(config.framework_str, _FRAMEWORKS)
        raise SettingError(f"framework cannot be {config.framework_str!r}. {hint}")
    if algorithm_name(config) is None or config.is_offline:
        raise SettingError(
            f"rllib_ext does not run {name} as set. It runs PPO, APPO, IMPALA, DQN and SAC, online."
        )
    if isinstance(config, DQNConfig | SACConfig) and (
        not new_stack or config.framework_str != "torch"
    ):
        raise SettingError(
            f"{name} runs only on the new API stack, with torch. Leave 'framework' unset, "
            f"and in Python call {_STACK_CALL.format(True)}."
        )
    if new_stack and config.framework_str != "torch":
        raise SettingError(
            f"TensorFlow runs only on the old API stack. Call {_STACK_CALL.format(False)}."
        )


def _model_overrides(config: Any) -> list[dict[str, Any]]:
    """For each policy that is no heuristic, the keys of `model` that it sets for itself."""
    specs = [spec for key, spec in policy_specs(config).items() if key not in scripts(config)]
    return [(spec.config or {}).get("model") or {} for spec in specs]


def _own_models(config: Any) -> list[bool]:
    return [is_own_model((config.model | own)["custom_model"]) for own in _model_overrides(config)]


def _configure_old_stack(config: Any, options: dict[str, Any]) -> None:
    shared, overrides = dict(config.model), _model_overrides(config)
    is_shared_used = any("custom_model" not in own for own in overrides)
    for model in [*filter(None, overrides), *[config.model] * is_shared_used]:
        if not is_own_model(name := (shared | model)["custom_model"]):
            inherits = not is_own_model(shared["custom_model"])
            arguments = model.get(
                "custom_model_config", shared["custom_model_config"] if inherits else {}
            )
            model["custom_model"] = entity_class(name, config.framework_str)
            model["custom_model_config"] = stamp({**arguments, **options})
    if config.framework_str == "tf":
        # A TensorFlow 1 graph takes observations through a placeholder of a fixed size.
        register()
        config.env_runner_cls = None
        return
    config.env_runner_cls = ColumnarRolloutWorker


def _module_specs(config: Any) -> list[RLModuleSpec]:
    """Those of the modules that are not heuristics."""
    spec = config._rl_module_spec
    specs = spec.rl_module_specs.values() if isinstance(spec, MultiRLModuleSpec) else [spec]
    return [spec for spec in specs if spec and spec.module_class is not ScriptedModule]


def _is_own_module(module_class: Any, config: Any) -> bool:
    is_default = module_class in (None, config.get_default_rl_module_spec().module_class)
    return not is_default and not issubclass(module_class, EntityModuleBase)


def _own_modules(config: Any) -> list[bool]:
    spec = config._rl_module_spec
    is_missing = (
        isinstance(spec, MultiRLModuleSpec) and set(config.policies) - spec.rl_module_specs.keys()
    )
    found = [_is_own_module(spec.module_class, config) for spec in _module_specs(config)]
    return found + [False] * bool(is_missing or not found)


def _module_class(config: Any) -> Any:
    if isinstance(config, SACConfig):
        return EntitySACModule
    return EntityDQNModule if isinstance(config, DQNConfig) else EntityRLModule


def _configure_new_stack(config: Any, options: dict[str, Any]) -> None:
    if config._rl_module_spec is None:
        config._rl_module_spec = RLModuleSpec()
    if isinstance(config._rl_module_spec, MultiRLModuleSpec):
        for policy_id in config.policies:
            config._rl_module_spec.rl_module_specs.setdefault(policy_id, RLModuleSpec())
    for spec in _module_specs(config):
        if _is_own_module(spec.module_class, config):
            continue
        if not (spec.module_class and issubclass(spec.module_class, EntityModuleBase)):
            spec.module_class = _module_class(config)
        own = spec._get_model_config()
        given = {**config.model_config.get(OPTIONS_KEY, {}), **own.get(OPTIONS_KEY, {}), **options}
        spec.model_config = {**own, OPTIONS_KEY: stamp(given)}
    config.env_runner_cls = (
        ColumnarMultiAgentEnvRunner if config.is_multi_agent else ColumnarEnvRunner
    )
    config._learner_class = LEARNERS.get(config.learner_class, config.learner_class)
    # The runners do these connectors' work themselves.
    config.add_default_connectors_to_env_to_module_pipeline = False
    config.add_default_connectors_to_module_to_env_pipeline = False
