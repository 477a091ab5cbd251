"""Reads the command line. Imports nothing slow until a command runs."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from rllib_ext import __version__
from rllib_ext.console import say
from rllib_ext.errors import CheckpointWarning, InputError

_shown: set[str] = set()


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no positive integer")
    return int(text)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="rllib-ext", description="Train RLlib on nested, variable-length observations."
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        made = commands.add_parser(name, help=summary, description=summary)
        made.add_argument("--verbose", action="store_true", help="show Ray's logs and tracebacks")
        return made

    def add_set(to: argparse.ArgumentParser) -> None:
        to.add_argument(
            "--set",
            action="extend",
            nargs="+",
            default=[],
            metavar="KEY=VALUE",
            help="change the experiment, as in lr=3e-4 or stop.training_iteration=5",
        )

    def add_rules(to: argparse.ArgumentParser) -> None:
        to.add_argument("--sides", nargs="+", metavar="PATTERN", help="of each side's agents' ids")
        to.add_argument("--winner", metavar="MODULE:FUNCTION", help="says who has won a game")

    train = command("train", "Run an experiment.")
    train.add_argument("experiment", metavar="NAME_OR_FILE", help="such as rpg_ppo, or a YAML file")
    train.add_argument("--out", metavar="DIR", help="the run's folder (default: runs/NAME-TIME)")
    add_set(train)
    train.add_argument("--resume", action="store_true", help="continue the run in --out")
    train.add_argument(
        "--address", help="of a Ray cluster (default: $RAY_ADDRESS, or this machine)"
    )
    train.add_argument(
        "--wait", action="store_true", help="wait for the cluster to grow if it is too small"
    )

    def add_player(to: argparse.ArgumentParser) -> None:
        to.add_argument(
            "source",
            metavar="RUN_OR_CHECKPOINT",
            help="or an ONNX file; or an experiment, with --random or --heuristic",
        )
        player = to.add_mutually_exclusive_group()
        player.add_argument("--random", action="store_true", help="play at random instead")
        player.add_argument(
            "--heuristic",
            nargs="?",
            const="",
            metavar="MODULE:FUNCTION",
            help="play this instead (default: the experiment's baseline)",
        )
        player.add_argument(
            "--deterministic", action="store_true", help="always take the likeliest action"
        )
        to.add_argument("--env", help="for an ONNX file: the environment, or an experiment")
        to.add_argument(
            "--max-steps",
            type=_positive,
            metavar="N",
            help="fail on a longer episode (default: 1,000,000)",
        )
        add_set(to)

    evaluate = command("evaluate", "Play episodes, and report their returns.")
    add_player(evaluate)
    evaluate.add_argument(
        "--episodes", type=_positive, metavar="N", help="default: 100, or 3 with --video"
    )
    evaluate.add_argument("--json", action="store_true", help="print JSON")
    evaluate.add_argument(
        "--opponent",
        metavar="PLAYER",
        help="a policy of the run, random, MODULE:FUNCTION, an ONNX file, a run or a checkpoint",
    )
    add_rules(evaluate)
    evaluate.add_argument("--seed", type=int, default=0)
    evaluate.add_argument("--video", metavar="FILE.gif", help="record the episodes")

    record = command("record", "Play episodes, and store their steps as Parquet files.")
    add_player(record)
    record.add_argument("--episodes", type=_positive, default=100, metavar="N", help="default: 100")
    record.add_argument("--out", required=True, metavar="DIR", help="files that are there stay")
    record.add_argument("--seed", type=int, help="default: a new one")

    tournament = command("tournament", "Play every pair of players, and rate them.")
    tournament.add_argument("players", nargs="+", metavar="PLAYER", help="as for --opponent")
    tournament.add_argument("--env", help="or an experiment (default: that of the first run)")
    tournament.add_argument(
        "--episodes", type=_positive, default=100, metavar="N", help="for a pair"
    )
    tournament.add_argument("--seed", type=int, default=0)
    tournament.add_argument(
        "--deterministic", action="store_true", help="take the likeliest actions"
    )
    tournament.add_argument("--json", action="store_true", help="print JSON")
    tournament.add_argument("--page", metavar="FILE.html", help="also write the table as a page")
    add_rules(tournament)

    export = command("export", "Write a trained policy as one ONNX file.")
    export.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    export.add_argument("path", nargs="?", metavar="FILE", help="default: policy.onnx")
    export.add_argument("--out", metavar="FILE", help="the same as FILE")
    export.add_argument("--policy", help="which, if several are trained")
    export.add_argument(
        "--format", choices=("onnx", "unity"), default="onnx", help="unity is for Unity ML-Agents"
    )
    export.add_argument(
        "--max-length",
        action="append",
        default=[],
        metavar="[LIST=]N",
        help="for Unity: the most rows of one list, or of all that declare no maximum",
    )
    export.add_argument(
        "--mask-input", action="store_true", help="add an input for masks that come in an info"
    )

    check = command("check", "Show how an environment is read, and whether it keeps to its space.")
    check.add_argument("env", metavar="ENV", help="a Gymnasium id, module:Class, or an experiment")
    check.add_argument("--steps", type=_positive, default=2000, metavar="N", help="of random play")
    add_set(check)
    return top


def _show_own_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    if isinstance(message, CheckpointWarning) and str(message) not in _shown:
        _shown.add(str(message))
        say(f"rllib-ext: {message}", to_stderr=True)


def silence_libraries() -> None:
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", CheckpointWarning)
    warnings.showwarning = _show_own_warning
    logging.disable(logging.CRITICAL)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if not arguments.verbose:
        silence_libraries()
    sys.path.append(os.getcwd())  # For `module:Class`.
    try:
        return int(import_module(f"{__package__}.{arguments.command}").run(arguments))
    except (InputError, OSError) as error:
        if arguments.verbose:
            raise
        print(f"rllib-ext: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
