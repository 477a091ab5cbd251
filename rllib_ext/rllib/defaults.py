"""Gives a config the default settings, and keeps them out of the way of those that a user sets."""

import json
import textwrap
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import asdict
from typing import Any

from .chosen import CHOSEN, MISSING, choices_of, is_default, read, write
from .configure import configure, own_models_in
from .new_stack.learners import LEARNERS
from .probing import Probe
from .recipe import Recipe
from .refusals import algorithm_name, defaults_of

#: By a chosen setting, those of a user that it would override or leave without effect.
_GIVES_WAY_TO = {
    "lr_schedule": ("lr",),
    "entropy_coeff_schedule": ("entropy_coeff",),
    "train_batch_size": ("_train_batch_size_per_learner",),
    "n_step": ("rollout_fragment_length", "_model_config.use_lstm"),
    "kl_coeff": ("use_kl_loss", "kl_target"),
}


def choose(
    config: Any, probe: Probe, given: Collection[str], stored: Mapping[str, Any] | None = None
) -> None:
    """Set all that is not `given`. A run that is resumed takes the values that it has `stored`."""
    values = Recipe(config, probe, given).settings() if stored is None else stored
    # A model of the user's own may rely on RLlib's defaults.
    left_alone = ("model.", "_model_config.", "options.") if any(own_models_in(config)) else ()
    values = {
        name: value
        for name, value in values.items()
        if not ({name, *_GIVES_WAY_TO.get(name, ())} & {*given} or name.startswith(left_alone))
    }
    for name, value in _settings(values).items():
        write(config, name, deepcopy(value))
    setattr(config, CHOSEN, {"values": values, "probe": asdict(probe)})


def chosen_options(config: Any) -> dict[str, Any]:
    """For `configure`. They concern the entity model alone."""
    options = shown(choices_of(config).get("values", {})).get("options", {})
    return {} if any(own_models_in(config)) else dict(options)


def leave_open(config: Any, options: Mapping[str, Any]) -> None:
    """For a config whose user may go on to change it. RLlib's `validate` then does the rest."""
    choices = choices_of(config)
    choices |= {"kind": _kind(config), "options": dict(options), "follow": _follow}
    # A key that a user later sets to RLlib's own default must be seen to have changed.
    for name, value in list(choices["values"].items()):
        twin = name.replace("_model_config.", "model.")
        if twin != name and read(vars(config), twin) is not MISSING:
            choices["values"][twin] = value
            write(config, twin, deepcopy(value))


def _follow(config: Any) -> None:
    # A config that Tune makes from a trial's dict shares them with that dict.
    setattr(config, CHOSEN, choices := choices_of(config).copy())
    choices["values"] = choices["values"].copy()
    values, kind, was_new = choices["values"], _kind(config), choices["kind"][0]
    if has_changed := kind != choices["kind"]:
        choices["kind"] = kind
        _choose_again(config)
    for name in _settings(values):
        is_overridden = any(
            not (is_default(config, own) if own in values else _is_unset(config, own))
            for own in _GIVES_WAY_TO.get(name, ())
        )
        if is_overridden or (name.startswith("model.") and config.enable_rl_module_and_learner):
            _withdraw(config, name)
        elif read(vars(config), name) is MISSING:  # RLlib replaces a `model_config` as a whole.
            write(config, name, deepcopy(values[name]))
    if is_default(config, "minibatch_size"):
        most = config.train_batch_size_per_learner * choices["probe"]["agents"]
        values["minibatch_size"] = config.minibatch_size = min(config.minibatch_size, most)
    if has_changed:
        _configure_again(config, was_new)


def _choose_again(config: Any) -> None:
    choices = choices_of(config)
    values = choices["values"]
    fresh = _settings(Recipe(config, Probe(**choices["probe"]), ()).settings())
    for name in _settings(values).keys() - fresh.keys():
        _withdraw(config, name)
    for name, value in fresh.items():
        if is_default(config, name) if name in values else _is_unset(config, name):
            write(config, name, deepcopy(value))
            values[name] = value


def shown(values: Mapping[str, Any]) -> dict[str, Any]:
    """As an experiment's `config` would hold them."""
    nested: dict[str, Any] = {}
    for name, value in values.items():
        attribute, _, key = name.strip("_").partition(".")
        if key:
            nested.setdefault(attribute, {})[key] = value
        else:
            nested[attribute] = value
    return nested


def described(config: Any) -> list[str]:
    """The lines that say which settings were chosen for a config, and for what."""
    if not (choices := choices_of(config)):
        return []
    probe = Probe(**choices["probe"])
    facts = [f"a {probe.pace} environment"] + ["that mostly waits"] * probe.waits
    facts += ["which cannot be copied"] * (probe.most_copies == 1)
    machine = f"{probe.cores} core{'s' * (probe.cores > 1)}" + " and a GPU" * bool(probe.gpus)
    settings = [
        f"{key}={json.dumps(own, separators=(',', ':'))}" for key, own in choices["values"].items()
    ]
    text = " ".join(setting.lstrip("_") for setting in settings)
    lines = textwrap.wrap(
        text, 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )
    return [f"Chosen for {' '.join(facts)}, on {machine}:", *lines]


def _settings(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not name.startswith("options.")}


def _kind(config: Any) -> list[Any]:
    """All that `configure` and the recipe depend on, apart from the probe."""
    return [
        config.enable_rl_module_and_learner,
        config.framework_str,
        any(own_models_in(config)),
        config.is_multi_agent,
    ]


def _rllib_defaults(config: Any) -> dict[str, Any]:
    return defaults_of(algorithm_name(config), config.enable_rl_module_and_learner)


def _is_unset(config: Any, name: str) -> bool:
    return bool(read(vars(config), name) == read(_rllib_defaults(config), name))


def _withdraw(config: Any, name: str) -> None:
    if is_default(config, name):
        write(config, name, read(_rllib_defaults(config), name))
    del choices_of(config)["values"][name]


def _configure_again(config: Any, was_new: bool) -> None:
    options = chosen_options(config) | choices_of(config)["options"]
    config.env_runner_cls = None
    config.add_default_connectors_to_env_to_module_pipeline = True
    config.add_default_connectors_to_module_to_env_pipeline = True
    if config._learner_class in LEARNERS.values():
        config._learner_class = None
    if was_new and not config.enable_rl_module_and_learner:
        config._rl_module_spec = None
    vars(config).update(vars(configure(config, **options)))
