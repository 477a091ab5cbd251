"""Makes a config's environments, and finds each policy's spaces."""

import inspect
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.tune.registry import ENV_CREATOR, _global_registry

import rllib_ext.envs as bundled
from rllib_ext.errors import SettingError, SpaceError, suggestion
from rllib_ext.rollout.groups import EnvGroup, EnvSettings
from rllib_ext.rollout.multi_agent import MultiAgentGroup
from rllib_ext.rollout.single_agent import GymGroup
from rllib_ext.rollout.vector import VectorGroup

from .heuristics import policy_specs

Spaces = tuple[gym.Space[Any], gym.Space[Any]]
#: A mapping may be random, so each agent is asked this often which policies it meets.
_MAPPING_TRIES = 32


def env_factory(config: Any) -> Callable[[EnvContext], Any]:
    """Makes one environment. That may be a vector environment of all of a worker's copies."""
    mode = getattr(config.gym_env_vectorize_mode, "value", config.gym_env_vectorize_mode)
    wants_vector = mode == "vector_entry_point"

    def make(context: EnvContext) -> Any:
        env = make_env(config.env, context, config.num_envs_per_env_runner, wants_vector)
        if wants_vector and not isinstance(env, gym.vector.VectorEnv):
            raise SettingError("gym_env_vectorize_mode='vector_entry_point' needs a VectorEnv.")
        return env

    return make


def make_env(spec: Any, context: EnvContext, copies: int = 1, wants_vector: bool = False) -> Any:
    """From a registered name, a Gymnasium id, `module:name`, a class or a function."""
    if spec is None:
        raise SettingError("No environment is set. Call config.environment(...).")
    if isinstance(spec, str):
        if spec.startswith(bundled.JAX_SUITES):
            return bundled.make_jax(spec, context, copies)
        if spec in bundled.BUNDLED:
            spec = getattr(bundled, bundled.BUNDLED[spec][wants_vector])
        elif _global_registry.contains(ENV_CREATOR, spec):
            spec = _global_registry.get(ENV_CREATOR, spec)
        elif (":" in spec or "." in spec) and spec not in gym.registry:
            spec = _imported(spec) or spec
    if isinstance(spec, str):
        return bundled.adapt(_make_by_id(spec, context, copies, wants_vector), copies)
    is_vector = inspect.isclass(spec) and issubclass(spec, gym.vector.VectorEnv)
    return bundled.adapt(_call(spec, context, copies, wants_vector or is_vector), copies)


def _imported(spec: str) -> Any:
    """None if it is not there, since `module:Name-v0` is also a Gymnasium id."""
    try:
        return resolve_name(spec)
    except ValueError:
        return None
    except (ImportError, AttributeError) as error:
        if spec.rpartition(":")[2] in gym.registry:
            return None
        raise SettingError(f"Cannot load the environment {spec!r}: {error}") from error


def _make_by_id(name: str, context: EnvContext, copies: int, wants_vector: bool) -> Any:
    try:
        if wants_vector:
            return gym.make_vec(name, copies, "vector_entry_point", **context)
        # Every step is checked anyway.
        return gym.make(name, disable_env_checker=True, **context)
    except (gym.error.Error, ModuleNotFoundError) as error:
        hint = suggestion(name, gym.registry) if isinstance(error, gym.error.NameNotFound) else ""
        raise SettingError(f"Cannot make the environment {name!r}: {error} {hint}") from error


def _call(factory: Any, context: EnvContext, copies: int, is_vector: bool) -> Any:
    """RLlib's environments take one config, and Gymnasium's and PettingZoo's take keywords."""
    signature = inspect.signature(factory)
    parameters = list(signature.parameters.values())
    first = parameters[0] if parameters else None
    names_config = first is not None and first.name.lstrip("_") in (
        "config",
        "env_config",
        "cfg",
        "ctx",
        "context",
        "env_context",
        "",
    )
    needs_one = (
        first is not None
        and first.default is first.empty
        and first.name not in (*context, "num_envs")
    )
    if first and first.kind != first.VAR_KEYWORD and (names_config or needs_one):
        if is_vector:
            context = context.copy_with_overrides({**context, "num_envs": copies})
        return factory(context)
    keywords = (
        {**context, "num_envs": copies}
        if is_vector or "num_envs" in signature.parameters
        else context
    )
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise SettingError(
            f"env_config does not fit {factory.__name__}{signature}: {error}"
        ) from None
    return factory(**keywords)


