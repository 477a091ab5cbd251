"""Models that read nested observations. Each loads its framework on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .q_modules import EntityDQNModule as EntityDQNModule
    from .q_modules import EntitySACModule as EntitySACModule
    from .rl_module import EntityRLModule as EntityRLModule
    from .tf_model import TFEntityModel as TFEntityModel
    from .tf_rpg import CustomTFRPGModel as CustomTFRPGModel
    from .torch_model import TorchEntityModel as TorchEntityModel
    from .torch_rpg import CustomTorchRPGModel as CustomTorchRPGModel

_HOMES = {
    "CustomTFRPGModel": "tf_rpg",
    "CustomTorchRPGModel": "torch_rpg",
    "EntityDQNModule": "q_modules",
    "EntitySACModule": "q_modules",
    "EntityRLModule": "rl_module",
    "TFEntityModel": "tf_model",
    "TorchEntityModel": "torch_model",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
