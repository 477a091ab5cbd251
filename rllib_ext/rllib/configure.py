"""Gives an AlgorithmConfig the entity model and the fast sampler."""

import inspect
from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_ext import models
from rllib_ext.errors import SettingError, suggestion
from rllib_ext.models.modelv2 import EntityModelV2
from rllib_ext.models.options import OPTIONS_KEY, Options, stamp
from rllib_ext.models.q_modules import EntityDQNModule, EntitySACModule
from rllib_ext.models.rl_module import EntityModuleBase, EntityRLModule

from .heuristics import ScriptedModule, add_heuristics, policy_specs, scripts
from .new_stack.learners import LEARNERS
from .new_stack.runner import ColumnarEnvRunner, ColumnarMultiAgentEnvRunner, ColumnarRunner
from .old_stack.worker import ColumnarRolloutWorker
from .refusals import algorithm_name, refuse_unsupported, settle
from .registry import MODELS, register
from .supervision import supervise

_FRAMEWORKS = ("torch", "tf2", "tf")
_STACK_CALL = (
    "config.api_stack(enable_rl_module_and_learner={0}, enable_env_runner_and_connector_v2={0})"
)


def configure(config: Any, *, heuristics: Mapping[str, Any] | None = None, **options: Any) -> Any:
    """A copy of `config` with the entity model and the fast sampler for its stack and framework.

    `heuristics` maps policy ids to functions, classes, `HeuristicPolicy`s, paths of exported
    policies, or "random". `options` are the entity model's. A model of the user's own is kept,
    on RLlib's sampler.
    """
    if not isinstance(config, AlgorithmConfig):
        raise SettingError(f"configure takes an AlgorithmConfig, not a {type(config).__name__}.")
    config = config.copy(copy_frozen=False)
    _require_pairing(config)
    new_stack = config.enable_env_runner_and_connector_v2
    supervise(config)
    add_heuristics(config, heuristics or {})
    if _has_own_module(config) if new_stack else _has_own_model(config):
        if options:
            raise SettingError(f"The options {sorted(options)} are not for a model of your own.")
        if new_stack and scripts(config):
            raise SettingError(
                "On the new API stack, heuristics need the entity module beside them."
            )
        settle(config)
        register()
        return config
    runner = config.env_runner_cls
    if runner is not None and not issubclass(runner, ColumnarRunner | ColumnarRolloutWorker):
        raise SettingError("rllib_ext cannot honour the setting 'env_runner_cls': it sets its own.")
    if config.action_mask_key != Options.action_mask_key:
        options.setdefault("action_mask_key", config.action_mask_key)
    (_configure_new_stack if new_stack else _configure_old_stack)(config, options)
    refuse_unsupported(config)
    settle(config)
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


def _model_configs(config: Any) -> list[dict[str, Any]]:
    """The config's `model`, then each that a policy has of its own."""
    overrides = [spec.config for spec in policy_specs(config).values()]
    return [config.model, *(own["model"] for own in overrides if own and own.get("model"))]


def _entity_class(custom_model: Any) -> type | None:
    if isinstance(custom_model, str) and custom_model in MODELS:
        custom_model = getattr(models, MODELS[custom_model])
    is_ours = inspect.isclass(custom_model) and issubclass(custom_model, EntityModelV2)
    return custom_model if is_ours else None


def _has_own_model(config: Any) -> bool:
    return any(
        m.get("custom_model") and not _entity_class(m["custom_model"])
        for m in _model_configs(config)
    )


def _configure_old_stack(config: Any, options: dict[str, Any]) -> None:
    default = _entity_class("torch_entity" if config.framework_str == "torch" else "tf_entity")
    for model in _model_configs(config):
        model["custom_model"] = _entity_class(model.get("custom_model")) or default
        model["custom_model_config"] = stamp({**model.get("custom_model_config", {}), **options})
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


def _has_own_module(config: Any) -> bool:
    stock = config.get_default_rl_module_spec().module_class
    classes = [spec.module_class for spec in _module_specs(config)]
    return any(
        cls and cls is not stock and not issubclass(cls, EntityModuleBase) for cls in classes
    )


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
