"""Loads the slow libraries, once a command's experiment has said whether it needs TensorFlow."""

import gc
from importlib import import_module


def load_libraries() -> None:
    """They make a million objects and no garbage, so no collection walks them, now or at exit."""
    gc.disable()
    try:
        import_module("rllib_ext.rllib.trained")
        gc.freeze()
    finally:
        gc.enable()
