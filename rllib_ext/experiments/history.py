"""What a run keeps of each iteration, for its progress lines and its report."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

_MOST_RECORDS = 2000
_PHASES = {"imitating": "imitating", "fading": "held near the teacher", "done": "on its own"}
#: By stage, its timers on the new stack in seconds, and on the old in milliseconds.
_TIMERS = {
    "sampling": ("env_runner_sampling_timer", "sample", "sample_time_ms"),
    "learning": ("learner_update_timer", "learn_time_ms", "load_time_ms"),
    "replay buffer": ("replay_buffer_add_data_timer", "replay_buffer_sampling_timer"),
    "sending weights": ("synch_weights", "synch_weights_time_ms"),
}
#: By figure, its names in RLlib's results.
_LEARNING = {
    "entropy": ("entropy",),
    "explained_variance": ("vf_explained_var",),
    "kl": ("mean_kl_loss", "kl"),
    "value_loss": ("vf_loss",),
}


def record_of(result: Mapping[str, Any]) -> dict[str, Any]:
    sampled = result.get("env_runners", {})
    returns = {"": result.get("trained_return_mean"), **result.get("policy_returns", {})}
    return {
        "iteration": result["training_iteration"],
        "seconds": result["time_total_s"],
        "steps": int(result["num_env_steps_sampled_lifetime"]),
        "returns": {
            key: float(value)
            for key, value in returns.items()
            if value is not None and math.isfinite(value)
        },
        "learning": _learning(result),
        "info": result.get("info_numbers", {}),
        "stages": _stages(result.get("timers", {}), sampled),
        "errors": result.get("errors", {}).get("count", 0),
        "restarts": _restarts(result),
    } | {key: result[key] for key in ("imitation", "curriculum") if key in result}


def phase_of(record: Mapping[str, Any]) -> str:
    """In words: where imitation and the curriculum stand, if the run has them."""
    words = [_PHASES[record["imitation"]["phase"]]] if "imitation" in record else []
    if own := record.get("curriculum"):
        words.append(f"stage {own['stage']} of {own['stages']}")
    return ", ".join(words)


def _learning(result: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """By policy, those of `_LEARNING` that its algorithm reports."""
    found: dict[str, dict[str, float]] = {}
    for policy, own in (
        result.get("learners") or result.get("info", {}).get("learner", {})
    ).items():
        own = own.get("learner_stats", own) if isinstance(own, Mapping) else {}
        figures = {
            name: float(f"{own[key]:.4g}")
            for name, keys in _LEARNING.items()
            for key in keys
            if isinstance(own.get(key), Real) and math.isfinite(own[key])
        }
        if figures.get("kl") == 0:  # It is not measured.
            del figures["kl"]
        found |= {policy: figures} if figures else {}
    return found


def _restarts(result: Mapping[str, Any]) -> int:
    return int(result.get("fault_tolerance", result).get("num_remote_worker_restarts", 0))


def _stages(timers: Mapping[str, Any], sampled: Mapping[str, Any]) -> dict[str, float]:
    """Seconds in one training step, with sampling split as the workers saw it."""
    stages = {
        stage: sum(
            float(timers[name]) / (1000 if name.endswith("_ms") else 1)
            for name in names
            if name in timers
        )
        for stage, names in _TIMERS.items()
    }
    old = sampled.get("sampler_perf", {})
    policies = float(sampled.get("rlmodule_inference_timer", old.get("mean_inference_ms", 0)))
    environments = float(sampled.get("env_step_timer", old.get("mean_env_wait_ms", 0)))
    if policies + environments > 0:
        share = stages.pop("sampling") / (policies + environments)
        stages = {
            "environments and packing": share * environments,
            "choosing actions": share * policies,
        } | stages
    return {stage: seconds for stage, seconds in stages.items() if seconds > 0}


def thinned(iterations: Sequence[int]) -> list[int]:
    """Those to keep, evenly spaced, so that a checkpoint does not grow with its run."""
    stride = 1 << max((iterations[-1] - 1) // _MOST_RECORDS, 0).bit_length()
    return [n for n in iterations if n % stride == 0 or n in (iterations[0], iterations[-1])]


def with_record(history: list[dict[str, Any]], record: dict[str, Any]) -> list[dict[str, Any]]:
    kept = set(thinned([own["iteration"] for own in (*history, record)]))
    return [own for own in (*history, record) if own["iteration"] in kept]
