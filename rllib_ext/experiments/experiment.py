"""An experiment file, as plain data."""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.rllib.checkpoints import find_checkpoint
from rllib_ext.validation import Section, Text, validate

from .yaml_files import MAX_BYTES, parse


@dataclass
class Experiment:
    """The top-level keys of an experiment file.

    Attributes:
        env: The environment: a Gymnasium id, a suite's name such as `vmas:balance`, or
            `module:name` for a class or a function. It is the only key that is required.
        run: The algorithm: PPO, APPO, IMPALA, DQN or SAC.
        stop: Maps results to the values at which a trial ends, once any one is reached. A result
            is `time_total_s`, `training_iteration`, `num_env_steps_sampled_lifetime`,
            `episode_return_mean`, `trained_return_mean`, or a path such as
            `env_runners/episode_len_mean`. `{below: 20}` in place of a number asks for less.
        config: RLlib's settings under their own names, such as `gamma`, `lr` and `env_config`.
            Those that are left unset are chosen for the environment and the machine.
        options: How the spaces are read, and how the built-in model is made.
        heuristics: Maps policy ids to policies that are not trained. Each is `module:name` for a
            function or a class, the path of an ONNX file, or `random`.
        self_play: Trains against the learner itself, its earlier snapshots and the heuristics.
        imitate: Learns from a teacher or from recorded play before learning from rewards.
        init_from: A run's folder or a checkpoint whose weights to start from. It may also map
            each policy id to one.
        curriculum: A list of stages to train through. The last one is the real problem.
        baseline: A heuristic to compare with. The report draws its return, and `--heuristic`
            plays it.
        tune: How many trials a search makes, and how they are compared.
        checkpoints: How often each trial saves, and how many checkpoints it keeps.
    """

    env: Annotated[str | dict[Literal["grid_search", "choice"], Any], Field(description="text")] = (
        ""
    )
    run: Text = "PPO"
    stop: Section = field(default_factory=dict)
    config: Section = field(default_factory=dict)
    options: Section = field(default_factory=dict)
    heuristics: Section = field(default_factory=dict)
    self_play: Section = field(default_factory=dict)
    imitate: Section = field(default_factory=dict)
    init_from: Annotated[
        str | dict[str, str], Field(description="a run or a checkpoint, or one for each policy")
    ] = ""
    curriculum: Annotated[list[Any], Field(description="a list of stages")] = field(
        default_factory=list
    )
    baseline: Text = ""
    tune: Section = field(default_factory=dict)
    checkpoints: Section = field(default_factory=dict)


def skip_unused_tensorflow(config: Mapping[str, Any]) -> None:
    """RLlib loads TensorFlow if it is installed, which costs each process seconds. So with JAX."""
    os.environ.setdefault("RLLIB_TEST_NO_JAX_IMPORT", "1")
    if config.get("framework", "torch") == "torch" and "ray.rllib" not in sys.modules:
        os.environ.setdefault("RLLIB_TEST_NO_TF_IMPORT", "1")


def prepare_for_run(source: str) -> None:
    """Call this before loading RLlib for a run or a checkpoint."""
    if experiment := find_checkpoint(source)[1].get("experiment"):
        skip_unused_tensorflow(experiment["config"])


KEYS = [own.name for own in fields(Experiment)]
#: The sections whose own keys include counts.
_WITH_COUNTS = ("self_play", "imitate", "tune", "checkpoints")

#: The options that map fields' names to something, and the keys of a table.
_BY_FIELD, _TABLE_KEYS = (
    ("relative", "tables", "encoders", "select", "for_each", "chain"),
    ("fields", "mask", "presence_column"),
)


def bundled() -> dict[str, Any]:
    folder = files("rllib_ext.tune_configs")
    return {
        file.name.removesuffix(".yaml"): file
        for file in folder.iterdir()
        if file.name.endswith(".yaml")
    }


def is_experiment(name: str) -> bool:
    return name in bundled() or name.lower().endswith((".yaml", ".yml"))


