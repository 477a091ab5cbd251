"""Names for RLlib's registries."""

from functools import partial

from ray.rllib.models import ModelCatalog
from ray.rllib.utils.framework import try_import_tf
from ray.tune.registry import register_env

from rllib_ext import models
from rllib_ext.envs import BUNDLED

from .environments import make_env

MODELS = {
    "torch_entity": "TorchEntityModel",
    "torch_rpg": "CustomTorchRPGModel",
    "tf_entity": "TFEntityModel",
    "tf_rpg": "CustomTFRPGModel",
}


def register() -> None:
    """Register the ModelV2 classes, the `tf_` ones if TensorFlow is there, and environments."""
    for name, class_name in MODELS.items():
        if not name.startswith("tf_") or try_import_tf()[1]:
            ModelCatalog.register_custom_model(name, getattr(models, class_name))
    for name in BUNDLED:
        register_env(name, partial(make_env, name))
