"""RLlib's TensorFlow code needs Keras 2, which TensorFlow has not used by default since 2.16."""

import os
from importlib import import_module

import tensorflow as tf


def use_legacy_keras() -> None:
    """Point `tf.keras` at `tf_keras`, in this process, even though TensorFlow is already loaded."""
    try:
        keras_v1, keras_v2 = (import_module(f"tf_keras.api._v{n}.keras") for n in (1, 2))
    except ImportError as error:
        raise ImportError(
            "RLlib's TensorFlow models need Keras 2. Install the `tf` extra of rllib-ext, or "
            f"`pip install tf-keras~={'.'.join(tf.__version__.split('.')[:2])}.0`."
        ) from error
    os.environ["TF_USE_LEGACY_KERAS"] = "1"  # For the parts that TensorFlow has not yet loaded.
    tf.keras, tf.compat.v1.keras = keras_v2, keras_v1
