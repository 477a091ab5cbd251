"""Makes a config's environments, and finds each policy's spaces."""

import inspect
import re
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

import gymnasium as gym
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.wrappers.atari_wrappers import is_atari
from ray.tune.registry import ENV_CREATOR, _global_registry

import rllib_ext.envs as bundled
from rllib_ext.envs.agents_vector import AgentsVectorEnv
from rllib_ext.errors import SettingError, SpaceError, suggestion
from rllib_ext.models.surroundings import Surroundings, with_surroundings
from rllib_ext.ragged import Layout
from rllib_ext.rollout.agents_vector import AgentsVectorGroup
from rllib_ext.rollout.groups import EnvGroup, EnvSettings
from rllib_ext.rollout.multi_agent import MultiAgentGroup
from rllib_ext.rollout.single_agent import GymGroup
from rllib_ext.rollout.states import state_space_of
from rllib_ext.rollout.vector import VectorGroup

from .heuristics import is_of_format_1, policy_specs, shared_options

Spaces = tuple[gym.Space[Any], gym.Space[Any]]
#: The attribute of a config that holds the user's function for who has won.
WINNER = "_rllib_ext_winner"
#: A mapping may be random, so each agent is asked this often which policies it meets.
_MAPPING_TRIES = 32
_CONFIG_NAME = re.compile(r"(^|_)(config|conf|cfg|ctx|context)_*$")


class EnvMaker:
    """RLlib takes an environment's class, but no function. A subclass stands for its `function`."""

    function: Callable[..., Any]

    def __new__(cls, context: EnvContext) -> Any:
        return make_env(cls, context)


def as_rllib_takes(env: Any) -> Any:
    if not callable(env) or inspect.isclass(env):
        return env
    return type(getattr(env, "__name__", "env"), (EnvMaker,), {"function": staticmethod(env)})


def env_factory(config: Any) -> Callable[[EnvContext], Any]:
    """Makes one environment. That may be a vector environment of all of a worker's copies."""
    mode = getattr(config.gym_env_vectorize_mode, "value", config.gym_env_vectorize_mode)
    wants_vector = mode == "vector_entry_point"

    def make(context: EnvContext) -> Any:
        env = make_env(config.env, context, config.num_envs_per_env_runner, wants_vector)
        if wants_vector and not is_batched(env):
            raise SettingError("gym_env_vectorize_mode='vector_entry_point' needs a VectorEnv.")
        if not isinstance(env, gym.Env | gym.vector.VectorEnv) and not _acts_as_env(env):
            raise SettingError(
                f"The environment is a {type(env).__name__}. rllib_ext takes Gymnasium's, RLlib's "
                "MultiAgentEnv, PettingZoo's, gymnax's and Jumanji's, and other suites' by name."
            )
        if not config.enable_env_runner_and_connector_v2:
            _refuse_raw_atari(env, config)
        return env

    return make


def _acts_as_env(env: Any) -> bool:
    spaces = (getattr(env, name, None) for name in ("observation_space", "action_space"))
    return all(isinstance(space, gym.Space) for space in spaces) and hasattr(env, "step")


def _refuse_raw_atari(env: Any, config: Any) -> None:
    """RLlib's own ModelV2 sampler would shrink and stack the frames, unasked."""
    is_raw = getattr(getattr(env, "observation_space", None), "shape", None) == (210, 160, 3)
    asks = config.preprocessor_pref == "deepmind" and config.env_runner_cls is not None
    if is_raw and asks and is_atari(env) and not is_of_format_1(config):
        raise SettingError(
            "rllib_ext cannot honour preprocessor_pref='deepmind', nor Atari's 'dim', 'framestack' "
            "and 'grayscale'. Wrap the environment in Gymnasium's AtariPreprocessing and "
            "FrameStackObservation, or set preprocessor_pref=None to learn from raw frames."
        )


