"""Models that read nested observations. Each loads its framework on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .backends.tf_encoder import TFActionHead as TFActionHead
    from .backends.tf_encoder import TFEntityEncoder as TFEntityEncoder
    from .backends.torch_encoder import ActionHead as ActionHead
    from .backends.torch_encoder import EntityEncoder as EntityEncoder
    from .q_modules import EntityDQNModule as EntityDQNModule
    from .q_modules import EntitySACModule as EntitySACModule
    from .rl_module import EntityRLModule as EntityRLModule
    from .tf_model import TFEntityModel as TFEntityModel
    from .tf_rpg import CustomTFRPGModel as CustomTFRPGModel
    from .torch_model import TorchEntityModel as TorchEntityModel
    from .torch_rpg import CustomTorchRPGModel as CustomTorchRPGModel

_HOMES = {
    "ActionHead": "backends.torch_encoder",
    "EntityEncoder": "backends.torch_encoder",
    "TFActionHead": "backends.tf_encoder",
    "TFEntityEncoder": "backends.tf_encoder",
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
