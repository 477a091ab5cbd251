import pytest
import tensorflow as tf


@pytest.fixture(autouse=True)
def eager():
    """RLlib turns eager mode off if it is the first to import TensorFlow."""
    tf.compat.v1.enable_eager_execution()
