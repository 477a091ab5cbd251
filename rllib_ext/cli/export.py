"""`rllib-ext export`"""

import argparse

from rllib_ext.errors import SettingError
from rllib_ext.experiments.experiment import prepare_for_run


def run(arguments: argparse.Namespace) -> int:
    if arguments.path and arguments.out:
        raise SettingError("Give FILE or --out, not both.")
    max_lengths = _max_lengths(arguments.max_length)
    prepare_for_run(arguments.source)
    from rllib_ext.inference.exported import FORBIDDEN_INPUT, ExportedPolicy
    from rllib_ext.rllib.exporting import export

    path = export(
        arguments.source,
        arguments.path or arguments.out or "policy.onnx",
        policy_id=arguments.policy,
        format=arguments.format,
        max_lengths=max_lengths,
        mask_input=arguments.mask_input,
    )
    print(f"Wrote {path} ({path.stat().st_size:,} bytes), and checked it against the model.")
    if arguments.format == "unity":
        print(f"{path}.md says how to set up the agent, and {path}.json has sample cases.")
        return 0
    print(f"{path}.json has its schema and sample cases, for other languages.")
    policy = ExportedPolicy.load(path)
    is_masked = policy.choices.mask_path or FORBIDDEN_INPUT in policy.shapes
    if policy.action_layout.has_choices and not is_masked:
        print("If the environment gives masks in its info, those languages need --mask-input.")
    return 0


def _max_lengths(given: list[str]) -> int | dict[str, int] | None:
    lengths = {}
    for text in given:
        name, equals, number = text.rpartition("=")
        if not number.isdecimal() or not (equals or len(given) == 1):
            raise SettingError(
                f"--max-length takes one number for all lists, or LIST=N for each, not {text!r}."
            )
        if not equals:
            return int(number)
        lengths[name] = int(number)
    return lengths or None
