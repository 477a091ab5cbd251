"""Whether users' callbacks need to see every step."""

from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback

EPISODE_HOOKS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")


def overrides(callbacks: Any, *names: str) -> bool:
    """`callbacks` is an RLlibCallback, RLlib's container of several, or a list."""
    members = (
        callbacks if isinstance(callbacks, list) else getattr(callbacks, "_callback_list", None)
    )
    if members is not None:
        return any(overrides(member, *names) for member in members)
    return any(
        getattr(getattr(callbacks, name), "__func__", None) is not getattr(RLlibCallback, name)
        for name in names
    )