def make_env(spec: Any, context: EnvContext, copies: int = 1, wants_vector: bool = False) -> Any:
    """From a registered name, a Gymnasium id, `module:name`, a class or a function."""
    if spec is None:
        raise SettingError("No environment is set. Call config.environment(...).")
    if inspect.isclass(spec) and issubclass(spec, EnvMaker):
        spec = spec.function
    if isinstance(spec, str):
        if spec.startswith(bundled.SUITES):
            return bundled.make_batched(spec, context, copies)
        if spec in bundled.BUNDLED:
            spec = getattr(bundled, bundled.BUNDLED[spec][wants_vector])
        elif _global_registry.contains(ENV_CREATOR, spec):
            spec = _global_registry.get(ENV_CREATOR, spec)
        elif spec not in gym.registry and (zoo_factory := bundled.pettingzoo_factory(spec)):
            spec = zoo_factory
        elif (":" in spec or "." in spec) and spec not in gym.registry:
            spec = _imported(spec) or spec
    if not isinstance(spec, str) and not callable(spec):
        raise SettingError(
            f"The environment is an instance of {type(spec).__name__}. Give its class, a function "
            "that makes one, or a name."
        )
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
    entry_point = str(getattr(gym.registry.get(name), "entry_point", ""))
    if entry_point.startswith(("gymnasium.envs.phys2d", "gymnasium.envs.tabular")):
        bundled.keep_jax_on_cpu()
    try:
        if wants_vector:
            return gym.make_vec(name, copies, "vector_entry_point", **context)
        # Every step is checked anyway.
        return gym.make(name, disable_env_checker=True, **context)
    except (gym.error.Error, ModuleNotFoundError) as error:
        hint = suggestion(name, gym.registry) if isinstance(error, gym.error.NameNotFound) else ""
        raise SettingError(f"Cannot make the environment {name!r}: {error} {hint}") from error
    except TypeError as error:
        if not context:
            raise
        raise SettingError(f"env_config does not fit {name!r}: {error}") from error


def _call(factory: Any, context: EnvContext, copies: int, is_vector: bool) -> Any:
    """RLlib's environments take one config, and Gymnasium's and PettingZoo's take keywords."""
    signature = inspect.signature(factory)
    parameters = list(signature.parameters.values())
    first = parameters[0] if parameters else None
    if first and _takes_whole_config(first, parameters, context):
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
            f"env_config does not fit {getattr(factory, '__name__', factory)}{signature}: {error}"
        ) from None
    return factory(**keywords)


def _takes_whole_config(
    first: inspect.Parameter, all_: list[inspect.Parameter], context: EnvContext
) -> bool:
    """RLlib passes `env_config` as the first argument, whatever that is called."""
    if first.kind in (first.VAR_KEYWORD, first.KEYWORD_ONLY) or first.name == "num_envs":
        return False
    if not first.name.strip("_") or _CONFIG_NAME.search(first.name):
        return True
    named = {own.name for own in all_ if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)}
    if first.name in context or first.kind == first.VAR_POSITIONAL:
        return first.kind == first.VAR_POSITIONAL and all_[-1] is first
    if first.default is first.empty:
        return True
    could_be_config = first.default is None or isinstance(first.default, Mapping)
    is_gymnasiums = first.name == "render_mode"
    return could_be_config and not is_gymnasiums and bool(context) and not named & set(context)


def make_group(
    first: Any, make: Callable[[int], Any], config: Any, is_remote: bool = False
) -> EnvGroup:
    """All of a worker's environments, given the first. `make` takes an index."""
    # Where RLlib would restart the whole worker, a new environment does as well, a minute sooner.
    restarts = config.restart_failed_sub_environments or (
        is_remote and config.restart_failed_env_runners
    )
    restart = make if restarts else None
    # Each as RLlib's sampler of that stack has it. RLModule clips later, and reports raw returns.
    new_stack = config.enable_env_runner_and_connector_v2
    settings = EnvSettings(
        None if new_stack else config.clip_rewards, restart, ends_with_last_agent=new_stack
    )
    options = shared_options(config)
    settings.team_reward = options.team_reward
    settings.fallen_discount = config.gamma if options.critic == "team" else None
    copies = config.num_envs_per_env_runner
    if config.is_multi_agent and not is_multi_agent(first):
        raise SettingError("The config has several policies, but the environment has one agent.")
    settings.winner = getattr(config, WINNER, None)
    if isinstance(first, AgentsVectorEnv):
        return AgentsVectorGroup(first, settings)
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


def possible_agents(env: Any) -> list[Any]:
    """All that the environment tells of beforehand. Empty for one of a single agent."""
    if not is_multi_agent(env):
        return []
    env = env.unwrapped
    agents = env.possible_agents or env.agents or env.observation_spaces
    agents = agents or sorted(getattr(env, "_agent_ids", ()), key=str)
    keys = [
        list(s) for s in (env.observation_space, env.action_space) if isinstance(s, gym.spaces.Dict)
    ]
    # RLlib's former format has a `Dict` of each kind of space, by agent.
    is_by_agent = len(keys) == 2 and set(keys[0]) == set(keys[1])
    return list(agents or (keys[0] if is_by_agent else ()))


