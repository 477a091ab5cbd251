"""Many copies of a functional environment, in one compiled step."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rllib_ext.errors import SettingError

from ..foreign_spaces import array_space


@dataclass
class Functional:
    """One copy of an environment, as pure functions."""

    observation_space: Space[Any]
    action_space: Space[Any]
    #: key -> state, observation
    reset: Callable[..., tuple[Any, Any]]
    #: state, action, key -> state, observation, reward, terminated, truncated
    step: Callable[..., tuple[Any, ...]]
    max_steps: int | None = None

    def viewed(self, view: Callable[[Any], Any]) -> "Functional":
        """With `view(observation)` as its observation. Floats in that have no bounds."""

        def seen(result: tuple[Any, ...]) -> Any:
            return result[0], view(result[1]), *result[2:]

        shapes = jax.eval_shape(lambda: seen(self.reset(jax.random.PRNGKey(0)))[1])
        return Functional(
            space_of(shapes),
            self.action_space,
            lambda key: seen(self.reset(key)),
            lambda *arguments: seen(self.step(*arguments)),
            self.max_steps,
        )


def space_of(shapes: Any) -> Space[Any]:
    if isinstance(shapes, dict):
        return spaces.Dict({key: space_of(value) for key, value in shapes.items()})
    if isinstance(shapes, tuple):
        return spaces.Tuple(map(space_of, shapes))
    return array_space(shapes.shape, shapes.dtype)


class JaxVectorEnv(VectorEnv[Any, Any, Any]):
    """Takes and gives numpy arrays. Its `device` is "cpu" or "gpu"."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    #: Its first step takes seconds, and the others next to nothing, so it is not worth timing.
    is_compiled = True

    def __init__(self, env: Functional, num_envs: int, device: str = "cpu") -> None:
        self.functional, self.num_envs = env, num_envs
        self.single_observation_space, self.single_action_space = (
            env.observation_space,
            env.action_space,
        )
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)
        try:
            self.device = jax.devices(device)[0]
        except RuntimeError as error:
            raise SettingError(f"JAX has no device {device!r}: {error}") from None
        self._reset, self._step = jax.jit(self._reset_all), jax.jit(self._step_all)
        self._carry: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is None and self._carry is not None:
            key = self._carry[0]
        else:
            key = jax.device_put(
                jax.random.PRNGKey(secrets.randbits(31) if seed is None else seed), self.device
            )
        self._carry, observations = self._reset(key)
        return jax.tree.map(np.asarray, observations), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self._carry, (observations, results) = self._step(self._carry, actions)
        results = np.asarray(results)
        terminated, truncated = results[1:].astype(bool)
        return jax.tree.map(np.asarray, observations), results[0], terminated, truncated, {}

    def _reset_all(self, key: Any) -> tuple[Any, Any]:
        keys = jax.random.split(key, self.num_envs + 1)
        states, observations = _strongly_typed(jax.vmap(self.functional.reset)(keys[1:]))
        steps, over = jnp.zeros(self.num_envs, jnp.int32), jnp.zeros(self.num_envs, bool)
        return (keys[0], states, steps, over), observations

    def _step_all(self, carry: Any, actions: Any) -> tuple[Any, Any]:
        key, before, steps, over = carry
        keys = jax.random.split(key, self.num_envs + 2)
        states, observations, *results = jax.vmap(self.functional.step)(before, actions, keys[2:])
        states = like(states, before)
        stepped = _strongly_typed((states, observations))

        def with_resets() -> Any:
            (_, fresh, *_), seen = self._reset_all(keys[1])
            return jax.tree.map(choose, (fresh, seen), stepped)

        def choose(fresh: Any, own: Any) -> Any:
            return jnp.where(over.reshape(-1, *[1] * (own.ndim - 1)), fresh.astype(own.dtype), own)

        states, observations = jax.lax.cond(over.any(), with_resets, lambda: stepped)
        rewards, terminated, truncated = (result.reshape(self.num_envs) for result in results)
        steps = jnp.where(over, 0, steps + 1)
        if self.functional.max_steps:
            truncated = truncated | (steps >= self.functional.max_steps)
        terminated, truncated = (flags.astype(bool) & ~over for flags in (terminated, truncated))
        # In one array, since each costs a conversion, and from a GPU a wait.
        stacked = jnp.stack([jnp.where(over, 0.0, rewards), terminated, truncated])
        return (keys[0], states, steps, terminated | truncated), (observations, stacked)


def like(states: Any, before: Any) -> Any:
    """Were a type to change from one step to the next, the step would be compiled again."""
    return jax.tree.map(lambda new, old: new.astype(old.dtype).reshape(old.shape), states, before)


def _strongly_typed(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), tree)
