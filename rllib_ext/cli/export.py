"""`rllib-ext export`"""

import argparse

from rllib_ext.errors import SettingError
from rllib_ext.experiments.experiment import prepare_for_run


def run(arguments: argparse.Namespace) -> int:
    if arguments.path and arguments.out:
        raise SettingError("Give FILE or --out, not both.")
    prepare_for_run(arguments.source)
    from rllib_ext.rllib.exporting import export

    path = export(
        arguments.source,
        arguments.path or arguments.out or "policy.onnx",
        policy_id=arguments.policy,
    )
    print(f"Wrote {path} ({path.stat().st_size:,} bytes), and checked it against the model.")
    return 0