def policy_spaces(env: Any, config: Any, policy_for: Callable[[Any], str]) -> dict[str, Spaces]:
    """The raw observation and action space of each policy."""
    if is_multi_agent(env):
        tries = range(_MAPPING_TRIES)
        candidates = getattr(config.policy_mapping_fn, "candidates", None)
        found = _spaces_by_mapping(
            env.unwrapped, candidates or (lambda agent: {policy_for(agent) for _ in tries})
        )
    else:
        prefix = "single_" if isinstance(env, gym.vector.VectorEnv) else ""
        spaces = (getattr(env, f"{prefix}observation_space"), getattr(env, f"{prefix}action_space"))
        found = {None: spaces}
    result, surroundings = {}, _surroundings(env, config)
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
        result[policy_id] = (with_surroundings(observations, surroundings), actions)
    return result


def _surroundings(env: Any, config: Any) -> Surroundings:
    options, agents = shared_options(config), possible_agents(env)
    if options.critic == "state" and is_batched(env):
        raise SettingError(
            "critic='state' cannot read a batched environment. Put the state in the observation "
            "and name it in 'critic_only', or set critic='team'."
        )
    wishes = {
        "critic='team'": options.critic == "team",
        "team_reward": options.team_reward,
        "agent_id": options.agent_id,
    }
    for name in filter(wishes.get, wishes) if not is_multi_agent(env) else ():
        raise SettingError(f"The option {name} needs an environment of several agents.")
    if options.agent_id and not agents:
        raise SettingError("The option agent_id needs the environment's possible_agents.")
    state = Layout(state_space_of(env)).schema() if options.critic == "state" else None
    return Surroundings(state, tuple(map(str, agents)) * options.agent_id)


def is_batched(env: Any) -> bool:
    return isinstance(env, gym.vector.VectorEnv | AgentsVectorEnv)


def _spaces_by_mapping(env: Any, policies_of: Callable[[Any], Any]) -> dict[str | None, Spaces]:
    """By policy, or under None if all agents have the same."""
    each = {
        a: (env.get_observation_space(a), env.get_action_space(a)) for a in possible_agents(env)
    }
    each = each or {None: (env.observation_space, env.action_space)}
    # By their text, as `Repeated` has no equality.
    if len(set(map(repr, each.values()))) == 1:
        return {None: next(iter(each.values()))}
    found: dict[str | None, Spaces] = {}
    for agent_id, spaces in each.items():
        for policy_id in policies_of(agent_id):
            if repr(found.setdefault(policy_id, spaces)) != repr(spaces):
                raise SpaceError(
                    f"The agent {agent_id!r} has other spaces than the rest of the policy "
                    f"{policy_id!r}: {spaces}, against {found[policy_id]}. Give each kind of agent "
                    "a policy, by policy_mapping_fn, or in self-play by naming the sides."
                )
    return found


def spaces_by_agent(env: Any) -> dict[Any, str]:
    """As text, since `Repeated` has no equality. Under None if the agents are not known."""
    if agents := possible_agents(env):
        own = env.unwrapped
        found = {a: (own.get_observation_space(a), own.get_action_space(a)) for a in agents}
        if isinstance(env, AgentsVectorEnv):  # Its arrays have a column for each.
            return {None: repr(found)}
        return {agent: repr(spaces) for agent, spaces in found.items()}
    return {None: repr((env.observation_space, env.action_space))}


def require_same_spaces(
    before: Mapping[Any, str], after: Mapping[Any, str], env_config: Mapping[str, Any]
) -> None:
    for agent in before.keys() & after.keys():
        if before[agent] != after[agent]:
            raise SpaceError(
                f"curriculum: every stage must have the same spaces, but env_config={env_config} "
                f"has {after[agent]}, and another stage {before[agent]}. Declare spaces that hold "
                "all stages, or train them one after another with init_from."
            )


def first_seed(config: Any, worker_index: int) -> int | None:
    """The seed of a worker's first environment. Each further one has the next."""
    if config.seed is None:
        return None
    offset = worker_index * config.num_envs_per_env_runner + 1_000_000 * config.in_evaluation
    return int(config.seed + offset)
