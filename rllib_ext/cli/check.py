"""`rllib-ext check`"""

import argparse
import contextlib
import sys

from rllib_ext.experiments.evaluation import experiment_for

from .loading import load_libraries


def run(arguments: argparse.Namespace) -> int:
    experiment = experiment_for(arguments.env, arguments.set)

    load_libraries()
    from rllib_ext.experiments.inspection import inspect
    from rllib_ext.experiments.preflight import build_models, preflight

    with contextlib.redirect_stdout(sys.stderr):
        configs = preflight(experiment).configs
    by_env = {config.env: config for config in reversed(configs)}
    for env, config in reversed(by_env.items()):
        with contextlib.redirect_stdout(sys.stderr):
            lines, fault = inspect(config, arguments.steps)
        print("\n".join([f"Environment {env}"] * (len(by_env) > 1) + lines))
        if fault:
            raise fault
    with contextlib.redirect_stdout(sys.stderr):
        for config in configs:
            build_models(config)
    return 0
