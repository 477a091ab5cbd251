"""An experiment's `config`, applied through RLlib's own builder methods."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.models import MODEL_DEFAULTS
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils.from_config import NotProvided

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.models.model_keys import MODULE_DEFAULTS
from rllib_ext.rllib.refusals import ALGORITHMS, defaults_of
from rllib_ext.standings import CONFIG, FORMER, NEW, OLD, raise_all, unknown_keys

_BUILDERS = (
    "api_stack callbacks checkpointing debugging env_runners environment evaluation experimental "
    "fault_tolerance framework learners multi_agent offline_data python_environment reporting "
    "resources rl_module training"
)
#: Earlier names, and those of RLlib's config dicts, that mean just the same.
RENAMED = {
    "callbacks": "callbacks_class",
    "create_env_on_driver": "create_env_on_local_worker",
    "evaluation_num_workers": "evaluation_num_env_runners",
    "input": "input_",
    "lambda": "lambda_",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "min_iter_time_s": "min_time_s_per_iteration",
    "num_cpus_for_driver": "num_cpus_for_main_process",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_gpus_per_worker": "num_gpus_per_env_runner",
    "num_rollout_workers": "num_env_runners",
    "num_sgd_iter": "num_epochs",
    "num_workers": "num_env_runners",
    "sgd_minibatch_size": "minibatch_size",
}
_STACK_KEYS = ("enable_rl_module_and_learner", "enable_env_runner_and_connector_v2")
#: By a builder method's keyword, the attribute that it sets, where the two differ.
_ATTRIBUTES = {
    "optimization_config": "optimization",
    "train_batch_size_per_learner": "_train_batch_size_per_learner",
}


def imported(name: Any, setting: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise SettingError(f"{setting}: cannot load {name!r} as module:name ({error}).") from error


@dataclass
class PatternMapping:
    """A `policy_mapping_fn` from patterns of agent ids, such as `archer_*`, to policies."""

    patterns: Mapping[Any, str]

    def __call__(self, agent_id: Any, *args: Any, **kwargs: Any) -> str:
        for pattern, policy_id in self.patterns.items():
            if fnmatchcase(str(agent_id), str(pattern)):
                return policy_id
        raise SettingError(f"No pattern of {list(self.patterns)} matches the agent {agent_id!r}.")


def algorithm_config(run: str, given: Mapping[str, Any], is_of_format_1: bool = False) -> Any:
    """Every fault is named at once, since a file from an older RLlib may have many.

    A run of format 1 that is resumed keeps the settings that were accepted when it began.
    """
    name = run.upper()
    if name not in ALGORITHMS:
        raise SettingError(f"run cannot be {run!r}. {suggestion(name, ALGORITHMS)}")
    config = ALGORITHMS[name]()
    settings = _renamed(given)
    if settings.get("framework") in ("tf", "tf2") and not find_spec("tensorflow"):
        raise SettingError("framework needs TensorFlow: install rllib-ext with its 'tf' extra.")
    new_stack = _on_new_stack(settings)
    config.api_stack(new_stack, new_stack)
    if new_stack and isinstance(settings.get("model"), dict) and "model_config" not in settings:
        settings["model_config"] = settings.pop("model")
    if "rl_module_spec" in settings:  # First, as a module of the user's own may have any keys.
        settings = {"rl_module_spec": None, **settings}
    parameters, problems = _parameters(config), []
    for key, value in settings.items():
        try:
            if key not in parameters:
                advice = FORMER.get(key) or suggestion(key, parameters)
                raise SettingError(f"{name} has no setting {key!r}. {advice}")
            if not is_of_format_1:
                _refuse(name, new_stack, key, value)
            builder, annotation = parameters[key]
            getattr(config, builder)(**{key: _value(config, key, value, annotation, parameters)})
        except SettingError as error:
            problems.append(str(error))
        except (AssertionError, AttributeError, TypeError, ValueError) as error:
            problems.append(f"{key} cannot be {value!r}. {error}")
    raise_all(problems)
    return config


def names_given(config: Any, given: Mapping[str, Any]) -> set[str]:
    """The attributes of `config` that a file sets, and as `attribute.key` the keys in them."""
    names = set()
    for key, value in _renamed(given).items():
        is_modules = key == "model_config" or (
            key == "model" and config.enable_rl_module_and_learner
        )
        attribute = "_model_config" if is_modules else _ATTRIBUTES.get(key, key)
        names.add(attribute)
        names |= {f"{attribute}.{own}" for own in value} if isinstance(value, dict) else set()
    return names


def setting_names() -> set[str]:
    """Every key of `config` that some algorithm knows."""
    names = {name for kind in ALGORITHMS.values() for name in _parameters(kind())}
    return {*names, *RENAMED, *_STACK_KEYS, "multiagent"}


def _refuse(algorithm: str, new_stack: bool, key: str, value: Any) -> None:
    """What only a file shows, a default that it spells out, and what RLlib would refuse first.

    `configure` holds the other settings to their standings.
    """
    stack, attribute = NEW if new_stack else OLD, _ATTRIBUTES.get(key, key)
    values, refusal = {attribute: value}, CONFIG.refusal(attribute, stack, algorithm)
    if value and refusal and (refusal.even_default or refusal.stack or key in FORMER):
        raise_all(
            CONFIG.problems(values, defaults_of(algorithm, new_stack), stack, algorithm, [key])
        )


def _renamed(given: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    flat = (
        [*given.items(), *given["multiagent"].items()]
        if isinstance(given.get("multiagent"), dict)
        else given.items()
    )
    for key, value in flat:
        name = RENAMED.get(key, key)
        if name in settings:
            raise SettingError(f"{name!r} is set twice, once under an earlier name.")
        settings[name] = value
    settings.pop("multiagent", None)
    return settings


def _on_new_stack(settings: dict[str, Any]) -> bool:
    """Unless said, it is the new one wherever that can do what the file asks."""
    said = [settings.pop(key) for key in _STACK_KEYS if key in settings]
    if not all(isinstance(value, bool) and value == said[0] for value in said):
        raise SettingError(f"{' and '.join(_STACK_KEYS)} must both be true or both be false.")
    policies = settings["policies"].values() if isinstance(settings.get("policies"), dict) else ()
    models = [own.get("model") for own in (settings, *policies) if isinstance(own, dict)]
    has_modelv2 = any(isinstance(model, dict) and model.get("custom_model") for model in models)
    return (
        bool(said[0]) if said else settings.get("framework", "torch") == "torch" and not has_modelv2
    )


def _parameters(config: Any) -> dict[str, tuple[str, str]]:
    """By setting, its builder method and its annotation. Deprecated ones are left out."""
    found: dict[str, tuple[str, str]] = {}
    for cls in type(config).__mro__:
        for builder in vars(cls).keys() & _BUILDERS.split():
            for name, parameter in inspect.signature(vars(cls)[builder]).parameters.items():
                if parameter.default is NotProvided:
                    found.setdefault(name, (builder, str(parameter.annotation)))
    return found


def _value(config: Any, key: str, value: Any, annotation: str, known: Mapping[str, Any]) -> Any:
    if key == "policy_mapping_fn" and isinstance(value, dict):
        return PatternMapping(value)
    if key == "policies" and isinstance(value, list):
        return set(value)
    if key == "policies" and isinstance(value, dict):
        return {name: _policy(name, own) for name, own in value.items()}
    if key == "rl_module_spec":
        return _module_spec(value)
    if key == "model_config" and isinstance(value, dict) and config._rl_module_spec:
        return value
    if key == "entropy_coeff" and isinstance(value, list) and config.enable_rl_module_and_learner:
        return value  # A schedule, which its annotation leaves out.
    if key == "n_step" and isinstance(value, list):
        return tuple(value)
    if key == "evaluation_config" and isinstance(value, dict):
        value = _renamed(value)
        for name in value.keys() - known.keys():
            raise SettingError(
                f"evaluation_config has no setting {name!r}. "
                f"{FORMER.get(name) or suggestion(name, known)}"
            )
    if key in ("model", "model_config") and isinstance(value, dict):
        return _model(key, value)
    if (
        isinstance(value, str)
        and ("Callable" in annotation or "Type[" in annotation)
        and ":" in value
    ):
        return imported(value, key)
    return _typed(key, value, annotation)


def _policy(name: str, given: Any) -> Any:
    if not isinstance(given, dict):
        return PolicySpec() if given is None else given
    for key in given.keys() - {"model"}:
        raise SettingError(f"policies.{name} takes only the key 'model', not {key!r}.")
    return PolicySpec(config={"model": _model("model", given.get("model", {}))})


def _module_spec(given: Any, where: str = "rl_module_spec") -> Any:
    """From `module:Class`, the arguments of an `RLModuleSpec`, or `rl_module_specs` by policy."""
    given = {"module_class": given} if isinstance(given, str) else given
    if not isinstance(given, dict):
        raise SettingError(f"{where} must be module:Class or a mapping, not {given!r}.")
    if given.keys() == {"rl_module_specs"} and where == "rl_module_spec":
        specs = dict(given["rl_module_specs"]).items()
        return MultiRLModuleSpec(
            rl_module_specs={key: _module_spec(own, f"{where}.{key}") for key, own in specs}
        )
    known = ("module_class", "catalog_class", "model_config")
    for key in given.keys() - known:
        hint = suggestion(key, [*known, "rl_module_specs"])
        raise SettingError(f"{where} has no key {key!r}. {hint}")
    classes = {key: imported(given[key], f"{where}.{key}") for key in known[:2] if key in given}
    module = classes.get("module_class", RLModule)
    if not (isinstance(module, type) and issubclass(module, RLModule)):
        raise SettingError(f"{where} names no RLModule. A ModelV2 goes in model.custom_model.")
    return RLModuleSpec(**given | classes)


def _model(key: str, given: dict[str, Any]) -> dict[str, Any]:
    defaults = MODEL_DEFAULTS if key == "model" else MODULE_DEFAULTS
    raise_all(unknown_keys(given, defaults, key))
    model = {}
    for name, value in given.items():
        annotation = type(defaults[name]).__name__ if isinstance(defaults[name], int | list) else ""
        is_import = name == "custom_model" and ":" in str(value)
        model[name] = (
            imported(value, name) if is_import else _typed(f"{key}.{name}", value, annotation)
        )
    return model


def _typed(key: str, value: Any, annotation: str) -> Any:
    """`value`, if it is of a plain type that `annotation` names, or if that names others too."""
    words = set(annotation.lower().translate(str.maketrans("[],|'<>.", " " * 8)).split())
    words -= {"typing", "optional", "union", "class", "none", "nonetype"}
    if (
        value is None
        or not words
        or not words <= {"bool", "int", "float", "str", "list", "tuple", "dict", "any"}
    ):
        return value
    if type(value) is float and "float" not in words and "int" in words and value.is_integer():
        return int(value)  # As in 1e6.
    # Where RLlib says int, it also takes fractions of a GPU or of a second.
    is_amount = "int" in words and (
        "gpus" in key or "cpus" in key or key.endswith("_s") or "_time_s" in key
    )
    accepted = {
        bool: {"bool"},
        int: {"int", "float"},
        float: {"float", "int"} if is_amount else {"float"},
        list: {"list", "tuple"},
    }
    if not words & accepted.get(type(value), {type(value).__name__}):
        wanted = " or ".join(sorted(words - {"any"}))
        raise SettingError(f"{key} cannot be {value!r}. It takes: {wanted}.")
    return value
