"""RLlib's TensorFlow code needs Keras 2, which TensorFlow has not used by default since 2.16."""

import os
from importlib import import_module
from typing import Any

import tensorflow as tf


def legacy_keras(version: int = 2) -> Any:
    """Keras 2, with the names that this version of TensorFlow's API has for it."""
    try:
        return import_module(f"tf_keras.api._v{version}.keras")
    except ImportError as error:
        raise ImportError(
            "RLlib's TensorFlow models need Keras 2. Install the `tf` extra of rllib-ext, or "
            f"`pip install tf-keras~={'.'.join(tf.__version__.split('.')[:2])}.0`."
        ) from error


def use_legacy_keras() -> None:
    """Point `tf.keras` at `tf_keras`, in this process, even though TensorFlow is already loaded."""
    tf.keras, tf.compat.v1.keras = legacy_keras(2), legacy_keras(1)
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # For the parts that TensorFlow has not yet loaded.
