"""An environment's whole state, for a critic."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rllib_ext.errors import SettingError

STATE = "state"


def state_of(env: Any, own: Mapping[Any, Any], shared: Mapping[Any, Any]) -> Any:
    """From an agent's `own` info, from the infos that all have `shared`, or from `state()`."""
    for info in (own, shared, shared.get("__common__", {})):
        if STATE in info:
            return info[STATE]
    if not callable(method := getattr(getattr(env, "unwrapped", env), STATE, None)):
        raise SettingError(
            "critic='state' needs an environment with a method state(), or with info['state'] at "
            "every step. critic='team' needs neither."
        )
    return method()


def state_space_of(env: Any) -> Any:
    """The one that it declares, or else that of the array which is its first state."""
    if (space := getattr(getattr(env, "unwrapped", env), "state_space", None)) is not None:
        return space
    infos = env.reset()[1]
    own = next((info for info in infos.values() if isinstance(info, dict) and STATE in info), {})
    state = state_of(env, {} if STATE in infos else own, infos)
    if not isinstance(state, np.ndarray) or state.dtype.kind not in "biuf":
        raise SettingError("A state that is no array needs a `state_space` on its environment.")
    return Box(-np.inf, np.inf, state.shape, np.float64 if state.itemsize > 4 else np.float32)