def load(name_or_file: str, changes: Iterable[str] = ()) -> tuple[Experiment, list[str]]:
    """The experiment, and the folders in which its `module:name`s are looked for."""
    path, folders = Path(name_or_file).expanduser(), [os.getcwd()]
    if path.is_file():
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        folders = list(dict.fromkeys([str(path.resolve().parent), *folders]))
    elif name_or_file.removesuffix(".yaml") in bundled():
        text = bundled()[name_or_file.removesuffix(".yaml")].read_bytes()
    else:
        raise SettingError(
            f"{name_or_file} is no file, and no bundled experiment. "
            f"{suggestion(path.stem, bundled())}"
        )
    sys.path += [folder for folder in folders if folder not in sys.path]
    return from_data(_unwrapped(parse(text, name_or_file), name_or_file), changes), folders


def _unwrapped(data: Any, name: str) -> dict[str, Any]:
    """RLlib's former `tuned_examples` put the experiment under a name of its own."""
    if not isinstance(data, dict) or not data:
        raise SettingError(f"{name} must hold keys such as env, run, stop and config.")
    data = {key: value for key, value in data.items() if not str(key).startswith((".", "x-"))}
    named = [
        key
        for key, value in data.items()
        if key not in KEYS and isinstance(value, dict) and value.keys() & {"env", "run", "config"}
    ]
    if len(named) == len(data) > 1:
        raise SettingError(
            f"{name} holds several experiments, {', '.join(map(str, named))}. Keep one in a file."
        )
    return dict(data[named[0]] if len(named) == len(data) == 1 else data)


def from_data(data: dict[str, Any], changes: Iterable[str] = ()) -> Experiment:
    data = {key: value for key, value in data.items() if value is not None}
    if isinstance(data.get("config"), dict) and "env" in data["config"]:
        inner = data["config"].pop("env")
        if data.setdefault("env", inner) != inner:
            raise SettingError("env is given twice, at the top and in config.")
    for key, value in data.items():
        _require_key(key, value)
    for change in changes:
        _change(data, change)
    for section in ("config", "options"):
        for key in data.get(section, {}).keys() & set(KEYS):
            raise SettingError(f"{key!r} belongs at the top of the file, not under {section!r}.")
    for section in data.keys() & _WITH_COUNTS:
        data[section] = {  # YAML reads 4e4 as a float.
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in data[section].items()
        }
    if not data.get("env"):
        raise SettingError("The experiment needs an env: a Gymnasium id or module:Class.")
    skip_unused_tensorflow(data.get("config", {}))
    return Experiment(**data)


def _require_key(key: Any, value: Any) -> None:
    if key not in KEYS:
        moved = {
            "num_samples": "tune",
            "checkpoint_freq": "checkpoints",
            "checkpoint_config": "checkpoints",
        }
        advice = (
            f"See {moved[key]!r}."
            if key in moved
            else f"{suggestion(key, KEYS)} RLlib's settings go under 'config'."
        )
        raise SettingError(f"An experiment has no key {key!r}. {advice}")
    validate(Experiment, {key: value}, "An experiment has no key", str)


def _change(data: dict[str, Any], change: str) -> None:
    key, equals, text = change.partition("=")
    if not equals or not key:
        raise SettingError(f"--set takes KEY=VALUE, not {change!r}.")
    first = key.partition(".")[0]
    key = "env" if key == "config.env" else key if first in KEYS else f"config.{key}"
    put(data, key, parse(text, f"--set {key}"))
    _require_key(key.partition(".")[0], data[key.partition(".")[0]])


def put(data: dict[str, Any], dotted: str, value: Any) -> None:
    """A key may hold dots itself: one that is there already, or a field's name in an option."""
    words, path = dotted.split("."), list[str]()
    while True:
        known = [n for n in range(1, len(words) + 1) if ".".join(words[:n]) in map(str, data)]
        count = max(known, default=1)
        if path[:1] == ["options"] and len(path) == 2 and path[1] in _BY_FIELD:
            count = len(words) - (
                len(words) > 1 and path[1] == "tables" and words[-1] in _TABLE_KEYS
            )
        name, words = ".".join(words[:count]), words[count:]
        key = next((own for own in data if str(own) == name), name)
        if not words:
            data[key] = value
            return
        data, path = data.setdefault(key, {}), [*path, name]
        if not isinstance(data, dict):
            raise SettingError(f"Cannot set {dotted}: {name} is no mapping.")


def as_json(value: Any) -> Any:
    """With text for what YAML has and JSON lacks, such as dates."""
    if isinstance(value, dict):
        return {
            key if isinstance(key, str | int | float | None) else str(key): as_json(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, set):
        return sorted(map(str, value))
    return value if isinstance(value, str | int | float | None) else str(value)
