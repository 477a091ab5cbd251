"""Scores a policy by playing episodes."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.rllib.checkpoints import path_of

from .experiment import Experiment, from_data, is_experiment, load, prepare_for_run

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.tune import Checkpoint

    from rllib_ext.rllib.matches import Player
    from rllib_ext.rllib.playing import Lineup

    type Who = Algorithm | Checkpoint | str | os.PathLike[str] | Callable[..., Any]


def evaluate(
    policy: "Who",
    env: str | Callable[..., Any] | Experiment | None = None,
    *,
    episodes: int = 100,
    env_config: Mapping[str, Any] | None = None,
    opponent: "Who | None" = None,
    seed: int = 0,
    deterministic: bool = False,
    stand_in: str | Callable[..., Any] | None = None,
    max_steps: int | None = None,
    video: str | os.PathLike[str] | None = None,
    sides: Sequence[str] | None = None,
    winner: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Play episodes in this process, with no Ray started.

    Args:
        policy: A live `Algorithm`, a checkpoint, a run's folder, an ONNX file, a heuristic, or
            "random".
        env: A class, a Gymnasium id or an experiment's file. By default, the one that the policy
            was trained on.
        episodes: How many to play. They are the first to begin, so short ones are not favoured.
        env_config: The environment's settings. By default those of training, unless `env` differs.
        opponent: Who takes all other sides: the name of one of the run's policies, or anything that
            `policy` may be. `policy` then plays each side that it can, on the same seeds.
        seed: Of the environments, and of the actions that are sampled.
        deterministic: Whether to always take the likeliest action.
        stand_in: A heuristic, or "random", that plays in the trained policies' place.
        max_steps: A longer episode is an error. The default is a million.
        video: A GIF file in which to record the episodes.
        sides: With an opponent, a pattern of agents' ids for each side. By default those of
            self-play, or else the agents of each policy, or else those with one prefix.
        winner: From the last infos and the returns, both by agent, to the agent or the agents that
            have won, or None for a draw.

    Returns:
        The figures `episodes`, `episode_len_mean` and `episode_return_mean`, with the return's
        `_std`, `_stderr`, `_min` and `_max`. With many agents, that return adds up all of them, and
        `policies` has each policy's `return_mean` and, if sides can win, its `win_rate` and
        `loss_rate`, with intervals. With an opponent, each policy has the same by `seats`.
        `info` has each number in the infos, with its `mean` and its `final_mean` at episodes' ends.

    Example:
        >>> from rllib_ext.envs import RPG, rpg_heuristic
        >>> evaluate(rpg_heuristic, RPG, episodes=20)["episode_return_mean"] > 1
        True
    """
    for name, value in (
        ("episodes", episodes),
        ("max_steps", 1 if max_steps is None else max_steps),
    ):
        if type(value) is not int or value < 1:
            raise SettingError(f"{name} must be a positive integer, not {value!r}.")
    if sides and opponent is None:
        raise SettingError("sides says where an opponent plays, so it needs one.")
    lineup = lineup_of(policy, env, env_config, winner, stand_in, deterministic, max_steps)

    from rllib_ext.rllib.figures import summary
    from rllib_ext.rllib.matches import Player, Seats, match
    from rllib_ext.rllib.playing import played

    from .video import Film

    seats = None if opponent is None else Seats.find(lineup.config, sides)
    film = Film(lineup, Path(video)) if video else None
    play = film.play if film else played
    if seats is None:
        rollout, more = play(lineup, episodes, seed)
        figures = summary(rollout) | more
    else:
        players = Player.of_lineup(lineup), player_of(opponent, lineup)
        figures = match(lineup, *players, episodes, seed, seats, play)
    if film:
        film.save()
    return figures


def lineup_of(
    policy: Any,
    env: Any,
    env_config: Mapping[str, Any] | None = None,
    winner: Any = None,
    stand_in: Any = None,
    deterministic: bool = False,
    max_steps: int | None = None,
) -> "Lineup":
    """Who plays, where and how. `evaluate` explains the arguments."""
    lineup = (_scripted if is_script(policy) else _trained)(policy, env, env_config)

    from rllib_ext.rllib.environments import WINNER
    from rllib_ext.rllib.heuristics import as_script

    lineup.stand_in = lineup.stand_in if stand_in is None else as_script(stand_in)
    lineup.max_episode_steps = max_steps or lineup.max_episode_steps
    lineup.explore = not deterministic and lineup.config.get_evaluation_config_object().explore
    if winner:
        setattr(lineup.config, WINNER, winner)
    return lineup


def is_script(who: Any) -> bool:
    is_file = isinstance(who, str | os.PathLike) and is_onnx(str(who))
    return bool(is_file or callable(who) or who == "random" or hasattr(who, "decide_batch"))


def loaded(who: Any) -> Any:
    """A heuristic, if `who` is text that names one as `module:function`."""
    if isinstance(who, str) and ":" in who and not os.path.exists(who):
        from .settings import imported

        return imported(who, "The player")
    return who


def player_of(who: Any, lineup: "Lineup") -> "Player":
    from rllib_ext.rllib.heuristics import as_script, scripts
    from rllib_ext.rllib.matches import Player
    from rllib_ext.rllib.trained import Trained

    pool = list(lineup.config.policies if lineup.trained else scripts(lineup.config))
    if isinstance(who, str) and who in pool and who != "random":
        return Player.of_pool(who, lineup)
    who = who if isinstance(who, str) else path_of(who) or who
    is_named = isinstance(who, str | os.PathLike)
    name = str(who) if is_named else getattr(who, "__name__", getattr(who, "name", "opponent"))
    if is_script(who := loaded(who)):
        return Player(name, as_script(who))
    if is_named and not os.path.exists(who):
        raise SettingError(
            f"{name!r} is no policy of the run, no module:function, and no file or folder. "
            f"{suggestion(name, [*pool, 'random'])}"
        )
    trained = Trained(who)
    return Player(name, trained=trained, config=trained.config)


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
    if (path := path_of(policy)) is not None:
        prepare_for_run(str(path))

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
