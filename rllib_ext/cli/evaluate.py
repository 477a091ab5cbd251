"""`rllib-ext evaluate`"""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from rllib_ext.errors import SettingError

from .experiment import Experiment, from_data, is_experiment, load, prepare_for_run


def run(arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # An environment's prints must not spoil the JSON.
        lineup = _lineup(arguments)
        if arguments.video:
            from .video import record

            figures = record(lineup, arguments.episodes or 3, arguments.seed, Path(arguments.video))
        else:
            figures = lineup.play(arguments.episodes or 100, arguments.seed)
    print(json.dumps(figures) if arguments.json else _text(figures))
    return 0


def _lineup(arguments: argparse.Namespace) -> Any:
    source, is_onnx = arguments.source, arguments.source.lower().endswith(".onnx")
    if arguments.env and not is_onnx:
        raise SettingError(
            "--env is for an ONNX file. To change an environment's settings, use --set."
        )
    experiment = None
    if is_onnx:
        experiment = experiment_for(arguments.env or _stored_env(source), arguments.set)
    elif not Path(source).is_dir():
        if not arguments.random and arguments.heuristic is None:
            raise SettingError(
                f"{source} is no run, checkpoint or ONNX file. "
                "For an experiment, add --random or --heuristic."
            )
        experiment = experiment_for(source, arguments.set)
    else:
        prepare_for_run(source)

    from rllib_ext.rllib.heuristics import RANDOM, as_script
    from rllib_ext.rllib.trained import Trained

    from .building import first_config, script
    from .playing import Lineup

    if experiment:
        lineup, baseline = Lineup(first_config(experiment)), experiment.baseline
    else:
        trained = Trained(source)
        lineup, baseline = (
            Lineup(trained.config, trained),
            trained.manifest.get("experiment", {}).get("baseline"),
        )
        _change_env(trained.config, arguments.set)
    lineup.opponent = arguments.opponent
    lineup.max_episode_steps = arguments.max_steps or lineup.max_episode_steps
    lineup.explore = (
        not arguments.deterministic and lineup.config.get_evaluation_config_object().explore
    )
    if arguments.heuristic is not None:
        if not (name := arguments.heuristic or baseline):
            raise SettingError("The experiment has no baseline. Pass --heuristic MODULE:FUNCTION.")
        lineup.stand_in = as_script(script(name, "--heuristic"))
    elif arguments.random or is_onnx:
        lineup.stand_in = RANDOM if arguments.random else as_script(source)
    return lineup


def experiment_for(name: str, changes: list[str]) -> Experiment:
    """`name` is an experiment, or only an environment."""
    return load(name, changes)[0] if is_experiment(name) else from_data({"env": name}, changes)


def _stored_env(path: str) -> str:
    from rllib_ext.inference.exported import ExportedPolicy

    env = ExportedPolicy.load(path).description.get("env")
    # A file must not make us import a module of its choosing.
    if not isinstance(env, str) or ":" in env or "." in env or is_experiment(env):
        raise SettingError(f"Say where {path} is to play, with --env.")
    return env


def _change_env(config: Any, changes: list[str]) -> None:
    changed = from_data({"env": "-", "config": {"env_config": dict(config.env_config)}}, changes)
    if changed != Experiment(changed.env, config={"env_config": changed.config["env_config"]}):
        raise SettingError("For a trained run, --set can change only env and env_config.")
    config.env = config.env if changed.env == "-" else changed.env
    config.env_config = changed.config["env_config"]


def _text(figures: dict[str, Any]) -> str:
    lines = [
        f"episode_return_mean {figures['episode_return_mean']:.3f} +- "
        f"{figures['episode_return_stderr']:.3f} over {figures['episodes']} episodes",
        f"std {figures['episode_return_std']:.3f}, min {figures['episode_return_min']:.3f}, "
        f"max {figures['episode_return_max']:.3f}, mean length {figures['episode_len_mean']:.1f}",
    ]
    for name, own in figures.get("policies", {}).items():
        lines.append(
            f"{name}: return {own['return_mean']:.3f}, wins {own['win_rate']:.1%}, loses "
            f"{own['loss_rate']:.1%} of {own['episodes']}"
        )
    return "\n".join(lines)
