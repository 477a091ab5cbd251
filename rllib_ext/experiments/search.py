"""An experiment's searches, stop conditions and `tune` block, in Ray Tune's terms."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field
from ray import tune
from ray.tune.search import BasicVariantGenerator
from ray.tune.search.sample import Domain

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.rllib.goals import RETURN, TRAINED_RETURN, metric_name
from rllib_ext.validation import Positive, Text, validate_section

from .experiment import Experiment
from .schedulers import ResumableASHA, ResumablePBT

LISTS = ("grid_search", "choice")
RANGES = ("uniform", "loguniform", "quniform", "randint", "lograndint")
_SCHEDULERS = {"asha": ResumableASHA, "pbt": ResumablePBT}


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
    if kind not in LISTS + RANGES:
        for name, inner in value.items():
            yield from _searches(f"{key}.{name}", inner)
        return
    try:
        if not isinstance(arguments, list) or not arguments:
            raise TypeError("it takes a list")
        search = getattr(tune, kind)(*([arguments] if kind in LISTS else arguments))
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


class TuneKeys:
    """The keys of `tune`.

    Attributes:
        num_samples: How often the random searches are drawn, with the whole grid for each draw.
            It is 1 unless set.
        max_concurrent_trials: How many trials may run at once. Unless set, as many as fit.
        metric: The result by which trials and checkpoints are ranked, named as in `stop`. Unless
            set, it is the return of the trained policies, which `episode_return_mean` also names.
        mode: Whether the `max` or the `min` of the metric is best. It is `max` unless set.
        scheduler: `asha` stops weak trials early, and `pbt` copies strong trials over weak ones.
            A mapping gives the `type` and the arguments of that scheduler in Ray Tune.
    """

    num_samples: Positive
    max_concurrent_trials: Positive
    metric: Text
    mode: Annotated[Literal["max", "min"], Field(description="max or min")]
    scheduler: Annotated[str | dict[str, Any] | None, Field(description="a name or a mapping")]


def objective(experiment: Experiment) -> tuple[str, str]:
    """The metric by which trials are compared, and "max" or "min"."""
    validate_section(TuneKeys, experiment.tune, "tune")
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
