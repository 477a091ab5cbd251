"""Names for RLlib's registries."""

from functools import cache, partial
from typing import Any

from ray.rllib.models import ModelCatalog
from ray.rllib.utils.framework import try_import_tf
from ray.tune.registry import register_env

from rllib_ext import models
from rllib_ext.envs import BUNDLED
from rllib_ext.models.modelv2 import EntityModelV2
from rllib_ext.models.stock_sampler import CheckedObservations

from .environments import make_env

MODELS = {
    "torch_entity": "TorchEntityModel",
    "torch_rpg": "CustomTorchRPGModel",
    "tf_entity": "TFEntityModel",
    "tf_rpg": "CustomTFRPGModel",
}


def register() -> None:
    """Register the bundled models and environments with RLlib, for use without `configure`.

    The models are `torch_entity` and `torch_rpg`, and with TensorFlow `tf_entity` and `tf_rpg`.
    The environments are `RPG-v0`, `SquadRPG-v0` and `TeamRPG-v0`.

    Example:
        >>> from ray.rllib.algorithms.ppo import PPOConfig
        >>> register()
        >>> config = PPOConfig().api_stack(False, False).environment("RPG-v0")
        >>> config = config.training(model={"custom_model": "torch_rpg"})
    """
    for name, class_name in MODELS.items():
        if not name.startswith("tf_") or try_import_tf()[1]:
            ModelCatalog.register_custom_model(name, _checked(getattr(models, class_name)))
    for name in BUNDLED:
        register_env(name, partial(make_env, name))


@cache
def _checked(model: type) -> type:
    """By its name, a bundled model may be used without `configure`."""
    if issubclass(model, CheckedObservations):
        return model
    return type(model.__name__, (CheckedObservations, model), {})


def is_own_model(custom_model: Any) -> bool:
    """Whether `custom_model` names any model but an entity model."""
    if isinstance(custom_model, type):
        return not issubclass(custom_model, EntityModelV2)
    return bool(custom_model) and custom_model not in ("torch_entity", "tf_entity")


def entity_class(custom_model: Any, framework: str) -> type:
    """The entity model that `custom_model` names, or that of `framework` if it names none."""
    if isinstance(custom_model, type):
        return custom_model
    name = custom_model or ("torch_entity" if framework == "torch" else "tf_entity")
    found: type = getattr(models, MODELS[name])
    return found
