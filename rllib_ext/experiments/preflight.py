"""All that can be known of an experiment before a cluster starts. `check` and `train` share it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_ext.errors import SettingError
from rllib_ext.models.options import FORMAT_VERSION
from rllib_ext.recording.reading import read_steps
from rllib_ext.rllib.api_stack import has_fast_sampler
from rllib_ext.rllib.curriculum import stage_configs
from rllib_ext.rllib.goals import Goals, require_reportable
from rllib_ext.rllib.guidance import require_sources
from rllib_ext.rllib.imitation.settings import IMITATE, settings_of
from rllib_ext.rllib.probing import Probe
from rllib_ext.rllib.refusals import refuse_unsupported
from rllib_ext.rllib.self_play import Matchmaker
from rllib_ext.rllib.without_ray import ray_on_demand

from . import search
from .building import agents_of, make_config, probe_of, script, with_values
from .experiment import Experiment
from .settings import PatternMapping
from .trial import checkpoint_settings


@dataclass
class Checked:
    space: dict[str, Any]
    has_many_agents: bool
    #: Of trials that between them hold every listed value of the searches.
    configs: list[Any]
    #: By environment.
    probes: dict[str, Probe]


def preflight(
    experiment: Experiment,
    version: int = FORMAT_VERSION,
    probes: Mapping[str, Probe] | None = None,
) -> Checked:
    """A run that is resumed has the `version` and the `probes` with which it began."""
    goals, space = Goals(experiment.stop), search.search_space(experiment)
    checkpoint_settings(experiment)
    search.tune_config(experiment, space, seed=0)
    if experiment.baseline:
        script(experiment.baseline, "baseline")
    if is_resumed := bool(probes):  # Its checkpoints hold all that it took from old weights.
        experiment = replace(experiment, init_from="")
    agents_by_env, configs, probes = dict[str, Any](), [], dict(probes or {})
    for values in search.probes(space):
        trial = with_values(experiment, values)
        if (key := repr((trial.env, trial.config.get("env_config")))) not in agents_by_env:
            agents_by_env[key] = agents_of(trial, version)
        has_many_agents, env = agents_by_env[key] is not None, str(trial.env)
        if env not in probes:
            probes[env] = probe_of(trial, has_many_agents) if version > 1 else Probe()
            if space or experiment.tune.get("num_samples", 1) > 1:  # Trials share the machine.
                probes[env] = replace(probes[env], cores=1, gpus=0)
        configs.append(config := make_config(trial, has_many_agents, probes[env], version))
        if has_fast_sampler(config):
            refuse_unsupported(config.get_evaluation_config_object())
        if isinstance(config.policy_mapping_fn, PatternMapping | Matchmaker):
            _require_mapped(agents_by_env[key] or (), config)
        for name in (*goals.goals, search.objective(experiment)[0]):
            require_reportable(name, config)
    if not is_resumed:
        require_sources(configs[0])
    kinds = {agents is not None for agents in agents_by_env.values()}
    if len(kinds) > 1:
        raise SettingError("env: one search cannot mix environments of one agent and of many.")
    return Checked(space, kinds.pop(), configs, probes)


def _require_mapped(agents: Any, config: Any) -> None:
    for agent_id in agents:
        if (policy_id := config.policy_mapping_fn(agent_id)) not in config.policies:
            raise SettingError(f"The agent {agent_id!r} maps to {policy_id!r}, which is no policy.")


def build_models(config: Any) -> None:
    """As a trial would at its start, but in this process."""
    config = config.copy(copy_frozen=False).env_runners(
        num_env_runners=0, num_gpus_per_env_runner=0
    )
    config.num_gpus = config.num_gpus_per_learner = 0
    config.validate()
    algorithm = config.algo_class
    with ray_on_demand():
        group = EnvRunnerGroup(
            env_creator=algorithm._get_env_id_and_creator(config.env, config)[1],
            default_policy_class=algorithm.get_default_policy_class(config),
            config=config,
        )
        try:
            _try_guidance(config, group.local_env_runner)
        finally:
            group.stop()


def _try_guidance(config: Any, worker: Any) -> None:
    """Reads the first recorded steps, and makes the environment of each stage."""
    if hasattr(config, IMITATE) and (settings := settings_of(config)).data:
        sources = settings.by_policy(config)
        # Which steps are whose may take a live algorithm's mapping to say.
        for policy_id, source in sources.items() if len(config.policies) == 1 else ():
            next(read_steps(source, worker.sampler_and_actor(policy_id)[0].choices))
    for env_config in stage_configs(config)[:-1]:
        worker.switch_envs(env_config)
