"""JaxMARL's and pgx's games of several agents, with all copies in one compiled step."""

import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from ray import cloudpickle

from rllib_ext.errors import SettingError, suggestion

from ..agents_vector import AgentsVectorEnv, Turn
from ..foreign_spaces import gymnasium_space
from .vector import like, space_of


@dataclass(eq=False)
class Game:
    """One copy, as pure functions. Agents are in the order of the spaces' keys."""

    observation_spaces: dict[str, Any]
    action_spaces: dict[str, Any]
    #: key -> state
    reset: Callable[..., Any]
    #: state, each agent's action, key -> state, each agent's reward, terminated, truncated
    step: Callable[..., tuple[Any, ...]]
    #: state -> each agent's observation, whether each is asked for an action
    show: Callable[..., tuple[Any, Any]]
    takes_turns: bool = False


class JaxAgentsEnv(AgentsVectorEnv):
    is_compiled = True

    def __init__(self, game: Game, num_envs: int, device: str = "cpu") -> None:
        super().__init__(game.observation_spaces, game.action_spaces, num_envs)
        self.game, self.device = game, jax.devices(device)[0]
        self.agents_at_once = 1 if game.takes_turns else len(self.agents)
        self._key: Any = None
        self.states: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Turn, dict[str, Any]]:
        if seed is not None or self._key is None:
            key = jax.random.PRNGKey(secrets.randbits(31) if seed is None else seed)
            self._key = jax.device_put(key, self.device)
        if self.states is None:
            shapes = jax.eval_shape(
                jax.vmap(self.game.reset), jax.random.split(self._key, self.num_envs)
            )
            self.states = jax.tree.map(
                lambda own: jnp.zeros(own.shape, own.dtype, device=self.device), shapes
            )
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        self._key, self.states, shown = _reset_some(self.game, self._key, self.states, mask)
        return Turn(*jax.tree.map(np.asarray, shown)), {}

    def step(self, actions: list[Any]) -> tuple[Turn, np.ndarray, np.ndarray, np.ndarray, Any]:
        self._key, self.states, results = _step_all(self.game, self._key, self.states, actions)
        shown, rewards, terminated, truncated = jax.tree.map(np.asarray, results)
        return Turn(*shown), rewards, terminated, truncated, {}


@partial(jax.jit, static_argnums=0)
def _reset_some(game: Game, key: Any, states: Any, mask: Any) -> tuple[Any, ...]:
    def chosen(fresh: Any, old: Any) -> Any:
        return jnp.where(mask.reshape(-1, *[1] * (old.ndim - 1)), fresh, old)

    keys = jax.random.split(key, len(mask) + 1)
    states = jax.tree.map(chosen, jax.vmap(game.reset)(keys[1:]), states)
    return keys[0], states, jax.vmap(game.show)(states)


@partial(jax.jit, static_argnums=0)
def _step_all(game: Game, key: Any, before: Any, actions: Any) -> tuple[Any, ...]:
    keys = jax.random.split(key, len(actions[0]) + 1)
    states, *results = jax.vmap(game.step)(before, actions, keys[1:])
    return keys[0], like(states, before), (jax.vmap(game.show)(states), *results)


def make(name: str, config: Mapping[str, Any], num_envs: int) -> JaxAgentsEnv:
    """From `jaxmarl:ID` or `pgx:ID`. `config` may hold `device` beside the suite's own."""
    settings = dict(config)
    device = settings.pop("device", "cpu")
    return JaxAgentsEnv(_game(name, cloudpickle.dumps(settings)), num_envs, device)


@lru_cache(8)
def _game(name: str, settings: bytes) -> Game:
    """The same object for the same game, so that each evaluation does not compile it again."""
    suite_name, _, env_id = name.partition(":")
    suite = import_module(suite_name)
    known = suite.available_envs() if suite_name == "pgx" else suite.registered_envs
    if env_id not in known:
        raise SettingError(f"{suite_name} has no game {env_id!r}. {suggestion(env_id, known)}")
    try:
        env = suite.make(env_id, **cloudpickle.loads(settings))
    except TypeError as error:
        raise SettingError(f"env_config does not fit {name}: {error}") from error
    return (_from_pgx if suite_name == "pgx" else _from_jaxmarl)(env)


def _from_pgx(env: Any) -> Game:
    """pgx draws who begins. Here `player_0` always does, so that each agent is one seat."""
    seats = jnp.arange(count := env.num_players)

    def reset(key: Any) -> Any:
        return (state := env.init(key)), state.current_player

    def to_move(state: Any, first: Any) -> Any:
        return (state.current_player - first) % count

    def step(both: Any, actions: Any, key: Any) -> tuple[Any, ...]:
        state, first = env.step(both[0], jnp.stack(actions)[to_move(*both)], key), both[1]
        return (
            (state, first),
            state.rewards[(seats + first) % count],
            state.terminated,
            state.truncated,
        )

    def show(both: Any) -> tuple[Any, Any]:
        # Only who is to move gets it, and everyone once the game is over.
        seen = {"observation": both[0].observation, "action_mask": both[0].legal_action_mask}
        return [seen] * count, seats == to_move(*both)

    shapes = jax.eval_shape(lambda: show(reset(jax.random.PRNGKey(0))))[0][0]
    space: Any = space_of(shapes)
    if len(board := shapes["observation"].shape) == 3 and shapes["observation"].dtype == bool:
        space["observation"] = spaces.Box(0, 1, board, np.uint8)  # So that it is read as an image.
    names = [f"player_{seat}" for seat in range(count)]
    actions: dict[str, Any] = dict.fromkeys(names, spaces.Discrete(env.num_actions))
    return Game(dict.fromkeys(names, space), actions, reset, step, show, takes_turns=True)


def _from_jaxmarl(env: Any) -> Game:
    """An agent that is done goes on being asked until all are, as the suite expects."""
    names = list(env.agents)

    def step(both: Any, actions: Any, key: Any) -> tuple[Any, ...]:
        # Not `env.step`, which would reset as well.
        seen, state, rewards, dones, _ = env.step_env(
            key, both[1], dict(zip(names, actions, strict=True))
        )
        paid = jnp.stack([jnp.reshape(rewards[name], ()) for name in names])
        return (seen, state), paid, dones["__all__"], False

    def show(both: Any) -> tuple[Any, Any]:
        observations = [both[0][name] for name in names]
        with suppress(NotImplementedError):
            masks = env.get_avail_actions(both[1])
            pairs = zip(names, observations, strict=True)
            observations = [
                {"observation": own, "action_mask": masks[name] > 0} for name, own in pairs
            ]
        return observations, jnp.ones(len(names), bool)

    # Several of its games declare other shapes than they give.
    shapes = jax.eval_shape(lambda: show(env.reset(jax.random.PRNGKey(0))))[0]
    observations = dict(zip(names, map(space_of, shapes), strict=True))
    actions = {name: gymnasium_space(env.action_space(name)) for name in names}
    return Game(observations, actions, env.reset, step, show)
