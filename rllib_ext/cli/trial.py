"""One trial of an experiment, as Ray Tune runs it."""

import dataclasses
import gc
import math
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.result import AUTO_RESULT_KEYS
from ray.tune.utils import flatten_dict

from rllib_ext.errors import InputError, SettingError, suggestion
from rllib_ext.rllib.checkpoints import read_manifest, write_manifest
from rllib_ext.rllib.restoring import restore_keeping_settings

from .building import league_of, make_config, with_values
from .experiment import Experiment
from .history import record_of, thinned
from .search import Goals, objective

_CHECKPOINT_DEFAULTS = {"every_s": 30, "keep": 3}


def checkpoint_settings(experiment: Experiment) -> dict[str, Any]:
    for key, value in experiment.checkpoints.items():
        if key not in _CHECKPOINT_DEFAULTS:
            raise SettingError(
                f"checkpoints has no key {key!r}. {suggestion(key, _CHECKPOINT_DEFAULTS)}"
            )
        if type(value) not in ((int,) if key == "keep" else (int, float)) or value < (
            key == "keep"
        ):
            raise SettingError(f"checkpoints.{key} cannot be {value!r}.")
    return _CHECKPOINT_DEFAULTS | experiment.checkpoints


@dataclass
class Plan:
    """What all trials of a run share."""

    experiment: Experiment
    has_many_agents: bool
    source_folders: list[str]
    #: By trial, the checkpoint that it continues from.
    resumed: dict[int, Path]


def trial_number(trial_id: str) -> int:
    return int(trial_id.rpartition("_")[2])


class Trial(tune.Trainable):
    """Its config holds only the searched values. `for_plan` gives it the rest."""

    plan: Plan

    @classmethod
    def for_plan(cls, plan: Plan) -> type["Trial"]:
        return type(plan.experiment.run.upper(), (cls,), {"plan": plan})

    @classmethod
    def algorithm_config(cls, values: dict[str, Any]) -> Any:
        searched = {key: value for key, value in values.items() if "." in key}
        return make_config(with_values(cls.plan.experiment, searched), cls.plan.has_many_agents)

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        settings = cls.algorithm_config(config)
        return settings.algo_class.default_resource_request(settings)

    def setup(self, config: dict[str, Any]) -> None:
        self.algo: Any = None
        self.failure: Exception | None = None
        self.values, self.history = config, list[dict[str, Any]]()
        self.goals, self.league = Goals(self.plan.experiment.stop), league_of(self.plan.experiment)
        self.last_result: dict[str, Any] = {}
        self.saved_at = time.monotonic()
        try:
            resumed = self.plan.resumed.get(trial_number(self.trial_id))
            # PBT may have changed its values. Later, Tune brings it back with others again.
            if resumed and (self._storage is None or self._storage.current_checkpoint_index < 0):
                self.values = read_manifest(resumed)["values"]
            settings = self.algorithm_config(self.values)
            self.algo = _quiet_algorithm(settings, self.logdir)
            if resumed:
                self.load_checkpoint(str(resumed))
                self._iteration, self._time_total = self.algo.iteration, self.history[-1]["seconds"]
        except Exception as error:  # From here, Tune would report only that an actor died.
            self.failure = error
        gc.freeze()  # Or each full collection would walk all that the libraries have loaded.

    def step(self) -> dict[str, Any]:
        if self.failure:
            raise self.failure
        started = time.monotonic()
        if (
            self._iterations_since_restore == 0
            and self.history
            and self.goals.reached(self.last_result)
        ):
            return {**self.last_result, "done": True, "time_this_iter_s": 1e-9}
        result = {
            key: value
            for key, value in self.algo.train().items()
            if key not in (*AUTO_RESULT_KEYS, "config")
        }
        if self.league:
            result["league"] = self.league.after_iteration(self.algo)
        result["training_iteration"] = self.algo.iteration
        result["time_total_s"] = self._time_total + time.monotonic() - started
        metric, mode = objective(self.plan.experiment)
        score = float(flatten_dict(result).get(metric, math.nan))
        result["score"] = -1e30 if math.isnan(score) else score if mode == "max" else -score
        self.history = thinned([*self.history, record_of(result)])
        result["done"] = self.goals.reached(result)
        self.last_result = {
            key: value
            for key, value in flatten_dict(result).items()
            if isinstance(value, int | float)
        }
        is_due = (
            time.monotonic() - self.saved_at >= checkpoint_settings(self.plan.experiment)["every_s"]
        )
        return result | {"should_checkpoint": is_due}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        if self.failure:
            raise self.failure
        folder = Path(checkpoint_dir)
        try:
            self.algo.save_checkpoint(checkpoint_dir)
            facts = {
                "experiment": dataclasses.asdict(with_values(self.plan.experiment, self.values)),
                "values": self.values,
                "source_folders": self.plan.source_folders,
                "score": self.last_result.get("score", -1e30),
                "last_result": self.last_result,
                "history": self.history,
                "league": self.league.standings if self.league else None,
            }
            write_manifest(folder, facts)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise InputError(
                f"Cannot write a checkpoint: {error}. The earlier ones are kept."
            ) from error
        self.saved_at = time.monotonic()

    def load_checkpoint(self, checkpoint: Any) -> None:
        if self.failure:
            return
        manifest = read_manifest(Path(checkpoint))
        self.history, self.last_result = manifest["history"], manifest["last_result"]
        restore_keeping_settings(self.algo, checkpoint)
        self.algo._iteration = self.history[-1]["iteration"] if self.history else 0
        if self.league:
            self.league.standings = manifest["league"]

    def cleanup(self) -> None:
        if self.algo:
            self.algo.stop()


def _quiet_algorithm(config: Any, logdir: str) -> Any:
    """On its own, an Algorithm would make a folder of results in the home directory."""
    ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH = logdir
    return config.build_algo()
