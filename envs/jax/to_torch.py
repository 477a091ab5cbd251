"""JAX environments for torch code. Gymnasium converts the arrays, through DLPack."""

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import jax
import numpy as np
import torch
from gymnasium import Wrapper
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers.jax_to_torch import jax_to_torch as _array_to_torch
from gymnasium.wrappers.jax_to_torch import torch_to_jax as _array_to_jax


def _convert(value: Any, function: Callable[[Any], Any]) -> Any:
    """Gymnasium's own walk fails on text, on keys that are no names, and on dataclasses."""
    if isinstance(value, Mapping):  # JAX would sort its keys.
        return type(value)({key: _convert(item, function) for key, item in value.items()})  # type: ignore[call-arg]
    if isinstance(value, np.ndarray | np.generic):
        return (
            function(np.array(value, order="C", copy=None)) if value.dtype.kind in "biuf" else value
        )
    if isinstance(value, jax.Array | torch.Tensor | Number):
        return function(value)
    parts, structure = jax.tree.flatten(value, is_leaf=lambda part: part is not value)
    if len(parts) == 1 and parts[0] is value:
        return value
    return jax.tree.unflatten(structure, [_convert(part, function) for part in parts])


def jax_to_torch(value: Any, device: Any = None) -> Any:
    """Every array and number within `value` as a tensor. On the same device, nothing is copied."""
    return _convert(value, lambda array: _array_to_torch(array).to(device))


def torch_to_jax(value: Any, device: Any = None) -> Any:
    def convert(array: Any) -> Any:
        array = array.detach().contiguous() if isinstance(array, torch.Tensor) else array
        return (
            _array_to_jax(array) if device is None else jax.device_put(_array_to_jax(array), device)
        )

    return _convert(value, convert)


class _Converting:
    env: Any
    device: Any

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return jax_to_torch(self.env.reset(seed=seed, options=torch_to_jax(options)), self.device)

    def render(self) -> Any:
        return jax.tree.map(
            lambda part: np.asarray(part) if isinstance(part, jax.Array) else part,
            self.env.render(),
        )


class JaxToTorch(_Converting, Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Takes torch actions, and gives torch observations on `device`. `env` may be a `VectorEnv`."""

    def __new__(cls, env: Any = None, device: Any = None) -> Any:
        return (
            _VectorJaxToTorch(env, device) if isinstance(env, VectorEnv) else super().__new__(cls)
        )

    def __init__(self, env: Any, device: Any = None) -> None:
        RecordConstructorArgs.__init__(self, device=device)
        Wrapper.__init__(self, env)
        self.device = device

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(torch_to_jax(action))
        observation, info = jax_to_torch((observation, info), self.device)
        return observation, float(reward), bool(terminated), bool(truncated), info


class _VectorJaxToTorch(_Converting, VectorWrapper):
    def __init__(self, env: Any, device: Any) -> None:
        VectorWrapper.__init__(self, env)
        self.device = device

    def step(self, actions: Any) -> Any:
        return jax_to_torch(self.env.step(torch_to_jax(actions)), self.device)
