"""An experiment's searches, stop conditions and `tune` block, in Ray Tune's terms."""

from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import Field
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.tune.search import BasicVariantGenerator
from ray.tune.search.sample import Domain
from ray.tune.utils import flatten_dict

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.validation import Positive, Text, validate_section

from .experiment import Experiment
from .schedulers import ResumableASHA, ResumablePBT

RETURN = "env_runners/episode_return_mean"
#: As RETURN, but of the trained policies' agents alone.
TRAINED_RETURN = "trained_return_mean"
STEPS = "num_env_steps_sampled_lifetime"
_LISTS = ("grid_search", "choice")
_RANGES = ("uniform", "loguniform", "quniform", "randint", "lograndint")
_SHORT_NAMES = {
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
_SCHEDULERS = {"asha": ResumableASHA, "pbt": ResumablePBT}
#: Iterations after which a metric that was never reported is taken for a mistake.
_PATIENCE = 20
#: The groups of a result, and the most used metrics of one.
_GROUPS = (
    "counters custom_metrics env_runner_group env_runners errors evaluation fault_tolerance info "
    "league learner_group learners perf policy_returns replay_buffer timers"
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
    if name not in _SHORT_NAMES and "/" not in str(name):
        raise SettingError(f"There is no metric {name!r}. {suggestion(name, _SHORT_NAMES)}")
    return _SHORT_NAMES.get(name, name)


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


def search_space(experiment: Experiment) -> dict[str, Any]:
    """By dotted key, each search: of `env`, and within `config` and `options`."""
    return dict(
        pair
        for key in ("env", "config", "options")
        for pair in _searches(key, getattr(experiment, key))
    )


def _searches(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        return
    kind, arguments = next(iter(value.items())) if len(value) == 1 else (None, None)
    if kind not in _LISTS + _RANGES:
        for name, inner in value.items():
            yield from _searches(f"{key}.{name}", inner)
        return
    try:
        if not isinstance(arguments, list) or not arguments:
            raise TypeError("it takes a list")
        search = getattr(tune, kind)(*([arguments] if kind in _LISTS else arguments))
        if isinstance(search, Domain):
            search.sample()
    except (AssertionError, TypeError, ValueError) as error:
        raise SettingError(f"{key}: {kind} cannot search {arguments!r}: {error}") from None
    yield key, search


def probes(space: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Trials that between them hold every listed value, for finding mistakes early."""
    values = {
        key: search["grid_search"]
        if isinstance(search, dict)
        else getattr(search, "categories", None) or [search.sample()]
        for key, search in space.items()
    }
    most = max(map(len, values.values()), default=1)
    return [{key: own[index % len(own)] for key, own in values.items()} for index in range(most)]


class Goals:
    """A trial stops once any metric has reached its value."""

    def __init__(self, stop: Mapping[str, Any], also_needed: Iterable[str] = ()) -> None:
        self.goals = {metric_name(name): value for name, value in stop.items() if value is not None}
        for name, value in self.goals.items():
            if type(value) not in (int, float):
                raise SettingError(f"stop.{name} must be a number, not {value!r}.")
        self._unseen = {*self.goals, *also_needed} - set(_SHORT_NAMES.values())

    def reached(self, result: Mapping[str, Any]) -> bool:
        flat = flatten_dict(dict(result))
        self._unseen -= flat.keys()
        for name in (
            self._unseen if RETURN in flat and result["training_iteration"] >= _PATIENCE else ()
        ):
            raise SettingError(f"No result has the metric {name!r}. {suggestion(name, flat)}")
        return any(flat.get(name, float("nan")) >= value for name, value in self.goals.items())


class _TuneKeys:
    num_samples: Positive
    max_concurrent_trials: Positive
    metric: Text
    mode: Annotated[Literal["max", "min"], Field(description="max or min")]
    scheduler: Annotated[str | dict[str, Any] | None, Field(description="a name or a mapping")]


def objective(experiment: Experiment) -> tuple[str, str]:
    """The metric by which trials are compared, and "max" or "min"."""
    validate_section(_TuneKeys, experiment.tune, "tune")
    metric = metric_name(experiment.tune.get("metric", RETURN))
    return TRAINED_RETURN if metric == RETURN else metric, experiment.tune.get("mode", "max")


def tune_config(experiment: Experiment, space: Mapping[str, Any], seed: int, **more: Any) -> Any:
    """`seed` draws the same trials again when a run is resumed."""
    given = experiment.tune
    objective(experiment)
    return tune.TuneConfig(
        num_samples=given.get("num_samples", 1),
        search_alg=BasicVariantGenerator(
            max_concurrent=given.get("max_concurrent_trials", 0), random_state=seed
        ),
        scheduler=_scheduler(given["scheduler"], space) if given.get("scheduler") else None,
        **more,
    )


def _scheduler(given: Any, space: Mapping[str, Any]) -> Any:
    settings = dict(given) if isinstance(given, dict) else {"type": given}
    kind = str(settings.pop("type", None)).lower()
    if kind not in _SCHEDULERS:
        raise SettingError(f"tune.scheduler cannot be {kind!r}. {suggestion(kind, _SCHEDULERS)}")
    if kind == "pbt":
        for key in space:
            if key.startswith(("env", "options.", "config.model")):
                raise SettingError(f"pbt copies weights between trials, so it cannot search {key}.")
        mutations = {
            key: search["grid_search"] if isinstance(search, dict) else search
            for key, search in space.items()
        }
        settings = {"perturbation_interval": 4, "hyperparam_mutations": mutations} | settings
    try:
        return _SCHEDULERS[kind](
            **{"time_attr": "training_iteration", "metric": "score", "mode": "max"} | settings
        )
    except (AssertionError, TypeError, tune.TuneError, ValueError) as error:
        raise SettingError(f"tune.scheduler: {error}") from None


def as_shown(key: str, value: Any = None) -> tuple[str, str]:
    """A searched key without its section, and its value in a few digits."""
    return key.partition(".")[2] or key, f"{value:.3g}" if isinstance(value, float) else str(value)
