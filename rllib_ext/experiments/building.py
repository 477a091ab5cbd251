"""From an experiment to an AlgorithmConfig."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import tree
from ray.rllib.env.env_context import EnvContext

from rllib_ext.errors import InputError, SettingError
from rllib_ext.models.options import FORMAT_VERSION, STORED
from rllib_ext.rllib.configure import configure
from rllib_ext.rllib.curriculum import set_curriculum
from rllib_ext.rllib.defaults import choose, chosen_options
from rllib_ext.rllib.environments import WINNER, env_factory, is_multi_agent, possible_agents
from rllib_ext.rllib.heuristics import RANDOM
from rllib_ext.rllib.imitation.settings import data_source
from rllib_ext.rllib.league import League
from rllib_ext.rllib.probing import Probe, probe
from rllib_ext.validation import whole_path

from .experiment import Experiment, put
from .search import probes, search_space
from .settings import PatternMapping, algorithm_config, imported, names_given


def with_values(experiment: Experiment, values: Mapping[str, Any]) -> Experiment:
    """One trial of a search: `values` by dotted key."""
    data = copy.deepcopy(dataclasses.asdict(experiment))
    for key, value in values.items():
        put(data, key, value)
    return Experiment(**data)


def script(name: Any, setting: str) -> Any:
    """A heuristic as a file names it."""
    if name == RANDOM or _is_export(name):
        return name
    if ":" not in str(name) and any(mark in str(name) for mark in "/\\"):
        raise SettingError(
            f"{setting} must be module:name, an .onnx file or {RANDOM!r}, not {name!r}. "
            "To use a run's policy, export it first."
        )
    return imported(name, setting)


def _is_export(name: Any) -> bool:
    return str(name).lower().endswith(".onnx")


def with_whole_paths(experiment: Experiment) -> Experiment:
    """For trials, which Tune runs in folders of their own."""

    def of_scripts(names: Any) -> Any:
        return tree.map_structure(lambda n: whole_path(n) if _is_export(n) else n, names)

    imitate = of_scripts(experiment.imitate)
    if imitate.get("data"):
        imitate["data"] = tree.map_structure(data_source, imitate["data"])
    return dataclasses.replace(
        experiment,
        heuristics=of_scripts(experiment.heuristics),
        imitate=imitate,
        init_from=experiment.init_from and tree.map_structure(whole_path, experiment.init_from),
    )


def league_of(experiment: Experiment, version: int = FORMAT_VERSION) -> League | None:
    if not experiment.self_play:
        return None
    given = ({"opponents": "even"} if version == 1 else {}) | experiment.self_play
    return League.parse(given, list(experiment.heuristics))


def make_config(
    experiment: Experiment,
    has_many_agents: bool,
    found: Probe,
    version: int = FORMAT_VERSION,
    stored: Mapping[str, Any] | None = None,
) -> Any:
    """A run that is resumed has the `version` under which it began, and `stored` defaults."""
    config = algorithm_config(experiment.run, experiment.config, version == 1).environment(
        experiment.env
    )
    settings = {**experiment.config, **experiment.config.get("multiagent", {})}
    if "delay_between_env_runner_restarts_s" not in settings:
        config.fault_tolerance(delay_between_env_runner_restarts_s=1)
    if league := league_of(experiment, version):
        for key in settings.keys() & {"policies", "policy_mapping_fn", "policies_to_train"}:
            raise SettingError(f"self_play sets {key!r} itself.")
        league.set_policies(config)
        if league.winner:
            setattr(config, WINNER, imported(league.winner, "self_play.winner"))
    elif has_many_agents and "policies" not in settings:
        mapping = (
            config.policy_mapping_fn
            if "policy_mapping_fn" in settings
            else PatternMapping({"*": "shared"})
        )
        if not isinstance(mapping, PatternMapping):
            raise SettingError("With a function as policy_mapping_fn, list the policies too.")
        config.multi_agent(policies=set(mapping.patterns.values()), policy_mapping_fn=mapping)
    if version > 1:
        given = names_given(config, experiment.config) | (
            {"imitate"} if experiment.imitate else set()
        )
        choose(config, found, given | {f"options.{name}" for name in experiment.options}, stored)
    options = chosen_options(config) | options_of(experiment)
    if version != FORMAT_VERSION:
        options[STORED] = {"format_version": version}
    config = configure(config, **options, **guidance_of(experiment))
    try:
        config.copy().validate()
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise SettingError(str(error).partition("\nTo suppress")[0]) from error
    return config


def options_of(experiment: Experiment) -> dict[str, Any]:
    """The keywords of `configure`."""
    heuristics = {
        key: script(name, f"heuristics.{key}") for key, name in experiment.heuristics.items()
    }
    options: dict[str, Any] = {"heuristics": heuristics, **experiment.options}
    if isinstance(options.get("encoders"), dict):
        options["encoders"] = {
            key: name if callable(name) else imported(name, "options.encoders")
            for key, name in options["encoders"].items()
        }
    return options


def guidance_of(experiment: Experiment) -> dict[str, Any]:
    """The keywords of `configure` that say where learning starts."""
    imitate = copy.copy(experiment.imitate)
    if isinstance(imitate, dict) and (teacher := imitate.get("teacher")):

        def load(name: Any) -> Any:
            return script(name, "imitate.teacher") if isinstance(name, str) else name

        is_by_policy = isinstance(teacher, Mapping)
        imitate["teacher"] = (
            {key: load(own) for key, own in teacher.items()} if is_by_policy else load(teacher)
        )
    return {
        "imitate": imitate,
        "init_from": experiment.init_from,
        "curriculum": experiment.curriculum,
    }


def probe_of(experiment: Experiment, has_many_agents: bool) -> Probe:
    """An experiment that places its environments in workers itself is not played here."""
    config = make_config(experiment, has_many_agents, Probe())
    placement = {"num_env_runners", "num_envs_per_env_runner"}
    is_placed = config.num_env_runners and placement <= names_given(config, experiment.config)
    return probe(config, plays=not is_placed)


def agents_of(experiment: Experiment, version: int = FORMAT_VERSION) -> list[Any] | None:
    """Those that the environment tells of, or None if it is for one agent.

    It makes the environment once, so that a mistake in it shows before Ray starts.
    """
    config = algorithm_config(experiment.run, experiment.config, version == 1).environment(
        experiment.env
    )
    set_curriculum(config, experiment.curriculum)
    env = env_factory(config)(EnvContext(config.env_config, 0, num_workers=config.num_env_runners))
    env.close()
    return possible_agents(env) if is_multi_agent(env) else None


def first_config(experiment: Experiment, env_config: Mapping[str, Any] | None = None) -> Any:
    """With the first value of each search. `env_config` replaces the file's, and is no search."""
    experiment = with_values(experiment, probes(search_space(experiment))[0])
    if env_config is not None:
        experiment.config["env_config"], experiment.curriculum = dict(env_config), []
    return probed_config(experiment)


def probed_config(experiment: Experiment) -> Any:
    has_many_agents = agents_of(experiment) is not None
    return make_config(experiment, has_many_agents, probe_of(experiment, has_many_agents))