def make_group(
    first: Any, make: Callable[[int], Any], config: Any, is_remote: bool = False
) -> EnvGroup:
    """All of a worker's environments, given the first. `make` takes an index."""
    # Where RLlib would restart the whole worker, a new environment does as well, a minute sooner.
    restarts = config.restart_failed_sub_environments or (
        is_remote and config.restart_failed_env_runners
    )
    restart = make if restarts else None
    settings = EnvSettings(config.clip_rewards, restart)
    copies = config.num_envs_per_env_runner
    if config.is_multi_agent and not is_multi_agent(first):
        raise SettingError("The config has several policies, but the environment has one agent.")
    if isinstance(first, gym.vector.VectorEnv):
        if first.num_envs != copies:
            raise SettingError(
                f"The vector environment has {first.num_envs} copies, but num_envs_per_env_runner "
                f"is {copies}. Make them equal."
            )
        return VectorGroup(first, settings)
    envs = [first, *map(make, range(1, copies))]
    return (MultiAgentGroup if is_multi_agent(first) else GymGroup)(envs, settings)


def is_multi_agent(env: Any) -> bool:
    return isinstance(getattr(env, "unwrapped", env), MultiAgentEnv)


def policy_spaces(env: Any, config: Any, policy_for: Callable[[Any], str]) -> dict[str, Spaces]:
    """The raw observation and action space of each policy."""
    if is_multi_agent(env):
        found = _spaces_by_mapping(env.unwrapped, policy_for)
    else:
        prefix = "single_" if isinstance(env, gym.vector.VectorEnv) else ""
        spaces = (getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space"))
        found = {None: spaces}
    result = {}
    for policy_id, spec in policy_specs(config).items():
        given = (spec.observation_space, spec.action_space)
        shared = (config.observation_space, config.action_space)
        own = found.get(policy_id) or found.get(None) or shared
        observations, actions = (a if a is not None else b for a, b in zip(given, own, strict=True))
        if observations is None or actions is None:
            raise SpaceError(
                f"No agent maps to the policy {policy_id!r}, and agents' spaces differ. Give its "
                "PolicySpec an observation_space and an action_space."
            )
        result[policy_id] = (observations, actions)
    return result


def _spaces_by_mapping(env: Any, policy_for: Callable[[Any], str]) -> dict[str | None, Spaces]:
    """By policy, or under None if all agents have the same."""
    agents = env.possible_agents or env.agents or list(env.observation_spaces or ())
    each = {a: (env.get_observation_space(a), env.get_action_space(a)) for a in agents}
    each = each or {None: (env.observation_space, env.action_space)}
    # By their text, as `Repeated` has no equality.
    if len(set(map(repr, each.values()))) == 1:
        return {None: next(iter(each.values()))}
    found: dict[str | None, Spaces] = {}
    for agent_id, spaces in each.items():
        for policy_id in {policy_for(agent_id) for _ in range(_MAPPING_TRIES)}:
            if repr(found.setdefault(policy_id, spaces)) != repr(spaces):
                raise SpaceError(
                    f"The agent {agent_id!r} has other spaces than the rest of the policy "
                    f"{policy_id!r}: {spaces}, against {found[policy_id]}."
                )
    return found


def first_seed(config: Any, worker_index: int) -> int | None:
    """The seed of a worker's first environment. Each further one has the next."""
    if config.seed is None:
        return None
    offset = worker_index * config.num_envs_per_env_runner + 1_000_000 * config.in_evaluation
    return int(config.seed + offset)
