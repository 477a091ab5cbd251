"""Bundled environments, and adapters for other kinds. Each loads its libraries on first use."""

import sys
from importlib import import_module
from typing import Any

import gymnasium as gym

_HOMES = {
    "BatchedRPG": "rpg.batched",
    "ParallelAdapter": "pettingzoo",
    "RPG": "rpg.single",
    "TeamRPG": "rpg.teams",
    "TurnBasedAdapter": "pettingzoo",
    "rpg_heuristic": "rpg.heuristic",
    "team_of": "rpg.teams",
}
__all__ = list(_HOMES)

#: The bundled environments by name: the class of one copy, and of a batch of copies.
BUNDLED = {"RPG-v0": ("RPG", "BatchedRPG"), "TeamRPG-v0": ("TeamRPG", "TeamRPG")}

if "RPG-v0" not in gym.registry:
    gym.register("RPG-v0", f"{__name__}:RPG", vector_entry_point=f"{__name__}:BatchedRPG")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def adapt(env: Any) -> Any:
    """`env` as a Gymnasium environment, a `VectorEnv` or a `MultiAgentEnv`."""
    if zoo := sys.modules.get("pettingzoo"):
        if isinstance(env, zoo.ParallelEnv):
            return __getattr__("ParallelAdapter")(env)
        if isinstance(env, zoo.AECEnv):
            return __getattr__("TurnBasedAdapter")(env)
    return env
