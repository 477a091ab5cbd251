"""One trial of an experiment, as Ray Tune or `solo` runs it."""

import dataclasses
import gc
import math
import pickle
import shutil
import time
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import ray
from pydantic import Field
from ray import tune
from ray.tune.result import AUTO_RESULT_KEYS
from ray.tune.utils.util import flatten_dict, unflatten_dict

from rllib_ext.errors import InputError
from rllib_ext.models.options import FORMAT_VERSION
from rllib_ext.rllib.checkpoints import read_manifest, write_manifest
from rllib_ext.rllib.chosen import choices_of
from rllib_ext.rllib.connector_frames import read_frames_without_source
from rllib_ext.rllib.goals import STEPS, Goals
from rllib_ext.rllib.guidance import IS_ASSISTED
from rllib_ext.rllib.probing import Probe
from rllib_ext.rllib.stacks import stack_of
from rllib_ext.rllib.supervision import supervisor_of
from rllib_ext.validation import Positive, validate_section

from .building import league_of, make_config, with_values
from .experiment import Experiment, as_json
from .history import record_of, with_record
from .run_folder import trial_number
from .scores import Scores
from .search import objective
from .watching import Watcher

#: The searched values as they are. The manifest has them as JSON.
_VALUES_FILE = "values.pkl"
#: A policy that beats all that were saved is saved so many times sooner.
_SOONER = 6


@dataclass
class Checkpoints:
    """The keys of `checkpoints`.

    Attributes:
        every_s: The seconds between two checkpoints. A trial saves up to six times as often while
            its return beats all that it has saved.
        keep: How many of its newest checkpoints a trial keeps, beside its best one.
    """

    every_s: Annotated[float, Field(ge=0, description="a number of seconds")] = 30
    keep: Positive = 3


def checkpoint_settings(experiment: Experiment) -> Checkpoints:
    validate_section(Checkpoints, experiment.checkpoints, "checkpoints")
    return Checkpoints(**experiment.checkpoints)


@dataclass
class Plan:
    """What all trials of a run share."""

    experiment: Experiment
    has_many_agents: bool
    #: By environment.
    probes: dict[str, Probe]
    source_folders: list[str]
    #: By trial, the checkpoint that it continues from.
    resumed: dict[int, Path]
    #: The trials that the scheduler had ended.
    stopped: set[int] = field(default_factory=set)
    #: The format under which the run began.
    version: int = FORMAT_VERSION


def stored_values(checkpoint: Path) -> dict[str, Any]:
    """A trial's searched values, which PBT may have changed."""
    manifest = read_manifest(checkpoint)
    if _VALUES_FILE not in manifest["files"]:  # Format 1.
        return dict(manifest["values"])
    return dict(pickle.loads((checkpoint / _VALUES_FILE).read_bytes()))


