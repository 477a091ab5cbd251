"""Bundled environments, and adapters for other kinds. Each loads its libraries on first use."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import gymnasium as gym

from rllib_ext.errors import SettingError

_HOMES = {
    "BatchedRPG": "rpg.batched",
    "JaxToTorch": "jax.to_torch",
    "JaxVectorEnv": "jax.vector",
    "ParallelAdapter": "pettingzoo",
    "RPG": "rpg.single",
    "SquadRPG": "rpg.squad",
    "TeamRPG": "rpg.teams",
    "TurnBasedAdapter": "pettingzoo",
    "jax_to_torch": "jax.to_torch",
    "rpg_heuristic": "rpg.heuristic",
    "squad_commander": "rpg.squad",
    "team_of": "rpg.teams",
    "torch_to_jax": "jax.to_torch",
}
__all__ = list(_HOMES)

#: The bundled environments by name: the class of one copy, and of a batch of copies.
BUNDLED = {
    "RPG-v0": ("RPG", "BatchedRPG"),
    "SquadRPG-v0": ("SquadRPG", "SquadRPG"),
    "TeamRPG-v0": ("TeamRPG", "TeamRPG"),
}
#: By the prefix of a batched suite's names, the module that makes its environments.
_SUITES = {
    "gymnax:": "jax.suites",
    "jumanji:": "jax.suites",
    "jaxmarl:": "jax.agents",
    "pgx:": "jax.agents",
    "vmas:": "vmas",
}
SUITES = tuple(_SUITES)

if "RPG-v0" not in gym.registry:
    gym.register("RPG-v0", f"{__name__}:RPG", vector_entry_point=f"{__name__}:BatchedRPG")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def keep_jax_on_cpu() -> None:
    """JAX takes memory even of a GPU that it does not use. RLlib may have imported it already."""
    if find_spec("jax") and not (config := import_module("jax").config).jax_platforms:
        config.update("jax_platforms", "cpu")


def pettingzoo_factory(name: str) -> Callable[..., Any] | None:
    """For an id in PettingZoo's registry, as in `[pettingzoo:]classic/tictactoe-v3`."""
    env_id = name.removeprefix("pettingzoo:")
    if not ("pettingzoo" in sys.modules or ("/" in env_id and find_spec("pettingzoo"))):
        return None
    zoo = import_module("pettingzoo")
    for kind in ("parallel", "aec"):
        if env_id in getattr(zoo, f"{kind}_registry", ()):

            def make(**settings: Any) -> Any:
                return zoo.make(kind, env_id, **settings)  # noqa: B023

            return make
    return None


def make_batched(name: str, config: Mapping[str, Any], copies: int) -> Any:
    """From a name that starts with one of `SUITES`."""
    suite = name.partition(":")[0]
    if not find_spec(suite):
        raise SettingError(f"{name} needs a package that is missing: pip install {suite}")
    if suite != "vmas" and config.get("device", "cpu") == "cpu":
        keep_jax_on_cpu()
    try:
        adapter = import_module(f"{__name__}.{_SUITES[f'{suite}:']}")
    except ModuleNotFoundError as error:
        raise SettingError(str(error)) from error
    return adapter.make(name, config, copies)


def adapt(env: Any, copies: int) -> Any:
    """`env` as a Gymnasium environment, a `VectorEnv` or a `MultiAgentEnv`."""
    if zoo := sys.modules.get("pettingzoo"):
        if isinstance(env, zoo.ParallelEnv):
            return __getattr__("ParallelAdapter")(env)
        if isinstance(env, zoo.AECEnv):
            return __getattr__("TurnBasedAdapter")(env)
    if (tuples := import_module(f"{__name__}.tuples")).has_agent_tuples(env):
        return tuples.TupleAdapter(env)
    for module, name, convert in (
        ("jumanji", "Environment", "from_jumanji"),
        ("gymnax.environments.environment", "Environment", "from_gymnax"),
        ("gymnasium.envs.functional_jax_env", "FunctionalJaxEnv", "from_gymnasium"),
    ):
        core = env.unwrapped if convert == "from_gymnasium" and isinstance(env, gym.Env) else env
        if module in sys.modules and isinstance(core, getattr(sys.modules[module], name)):
            functional = getattr(import_module(f"{__name__}.jax.suites"), convert)(env)
            return __getattr__("JaxVectorEnv")(functional, copies) if functional else env
    return env
