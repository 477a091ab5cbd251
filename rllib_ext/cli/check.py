"""`rllib-ext check`"""

import argparse
import contextlib
import sys

from .evaluate import experiment_for


def run(arguments: argparse.Namespace) -> int:
    experiment = experiment_for(arguments.env, arguments.set)

    # Only now, as the experiment decides whether Ray loads TensorFlow.
    from .building import first_config
    from .inspection import inspect

    with contextlib.redirect_stdout(sys.stderr):
        lines, fault = inspect(first_config(experiment), arguments.steps)
    print("\n".join(lines))
    if fault:
        raise fault
    return 0
