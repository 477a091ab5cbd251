"""`rllib-ext evaluate`"""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from rllib_ext.errors import SettingError
from rllib_ext.experiments.evaluation import evaluate, experiment_for, is_onnx, loaded, stored_env
from rllib_ext.experiments.experiment import Experiment, from_data, prepare_for_run

from .loading import load_libraries


def run(arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # An environment's prints must not spoil the JSON.
        figures = evaluate(
            **players(arguments),
            episodes=arguments.episodes or (3 if arguments.video else 100),
            opponent=arguments.opponent,
            **rules(arguments),
            max_steps=arguments.max_steps,
            video=arguments.video,
        )
    print(json.dumps(figures) if arguments.json else _text(figures))
    return 0


def rules(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments that `evaluate` and `tournament` share."""
    given = {name: getattr(arguments, name) for name in ("seed", "deterministic", "sides")}
    return given | {"winner": loaded(arguments.winner)}


def players(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `evaluate` that say who plays, and where."""
    source = arguments.source
    if is_onnx(source):
        experiment = experiment_for(arguments.env or stored_env(source), arguments.set)
        load_libraries()
        return {"policy": _stand_in(arguments, experiment.baseline) or source, "env": experiment}
    if arguments.env:
        raise SettingError(
            "--env is for an ONNX file. To change an environment's settings, use --set."
        )
    if Path(source).is_dir():
        return _of_run(arguments)
    if not arguments.random and arguments.heuristic is None:
        raise SettingError(
            f"{source} is no run, checkpoint or ONNX file. "
            "For an experiment, add --random or --heuristic."
        )
    experiment = experiment_for(source, arguments.set)
    load_libraries()
    return {"policy": _stand_in(arguments, experiment.baseline), "env": experiment}


def _of_run(arguments: argparse.Namespace) -> dict[str, Any]:
    prepare_for_run(arguments.source)
    load_libraries()
    from rllib_ext.rllib.trained import Trained

    trained = Trained(arguments.source)
    stored = {"env": "-", "config": {"env_config": dict(trained.config.env_config)}}
    changed = from_data(stored, arguments.set)
    env_config = changed.config["env_config"]
    if changed != Experiment(changed.env, config={"env_config": env_config}):
        raise SettingError("For a trained run, --set can change only env and env_config.")
    return {
        "policy": trained,
        "env": None if changed.env == "-" else changed.env,
        "env_config": env_config,
        "stand_in": _stand_in(arguments, trained.manifest.get("experiment", {}).get("baseline")),
    }


def _stand_in(arguments: argparse.Namespace, baseline: str | None) -> Any:
    if arguments.heuristic is None:
        return "random" if arguments.random else None
    if not (name := arguments.heuristic or baseline):
        raise SettingError("The experiment has no baseline. Pass --heuristic MODULE:FUNCTION.")
    from rllib_ext.experiments.building import script

    return script(name, "--heuristic")


def _text(figures: dict[str, Any]) -> str:
    lines = [
        f"episode_return_mean {figures['episode_return_mean']:.3f} +- "
        f"{figures['episode_return_stderr']:.3f} over {figures['episodes']} episodes",
        f"std {figures['episode_return_std']:.3f}, min {figures['episode_return_min']:.3f}, "
        f"max {figures['episode_return_max']:.3f}, mean length {figures['episode_len_mean']:.1f}",
    ]
    for name, own in figures.get("policies", {}).items():
        lines.append(_standing(name, own))
        lines += [_standing(f"  as {seat}", there) for seat, there in own.get("seats", {}).items()]
    for name, own in figures.get("info", {}).items():
        words = {"mean": "mean", "final_mean": "at the end"}
        lines.append(f"info {name}: " + ", ".join(f"{words[key]} {own[key]:.4g}" for key in own))
    return "\n".join(lines)


def _standing(name: str, own: dict[str, Any]) -> str:
    parts = ["return {:.3f} ({:.3f} to {:.3f})".format(own["return_mean"], *own["return_interval"])]
    for key, verb in (("win", "wins"), ("loss", "loses")) if "win_rate" in own else ():
        rate, (low, high) = own[f"{key}_rate"], own[f"{key}_interval"]
        parts.append(f"{verb} {rate:.1%} ({low:.1%} to {high:.1%})")
    return f"{name}: {', '.join(parts)} of {own['episodes']}"
