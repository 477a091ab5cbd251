"""Loads the slow libraries, once a command's experiment has said whether it needs TensorFlow."""

import atexit
import gc
import sys
from importlib import import_module


def load_libraries() -> None:
    """They make a million objects and no garbage, so no collection walks them."""
    atexit.register(_let_triton_be_collected)
    gc.disable()
    try:
        import_module("rllib_ext.rllib.trained")
        gc.freeze()
    finally:
        gc.enable()


def _let_triton_be_collected() -> None:
    """Training loads it through torch, and it would list each of its frozen objects as a leak."""
    if "triton" in sys.modules:
        gc.unfreeze()
