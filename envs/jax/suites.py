"""Gymnasium's functional environments, gymnax's and Jumanji's, each as a `Functional`."""

from collections.abc import Mapping
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import jax
import numpy as np
from gymnasium import Space, Wrapper, spaces
from gymnasium.envs.functional_jax_env import FunctionalJaxEnv

from rllib_ext.errors import SettingError, SpaceError, suggestion

from ..foreign_spaces import array_space, gymnasium_space
from .vector import Functional, JaxVectorEnv

#: They only check or convert, which the compiled step does its own way.
_PASSIVE_WRAPPERS = ("JaxToNumpy", "JaxToTorch", "OrderEnforcing", "PassiveEnvChecker")


def make(name: str, config: Mapping[str, Any], num_envs: int) -> JaxVectorEnv:
    """From `jumanji:ID` or `gymnax:ID`.

    `config` may hold `device` and `view` beside the suite's own.
    """
    suite_name, _, env_id = name.partition(":")
    settings = dict(config)
    device, view = settings.pop("device", "cpu"), settings.pop("view", None)
    suite = import_module(suite_name)
    known = suite.registered_environments() if suite_name == "jumanji" else suite.registered_envs
    if env_id not in known:
        raise SettingError(
            f"{suite_name} has no environment {env_id!r}. {suggestion(env_id, known)}"
        )
    try:
        env = (_make_jumanji if suite_name == "jumanji" else _make_gymnax)(suite, env_id, settings)
    except TypeError as error:
        raise SettingError(f"env_config does not fit {name}: {error}") from error
    if view:
        env = env.viewed(resolve_name(view) if isinstance(view, str) else view)
    return JaxVectorEnv(env, num_envs, device)


def from_gymnasium(env: Any) -> Functional | None:
    """From a `FunctionalJaxEnv`. None if wrappers or a subclass do more than its functions."""
    limits = []
    while isinstance(env, Wrapper):
        if type(env).__name__ == "TimeLimit":
            limits.append(env._max_episode_steps)  # type: ignore[attr-defined]
        elif type(env).__name__ not in _PASSIVE_WRAPPERS:
            return None
        env = env.env
    if (type(env).step, type(env).reset) != (FunctionalJaxEnv.step, FunctionalJaxEnv.reset):
        return None
    functions = env.func_env

    def reset(key: Any) -> tuple[Any, Any]:
        state = functions.initial(key)
        return state, functions.observation(state, key)

    def step(state: Any, action: Any, key: Any) -> tuple[Any, ...]:
        after = functions.transition(state, action, key)
        reward = functions.reward(state, action, after, key)
        return (
            after,
            functions.observation(after, key),
            reward,
            functions.terminal(after, key),
            False,
        )

    limit = min(limits, default=None)
    return Functional(functions.observation_space, functions.action_space, reset, step, limit)


def _make_gymnax(suite: Any, env_id: str, settings: dict[str, Any]) -> Functional:
    changes = settings.pop("params", {})
    env, params = suite.make(env_id, **settings)
    return from_gymnax(env, params.replace(**changes))


def from_gymnax(env: Any, params: Any = None) -> Functional:
    if not hasattr(env, "is_truncated"):
        raise SettingError("This gymnax cannot tell a time limit from an end. Install gymnax>=1.0.")
    params = env.default_params if params is None else params

    def step(state: Any, action: Any, key: Any) -> tuple[Any, ...]:
        # Not `env.step`, which would reset as well.
        observation, state, reward, terminated, _ = env.step_env(key, state, action, params)
        return state, observation, reward, terminated, env.is_truncated(state, params)

    observations, actions = map(
        gymnasium_space, (env.observation_space(params), env.action_space(params))
    )
    return Functional(observations, actions, lambda key: env.reset_env(key, params)[::-1], step)


def _make_jumanji(suite: Any, env_id: str, settings: dict[str, Any]) -> Functional:
    if isinstance(settings.get("generator"), dict):
        settings["generator"] = type(suite.make(env_id).generator)(**settings["generator"])
    return from_jumanji(suite.make(env_id, **settings))


def from_jumanji(env: Any) -> Functional:
    if env.reward_spec.shape:
        raise SpaceError(f"{type(env).__name__} has several agents. Jumanji runs here with one.")
    spec = env.observation_spec

    def reset(key: Any) -> tuple[Any, Any]:
        state, timestep = env.reset(key)
        return state, _as_dicts(spec, timestep.observation)

    def step(state: Any, action: Any, key: Any) -> tuple[Any, ...]:
        state, timestep = env.step(state, action)
        last, goes_on = timestep.last(), timestep.discount > 0
        observation = _as_dicts(spec, timestep.observation)
        if isinstance(observation, dict) and "action_mask" in observation:
            # With no legal move, as for a snake that is boxed in, any move ends the episode.
            observation["action_mask"] |= ~last & ~observation["action_mask"].any()
        return (
            state,
            observation,
            timestep.reward,
            last & ~goes_on,
            last & goes_on,
        )

    return Functional(
        _jumanji_space(spec, margin=1), _jumanji_space(env.action_spec, margin=0), reset, step
    )


def _as_dicts(spec: Any, value: Any) -> Any:
    if hasattr(spec, "shape"):
        return value
    return {name: _as_dicts(inner, getattr(value, name)) for name, inner in spec._specs.items()}


def _jumanji_space(spec: Any, margin: int) -> Space[Any]:
    """Observations need a `margin`: they say "none yet" with -1, and count one past their specs."""
    if not hasattr(spec, "shape"):
        return spaces.Dict(
            {name: _jumanji_space(inner, margin) for name, inner in spec._specs.items()}
        )
    if hasattr(spec, "num_values"):
        counts, start = np.asarray(spec.num_values) + 2 * margin, -margin
        if counts.ndim:
            return spaces.MultiDiscrete(counts, start=np.full_like(counts, start))
        return spaces.Discrete(int(counts), start=start)
    dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
    return array_space(
        spec.shape, dtype, getattr(spec, "minimum", None), getattr(spec, "maximum", None)
    )
