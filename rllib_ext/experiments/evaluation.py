"""Scores a policy by playing episodes."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_ext.errors import SettingError

from .experiment import Experiment, from_data, is_experiment, load, prepare_for_run

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.tune import Checkpoint

    from rllib_ext.rllib.playing import Lineup


def evaluate(
    policy: "Algorithm | Checkpoint | str | os.PathLike[str] | Callable[..., Any]",
    env: str | Callable[..., Any] | Experiment | None = None,
    *,
    episodes: int = 100,
    env_config: Mapping[str, Any] | None = None,
    opponent: str | None = None,
    seed: int = 0,
    deterministic: bool = False,
    stand_in: str | Callable[..., Any] | None = None,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Play episodes in this process, with no Ray started.

    Args:
        policy: A live `Algorithm`, a checkpoint, a run's folder, an ONNX file, a heuristic, or
            "random".
        env: A class, a Gymnasium id or an experiment's file. By default, the one that the policy
            was trained on.
        episodes: How many to play. They are the first to begin, so short ones are not favoured.
        env_config: The environment's settings. By default those of training, unless `env` differs.
        opponent: After self-play, the one member of the pool to meet, or "random".
        seed: Of the environments, and of the actions that are sampled.
        deterministic: Whether to always take the likeliest action.
        stand_in: A heuristic, or "random", that plays in the trained policies' place.
        max_steps: A longer episode is an error. The default is a million.
        video: A GIF file in which to record the episodes.

    Returns:
        `episodes`, `episode_len_mean`, and `episode_return_` with `mean`, `std`, `stderr`, `min`
        and `max`. With many agents, `policies` has each one's return and rates of wins and losses.
        `info` has each number in the infos, with its `mean` and its `final_mean` at episodes' ends.
    """
    for name, value in (
        ("episodes", episodes),
        ("max_steps", 1 if max_steps is None else max_steps),
    ):
        if type(value) is not int or value < 1:
            raise SettingError(f"{name} must be a positive integer, not {value!r}.")
    is_path = isinstance(policy, str | os.PathLike)
    if (
        callable(policy)
        or policy == "random"
        or hasattr(policy, "decide_batch")
        or (is_path and is_onnx(str(policy)))
    ):
        lineup = _scripted(policy, env, env_config)
    else:
        lineup = _trained(policy, env, env_config)

    from rllib_ext.rllib.heuristics import as_script

    from .video import record

    lineup.stand_in = lineup.stand_in if stand_in is None else as_script(stand_in)
    lineup.opponent = opponent
    lineup.max_episode_steps = max_steps or lineup.max_episode_steps
    lineup.explore = not deterministic and lineup.config.get_evaluation_config_object().explore
    return record(lineup, episodes, seed, Path(video)) if video else lineup.play(episodes, seed)


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


def experiment_for(name: str, changes: list[str]) -> Experiment:
    """`name` is an experiment, or only an environment."""
    return load(name, changes)[0] if is_experiment(name) else from_data({"env": name}, changes)


def stored_env(path: str) -> str:
    """The environment that an exported policy names."""
    from rllib_ext.inference.exported import ExportedPolicy

    env = ExportedPolicy.load(path).description.get("env")
    # A file must not make us import a module of its choosing.
    if not isinstance(env, str) or ":" in env or "." in env or is_experiment(env):
        raise SettingError(f"Say where {path} is to play, with env or --env.")
    return env


def _scripted(policy: Any, env: Any, env_config: Mapping[str, Any] | None) -> "Lineup":
    if env is None and not is_onnx(str(policy)):
        raise SettingError("A heuristic needs the environment in which to play.")
    env = stored_env(str(policy)) if env is None else env
    if not isinstance(env, Experiment):
        env = experiment_for(env, []) if isinstance(env, str) else Experiment(env)

    # Only now, as the experiment decides whether Ray loads TensorFlow.
    from rllib_ext.rllib.heuristics import as_script
    from rllib_ext.rllib.playing import Lineup

    from .building import first_config

    return Lineup(first_config(env, env_config), stand_in=as_script(policy))


def _trained(policy: Any, env: Any, env_config: Mapping[str, Any] | None) -> "Lineup":
    if isinstance(policy, str | os.PathLike):
        prepare_for_run(str(policy))

    from rllib_ext.rllib.playing import Lineup
    from rllib_ext.rllib.trained import Trained

    trained = policy if isinstance(policy, Trained) else Trained(policy)
    config = trained.config.copy(copy_frozen=False)
    if isinstance(env, str) and is_experiment(env):
        env = experiment_for(env, [])
    if isinstance(env, Experiment):
        env_config = env.config.get("env_config", {}) if env_config is None else env_config
        env = env.env
    if env is not None and env != config.env:
        config.env, config.env_config = env, {}
    if env_config is not None:
        config.env_config = dict(env_config)
    return Lineup(config, trained)
