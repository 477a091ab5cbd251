"""Refuses the model keys that the entity models would not honour."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.models import MODEL_DEFAULTS

from rllib_ext.actions import ActionLayout
from rllib_ext.standings import MODEL, NEW, OLD, raise_all, unknown_keys

from .options import OPTIONS_KEY, format_version

MODULE_DEFAULTS = dataclasses.asdict(DefaultModelConfig())


def check_modelv2_config(model: Mapping[str, Any], on_fast_sampler: bool) -> None:
    """On RLlib's own sampler, its attention over time and its Atari wrappers work."""
    if format_version(model.get("custom_model_config", {})) == 1:
        return
    stock_only = ("use_attention", "attention_", "dim", "framestack", "_time_major")
    values = {k: v for k, v in model.items() if on_fast_sampler or not k.startswith(stock_only)}
    raise_all(MODEL.problems(values, MODEL_DEFAULTS, OLD, "PPO"))


def check_model_config(module_class: Any, model_config: Mapping[str, Any]) -> None:
    if format_version(model_config.get(OPTIONS_KEY, {})) == 1:
        return
    problems = MODEL.problems(model_config, MODULE_DEFAULTS, NEW, module_class.algorithm)
    if module_class.__module__.startswith("rllib_ext."):  # A subclass may have keys of its own.
        known = [*MODULE_DEFAULTS, *module_class.algorithm_settings, OPTIONS_KEY]
        problems += unknown_keys(model_config, known, "model_config")
    raise_all(problems)


def backbone_config(config: Mapping[str, Any], actions: ActionLayout) -> dict[str, Any]:
    """The head of a structured action has its own deviations, which are always free."""
    return {**config, "free_log_std": False} if actions.is_structured else dict(config)
