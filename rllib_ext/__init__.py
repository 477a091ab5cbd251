"""Nested, variable-length observations for Ray RLlib."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import ObservationError as ObservationError
    from .inference.runner import ModelRunner as ModelRunner
    from .inference.tensors import TensorApplier as TensorApplier
    from .inference.tensors import TensorGenerator as TensorGenerator
    from .local_ray import start_local_ray as start_local_ray
    from .ragged import Columns as Columns
    from .ragged import Layout as Layout
    from .ragged import Select as Select
    from .ragged import register_space as register_space
    from .rllib.configure import configure as configure
    from .rllib.exporting import export as export
    from .rllib.registry import register as register
    from .rllib.trained import compute_actions as compute_actions
    from .rollout.heuristics import HeuristicPolicy as HeuristicPolicy

__version__ = "0.1.0"

# In a checkout, `models`, `envs` and `tune_configs` lie beside this package, not in it.
_checkout = Path(__file__).resolve().parent.parent
if (_checkout / "setup.cfg").is_file() and not (_checkout / "rllib_ext" / "models").is_dir():
    __path__.append(str(_checkout))

# Loaded on first use, since Ray and the frameworks take seconds to import.
_HOMES = {
    "Columns": "ragged",
    "HeuristicPolicy": "rollout.heuristics",
    "Layout": "ragged",
    "ModelRunner": "inference.runner",
    "ObservationError": "errors",
    "Select": "ragged",
    "TensorApplier": "inference.tensors",
    "TensorGenerator": "inference.tensors",
    "compute_actions": "rllib.trained",
    "configure": "rllib.configure",
    "export": "rllib.exporting",
    "register": "rllib.registry",
    "register_space": "ragged",
    "start_local_ray": "local_ray",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("envs", "models"):
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