class Trial(tune.Trainable):
    """Its config holds only the searched values. `for_plan` gives it the rest."""

    plan: Plan

    @classmethod
    def for_plan(cls, plan: Plan) -> type["Trial"]:
        return type(plan.experiment.run.upper(), (cls,), {"plan": plan})

    @classmethod
    def algorithm_config(
        cls, values: dict[str, Any], defaults: Any = None, with_old_weights: bool = True
    ) -> Any:
        searched = {key: value for key, value in values.items() if "." in key or key == "env"}
        plan = cls.plan
        experiment = with_values(plan.experiment, searched)
        if not with_old_weights:  # When a run is resumed, they may be gone.
            experiment.init_from = ""
        probe = plan.probes[str(experiment.env)]
        config = make_config(experiment, plan.has_many_agents, probe, plan.version, defaults)
        if hasattr(config, "store_buffer_in_checkpoints"):
            given = plan.experiment.config
            config.store_buffer_in_checkpoints |= "store_buffer_in_checkpoints" not in given
        return config

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        settings = cls.algorithm_config(config, with_old_weights=False)
        return settings.algo_class.default_resource_request(settings)

    def setup(self, config: dict[str, Any]) -> None:
        self.algo: Any = None
        self.failure: Exception | None = None
        self.values, self.history = config, list[dict[str, Any]]()
        self.metric, self.mode = objective(self.plan.experiment)
        self.goals = Goals(self.plan.experiment.stop, [self.metric])
        self.league = league_of(self.plan.experiment, self.plan.version)
        #: Of the failures that environments had before the trial was last restored.
        self.earlier_failures, self.first_traceback = 0, ""
        self.last_result: dict[str, Any] = {}
        self.saved_at, self.best_saved = time.monotonic(), -math.inf
        read_frames_without_source()
        try:
            resumed = self.plan.resumed.get(trial_number(self.trial_id))
            # PBT may have changed its values. Later, Tune brings it back with others again.
            if resumed and (self._storage is None or self._storage.current_checkpoint_index < 0):
                self.values = stored_values(resumed)
            defaults = read_manifest(resumed).get("defaults") if resumed else None
            settings = self.algorithm_config(self.values, defaults, not resumed)
            self.scores = Scores(settings)
            self.algo = _quiet_algorithm(settings, self.logdir)
            self.guidance = supervisor_of(self.algo).guidance
            self.guidance.judges_results = False
            self.watcher = Watcher(self.algo)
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
            and (
                self.goals.reached(self.last_result, self.last_result.get(IS_ASSISTED, False))
                or trial_number(self.trial_id) in self.plan.stopped
            )
        ):
            return {**unflatten_dict(self.last_result), "done": True, "time_this_iter_s": 1e-9}
        result = {
            key: value
            for key, value in self.algo.train().items()
            if key not in (*AUTO_RESULT_KEYS, "config")
        }
        games = self.scores.take_games(self.algo)
        if self.league:
            result["league"] = self.league.after_iteration(self.algo, games)
        result |= self.scores.metrics(result)
        errors = result.get("errors", {"count": 0, "first_traceback": ""})
        self.first_traceback = self.first_traceback or errors["first_traceback"]
        if count := self.earlier_failures + errors["count"]:
            result["errors"] = {"count": count, "first_traceback": self.first_traceback}
        result["training_iteration"] = self.algo.iteration
        result["time_total_s"] = self._time_total + time.monotonic() - started
        score = float(flatten_dict(result).get(self.metric, math.nan))
        result["score"] = (
            self.last_result.get("score", -1e30)  # No episode has ended in this iteration.
            if math.isnan(score)
            else score
            if self.mode == "max"
            else -score
        )
        if is_assisted := result.get(IS_ASSISTED, False):  # Then only a later stage is better.
            result["score"] = -1e30 / result.get("curriculum", {}).get("stage", 1)
        if numbers := self.watcher.info_means(at_once=self.goals.reached(result, is_assisted)):
            result["info_numbers"] = numbers
        result["done"] = self.goals.reached(result, is_assisted)
        self.guidance.judge(result)
        if self._iterations_since_restore == 0:
            result["started_from"] = self.guidance.started_from
        self.history = with_record(self.history, record_of(result))
        self.watcher.update(self.history, at_once=result["done"])
        result["advice"] = list(self.watcher.advice.items())
        self.last_result = {
            key: value.item() if isinstance(value, np.generic) else value
            for key, value in flatten_dict(result).items()
            if isinstance(value, Real)
        }
        every_s = checkpoint_settings(self.plan.experiment).every_s
        every_s /= _SOONER if result["score"] > self.best_saved else 1
        return result | {"should_checkpoint": time.monotonic() - self.saved_at >= every_s}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        if self.failure:
            raise self.failure
        folder = Path(checkpoint_dir)
        try:
            self.algo.save_checkpoint(checkpoint_dir)
            (folder / _VALUES_FILE).write_bytes(pickle.dumps(self.values))
            facts = {
                "experiment": dataclasses.asdict(with_values(self.plan.experiment, self.values)),
                "values": self.values,
                "source_folders": self.plan.source_folders,
                "score": self.last_result.get("score", -1e30),
                "last_result": self.last_result,
                "history": self.history,
                "first_traceback": self.first_traceback,
                "defaults": choices_of(self.algo.config).get("values"),
                "advice": self.watcher.advice,
                "league": self.league.standings if self.league else None,
            }
            write_manifest(folder, as_json(facts))
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise InputError(
                f"Cannot write a checkpoint: {error}. The earlier ones are kept."
            ) from error
        self.saved_at = time.monotonic()
        self.best_saved = max(self.best_saved, self.last_result.get("score", -1e30))

    def load_checkpoint(self, checkpoint: Any) -> None:
        if self.failure:
            return
        manifest = read_manifest(Path(checkpoint))
        self.history, self.last_result = manifest["history"], manifest["last_result"]
        if self.history:
            self.earlier_failures = self.history[-1].get("errors", 0)
            self.last_result.setdefault(STEPS, self.history[-1]["steps"])
        self.first_traceback = manifest.get("first_traceback", "")
        stack_of(self.algo.config).restore_keeping_settings(self.algo, checkpoint)
        self.algo._iteration = self.history[-1]["iteration"] if self.history else 0
        if self.league:
            self.league.standings = manifest["league"]

    def cleanup(self) -> None:
        if self.algo:
            # `algo.stop()` would also wait for this thread to wake, for up to 0.7 seconds.
            self.algo._monitor.stop()
            self.algo.cleanup()


def _quiet_algorithm(config: Any, logdir: str) -> Any:
    """On its own, an Algorithm would make a folder of results in the home directory."""
    ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH = logdir
    return config.build_algo()
