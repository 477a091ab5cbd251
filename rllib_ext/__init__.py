"""Nested, variable-length observations for Ray RLlib."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rllib_ext.ragged import Chain as Chain
    from rllib_ext.ragged import Columns as Columns
    from rllib_ext.ragged import ForEach as ForEach
    from rllib_ext.ragged import Layout as Layout
    from rllib_ext.ragged import Select as Select
    from rllib_ext.ragged import register_space as register_space

    from .errors import ObservationError as ObservationError
    from .experiments.default_config import default_config as default_config
    from .experiments.evaluation import evaluate as evaluate
    from .experiments.tournament import tournament as tournament
    from .heuristic_policy import HeuristicPolicy as HeuristicPolicy
    from .inference.runner import ModelRunner as ModelRunner
    from .inference.tensors import TensorApplier as TensorApplier
    from .inference.tensors import TensorGenerator as TensorGenerator
    from .local_ray import start_local_ray as start_local_ray
    from .recording.recorder import Recorder as Recorder
    from .rllib.configure import configure as configure
    from .rllib.exporting import export as export
    from .rllib.registry import register as register
    from .rllib.trained import compute_actions as compute_actions

__version__ = "0.1.0"

_CHECKOUT = Path(__file__).resolve().parent.parent


class _CheckoutFinder:
    """In a checkout, three of the subpackages lie beside this package, not in it."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_beside = name in ("rllib_ext.envs", "rllib_ext.models", "rllib_ext.tune_configs")
        return PathFinder.find_spec(name, [str(_CHECKOUT)]) if is_beside else None


if (_CHECKOUT / "setup.cfg").is_file() and not (_CHECKOUT / "rllib_ext" / "models").is_dir():
    sys.meta_path.insert(0, _CheckoutFinder)

# Loaded on first use, since Ray and the frameworks take seconds to import.
_HOMES = {
    "Chain": "ragged",
    "Columns": "ragged",
    "ForEach": "ragged",
    "HeuristicPolicy": "heuristic_policy",
    "Layout": "ragged",
    "ModelRunner": "inference.runner",
    "ObservationError": "errors",
    "Recorder": "recording.recorder",
    "Select": "ragged",
    "TensorApplier": "inference.tensors",
    "TensorGenerator": "inference.tensors",
    "compute_actions": "rllib.trained",
    "configure": "rllib.configure",
    "default_config": "experiments.default_config",
    "evaluate": "experiments.evaluation",
    "export": "rllib.exporting",
    "register": "rllib.registry",
    "register_space": "ragged",
    "start_local_ray": "local_ray",
    "tournament": "experiments.tournament",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in (*_HOMES, "envs", "models"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    except ModuleNotFoundError as error:
        if (Path(__file__).parent / "rllib").is_dir():
            raise
        raise ModuleNotFoundError(
            f"rllib_ext.{name} needs the whole of rllib-ext, and only its runtime is installed."
        ) from error
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
