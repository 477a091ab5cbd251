"""Loads the slow libraries, once a command's experiment has said whether it needs TensorFlow."""

import atexit
import gc
import os
import sys
from importlib import import_module


def load_libraries() -> None:
    """They make a million objects and no garbage, so no collection walks them, now or at exit."""
    atexit.register(_mute_teardown)
    gc.disable()
    try:
        import_module("rllib_ext.rllib.trained")
        gc.freeze()
    finally:
        gc.enable()


def _mute_teardown() -> None:
    """Triton, which torch loads, would list each object that was never collected as a leak."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
