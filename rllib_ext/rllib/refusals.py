"""Settings that the fast sampler cannot honour."""

from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.models import MODEL_DEFAULTS

from rllib_ext.errors import SettingError

_WRAP = "Wrap the environment instead."
_OFFLINE = "Offline data cannot hold packed observations."
_IN_PROCESS = "Add env runners, or give a gymnasium VectorEnv as the environment."

_BOTH_STACKS = {
    "observation_filter": "The model scales numbers by their bounds, and leaves categories whole.",
    "observation_fn": _WRAP,
    "_env_to_module_connector": _WRAP,
    "_module_to_env_connector": _WRAP,
    "input_": _OFFLINE,
    "output": _OFFLINE,
    "off_policy_estimation_methods": _OFFLINE,
    "remote_worker_envs": _IN_PROCESS,
    "remote_env_batch_wait_ms": _IN_PROCESS,
    "render_env": "Use `rllib-ext evaluate --video`.",
    "sample_collector": "The fast sampler takes its place.",
    "sampler_perf_stats_ema_coef": "Timings are plain means.",
    "_use_msgpack_checkpoints": "msgpack cannot store nested spaces.",
}
_OLD_STACK = {
    "_learner_connector": "It is for the new API stack.",
    "_model_config": "On the old API stack, use `model`.",
    "_rl_module_spec": "On the old API stack, use `model`.",
    **{
        name: "On the old API stack, pass a callbacks class."
        for name in vars(AlgorithmConfig())
        if name.startswith("callbacks_on_")
        and ("episode" in name or "sample" in name or "environment" in name)
    },
}
_NEW_STACK = {
    "compress_observations": "Packed observations are already small.",
    "fake_sampler": "It is for the old API stack.",
    "episodes_to_numpy": "Episodes are made from columns.",
}
_DEFAULTS = AlgorithmConfig()


def refuse_unsupported(config: Any) -> None:
    new_stack = config.enable_env_runner_and_connector_v2
    for name, advice in (_BOTH_STACKS | (_NEW_STACK if new_stack else _OLD_STACK)).items():
        if getattr(config, name) != getattr(_DEFAULTS, name):
            raise SettingError(f"rllib_ext cannot honour the setting {name.strip('_')!r}. {advice}")
    if (
        str(getattr(config.gym_env_vectorize_mode, "value", config.gym_env_vectorize_mode)).lower()
        == "async"
    ):
        raise SettingError(f"rllib_ext cannot honour gym_env_vectorize_mode='async'. {_IN_PROCESS}")
    if not new_stack and config.model.get("use_attention"):
        raise SettingError(
            "rllib_ext cannot honour 'use_attention', which is over time. Try use_lstm."
        )
    for name in ("noisy", "store_buffer_in_checkpoints"):
        if getattr(config, name, False):
            raise SettingError(f"The new API stack ignores the setting {name!r}. Leave it unset.")
    if new_stack:
        _refuse_old_model_settings(config)


def _refuse_old_model_settings(config: Any) -> None:
    defaults = MODEL_DEFAULTS | type(config)().model
    for name, value in config.model.items():
        if name not in defaults or (value != defaults[name] and not name.startswith("_")):
            raise SettingError(
                f"The new API stack ignores {name!r} in 'model'. Put it in 'model_config', as in "
                "config.rl_module(model_config={...}), or switch to the old API stack."
            )
