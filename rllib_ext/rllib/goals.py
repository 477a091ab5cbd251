"""Conditions on the metrics of a result, which stop a trial or end a stage of a curriculum."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from math import nan
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils import metrics as keys
from ray.tune.utils import flatten_dict

from rllib_ext.errors import SettingError, suggestion

from .trainees import trains

RETURN = "env_runners/episode_return_mean"
#: As RETURN, but of the trained policies' agents alone.
TRAINED_RETURN = "trained_return_mean"
STEPS = "num_env_steps_sampled_lifetime"
SHORT_NAMES = {
    **{name: name for name in ("training_iteration", "time_total_s", STEPS, TRAINED_RETURN)},
    **dict.fromkeys(("timesteps_total", "num_env_steps_sampled"), STEPS),
    **{
        f"{group}episode_{word}_mean": RETURN
        for group in ("", "env_runners/", "sampler_results/")
        for word in ("return", "reward")
    },
    **{
        f"episode_{name}": f"env_runners/episode_{name}"
        for name in ("len_mean", "return_min", "return_max")
    },
}
#: These only count up, however the policy plays.
_COUNTERS = ("training_iteration", "time_total_s", "_lifetime", "curriculum/")
_OF_CURRICULUM = ("curriculum/stage", "curriculum/stages", "curriculum/steps")
#: Iterations after which a metric that was never reported is taken for a mistake.
_PATIENCE = 20
#: The groups of a result, and the most used metrics of one.
_GROUPS = (
    "counters curriculum custom_metrics env_runner_group env_runners errors evaluation "
    "fault_tolerance imitation info info_numbers league learner_group learners perf "
    "policy_returns replay_buffer timers"
)
_SAMPLED = [
    *(f"episode_{name}_{how}" for name in ("len", "return") for how in ("min", "mean", "max")),
    *(
        f"num_{name}{span}"
        for name in ("episodes", "env_steps_sampled")
        for span in ("", "_lifetime")
    ),
]


def metric_name(name: Any) -> str:
    if name not in SHORT_NAMES and "/" not in str(name):
        hint = suggestion(name, SHORT_NAMES)
        if name == "steps":
            hint = "Write 'timesteps_total', or 'curriculum/steps' for those of a stage."
        raise SettingError(f"There is no metric {name!r}. {hint}")
    if str(name).startswith("curriculum/") and name not in _OF_CURRICULUM:
        raise SettingError(f"There is no metric {name!r}. {suggestion(name, _OF_CURRICULUM)}")
    return SHORT_NAMES.get(name, name)


def require_reportable(name: str, config: Any) -> None:
    """Refuse a metric that no result of `config` will have. Callbacks may add any."""
    group, _, rest = name.partition("/")
    if group == "evaluation" and not config.evaluation_interval:
        raise SettingError(f"The metric {name!r} needs config.evaluation_interval.")
    hooks = [value for key, value in vars(config).items() if key.startswith("callbacks_on_")]
    if not rest or config.callbacks_class is not RLlibCallback or any(hooks):
        return
    if group not in _GROUPS.split():
        raise SettingError(f"There is no metric {name!r}. {suggestion(group, _GROUPS.split())}")
    near = get_close_matches(rest, _SAMPLED, n=1, cutoff=0.92)
    if group == "env_runners" and near and near != [rest]:
        raise SettingError(f"There is no metric {name!r}. Did you mean 'env_runners/{near[0]}'?")


class Goals:
    """They are reached once any metric has its value, or is `{below: value}`."""

    def __init__(
        self, given: Mapping[str, Any], also_needed: Iterable[str] = (), setting: str = "stop"
    ) -> None:
        #: By metric, the value and its sign: -1 where less is wanted.
        self.goals: dict[str, tuple[float, int]] = {}
        for name, value in given.items():
            is_limit = isinstance(value, Mapping) and list(value) == ["below"]
            number = value["below"] if is_limit else value
            if type(number) in (int, float):
                self.goals[metric_name(name)] = number, -1 if is_limit else 1
            elif value is not None:
                raise SettingError(
                    f"{setting}.{name} must be a number, or {{below: a number}}, not {value!r}."
                )
        self._unseen = {*self.goals, *also_needed} - set(SHORT_NAMES.values())

    def reached(self, result: Mapping[str, Any], counters_only: bool = False) -> bool:
        """`counters_only` is for a result whose returns say nothing of the goal."""
        flat = flatten_dict(dict(result))
        self._unseen -= flat.keys()
        for name in (
            self._unseen if RETURN in flat and result["training_iteration"] >= _PATIENCE else ()
        ):
            raise SettingError(f"No result has the metric {name!r}. {suggestion(name, flat)}")
        return any(
            sign * flat.get(name, nan) >= sign * value
            for name, (value, sign) in self.goals.items()
            if not counters_only or any(word in name for word in _COUNTERS)
        )


def trained_return_in(result: Mapping[str, Any], config: Any) -> float:
    """That of the policies that are trained, from RLlib's own keys."""
    sampled = result.get(keys.ENV_RUNNER_RESULTS, {})
    by_policy = sampled.get(keys.EPISODE_MODULE_RETURN_MEAN) or sampled.get("policy_reward_mean")
    if not by_policy or config.policies_to_train is None:
        return float(sampled.get(keys.EPISODE_RETURN_MEAN, "nan"))
    return float(sum(by_policy[key] for key in filter(trains(config), by_policy)))
