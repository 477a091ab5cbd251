"""One call of `rllib-ext train`: from the checks, through the trials, to the report."""

import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from ray import tune

from rllib_ext.console import say
from rllib_ext.errors import DamagedError, DivergenceError, InputError, SettingError
from rllib_ext.local_ray import stop_ray_for_good
from rllib_ext.models.options import FORMAT_VERSION
from rllib_ext.rllib.checkpoints import checkpoints_by_trial, newest_by_trial
from rllib_ext.rllib.chosen import choices_of
from rllib_ext.rllib.defaults import described, shown
from rllib_ext.rllib.probing import Probe
from rllib_ext.rllib.without_ray import ray_on_demand

from . import cluster, report, search, solo
from .building import with_whole_paths
from .experiment import Experiment
from .interrupts import Interrupt, children_outlast_signals
from .logs import loggers
from .preflight import preflight
from .progress import Progress
from .run_folder import (
    ERROR_FILE,
    RUN_FILE,
    best_of,
    prune,
    require_free_space,
    trial_number,
    write_whole,
)
from .trial import Plan, Trial, checkpoint_settings, stored_values

#: By the folder of each trial, the error that ended it, if any.
Endings = dict[Path, BaseException | None]


class Pruning(tune.Callback):
    def __init__(self, run: Path, keep: int) -> None:
        self.run, self.keep = run, keep

    def on_checkpoint(
        self, iteration: int, trials: Any, trial: Any, checkpoint: Any, **info: Any
    ) -> None:
        prune(self.run, trial_number(trial.trial_id), self.keep)


class Session:
    """Making it checks all that can be checked without Ray."""

    def __init__(
        self, experiment: Experiment, folders: list[str], out: Path, facts: dict[str, Any]
    ) -> None:
        self.experiment, self.folders, self.out, self.facts = experiment, folders, out, facts
        version = facts.get("format_version", FORMAT_VERSION)
        probes = {env: Probe(**own) for env, own in facts.get("probes", {}).items()}
        checked = preflight(experiment, version, probes)
        self.first_config = checked.configs[0]
        facts["probes"] = {env: asdict(own) for env, own in checked.probes.items()}
        facts.setdefault("defaults", shown(choices_of(self.first_config).get("values", {})))
        self.keep, self.space = checkpoint_settings(experiment).keep, checked.space
        self.suffix = suffix = f"_resumed_{facts['resumes']:04d}" if facts["resumes"] else ""
        self.tune_config = search.tune_config(
            experiment,
            self.space,
            facts["search_seed"],
            trial_dirname_creator=lambda trial: f"trial_{trial_number(trial.trial_id)}{suffix}",
        )
        resumed = {trial: folder for trial, (folder, _) in newest_by_trial(out).items()}
        for trial in checkpoints_by_trial(out).keys() - resumed.keys():
            raise DamagedError(
                f"Every checkpoint of trial {trial} in {out} is damaged, so it cannot be resumed. "
                "Restore one, or remove them all to start that trial afresh."
            )
        plan = Plan(
            with_whole_paths(experiment),
            checked.has_many_agents,
            checked.probes,
            folders,
            resumed,
            version=version,
        )
        if scheduler := self.tune_config.scheduler:
            scheduler.continue_in(
                out, {trial: stored_values(path) for trial, path in resumed.items()}
            )
            plan.stopped = scheduler.stopped
        self.trainable = Trial.for_plan(plan)
        self.needs = [
            own.algo_class.default_resource_request(own).bundles for own in checked.configs
        ]

        self.has_several = bool(self.space) or self.tune_config.num_samples > 1
        self.can_run_here = (
            not self.has_several
            and not self.tune_config.scheduler
            # Ray hands out GPUs, and a trial that is its actor has some to itself.
            and all(bundle.keys() <= {"CPU"} for bundle in self.needs[0])
            # This process has made the environment already. Format 1 did not ask if it may again.
            and version > 1
            and all(own.most_copies != 1 for own in checked.probes.values())
        )

    def run(self, address: str | None, scratch: Path, wait: bool, verbose: bool) -> bool:
        """Returns whether it was interrupted."""
        disks = (self.out, Path(tempfile.gettempdir()))
        is_here = self.can_run_here and not address
        connect = partial(
            cluster.connect, address, max(self.needs, key=len), self.folders, scratch, verbose
        )
        try:
            if not is_here or _uses_ray(self.first_config, self.needs[0]):
                with children_outlast_signals():
                    connect()
                for needs in [] if wait else self.needs:
                    cluster.require_room(needs)
            self.out.mkdir(parents=True, exist_ok=True)
            with (
                FileLock(self.out / ".lock", timeout=0),
                (interrupt := Interrupt()).listening(),
                ray_on_demand(connect),
            ):
                write_whole(self.out / RUN_FILE, json.dumps(self.facts, indent=1))
                self._announce()
                fit = partial(self._fit_here, scratch) if is_here else self._fit_in_tune
                endings = fit(interrupt, verbose)
                failed = [(folder, error) for folder, error in endings.items() if error]
                if failed:
                    require_free_space(*disks)
                # Still connected, since Ray removes a job's files once it is not.
                if trials := newest_by_trial(self.out):
                    self._name_checkpoints(trials)
                    report.write(
                        self.out, trials, with_baselines=not failed and not interrupt.asked
                    )
        except Timeout:
            raise SettingError(f"Another command is training in {self.out}.") from None
        except Exception:
            require_free_space(*disks)
            raise
        finally:
            stop_ray_for_good()
        if failed:
            count = f"{len(failed)} of {len(endings)} trials failed. " if len(endings) > 1 else ""
            raise InputError(count + _explained(*failed[0], trials))
        return interrupt.asked

    def _announce(self) -> None:
        env = "each env" if "env" in self.space else self.experiment.env
        say(f"Training {self.experiment.run} on {env} in {self.out}")
        if not self.facts["resumes"] and (lines := described(self.first_config)):
            say("\n".join(lines))

    def _name_checkpoints(self, trials: report.Trials) -> None:
        last = max(trials.values(), key=lambda pair: pair[1]["score"])[0]
        say(f"Checkpoint: {last}")
        kept = [folder for own in checkpoints_by_trial(self.out).values() for folder in own]
        if (best := best_of([last, *kept])) != last:
            say(f"An earlier one scored better in training: {best}")

    def _callbacks(self) -> list[Any]:
        return [*loggers(), Progress(self.has_several), Pruning(self.out, self.keep)]

    def _fit_here(self, scratch: Path, interrupt: Interrupt, verbose: bool) -> Endings:
        folder = self.out / f"trial_0{self.suffix}"
        with solo.as_an_actor(self.needs[0][0].get("CPU", 0), scratch, verbose):
            return {folder: solo.fit(self.trainable, folder, self._callbacks(), interrupt)}

    def _fit_in_tune(self, interrupt: Interrupt, verbose: bool) -> Endings:
        os.environ.update(TUNE_DISABLE_SIGINT_HANDLER="1", TUNE_DISABLE_STRICT_METRIC_CHECKING="1")
        run_config = tune.RunConfig(
            name=self.out.name,
            storage_path=str(self.out.parent),
            stop=interrupt,
            callbacks=[*self._callbacks(), interrupt],
            verbose=int(verbose),
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
        )
        tuner = tune.Tuner(
            self.trainable,
            param_space=self.space,
            tune_config=self.tune_config,
            run_config=run_config,
        )
        with open(os.devnull, "w") as nowhere, redirect_stdout(sys.stdout if verbose else nowhere):
            return {Path(result.path): result.error for result in tuner.fit()}


def _uses_ray(config: Any, bundles: list[Any]) -> bool:
    """APPO and IMPALA pass their samples through its object store, even with no workers."""
    return bool(len(bundles) > 1 or config.num_env_runners or hasattr(config, "vtrace"))


def _explained(folder: Path, error: BaseException, trials: report.Trials) -> str:
    error = getattr(error, "cause", None) or error
    if isinstance(error, DivergenceError):
        number = int(folder.name.split("_")[1])
        last = (
            f"The last good checkpoint is {trials[number][0]}."
            if number in trials
            else "No checkpoint was saved before that."
        )
        return f"{str(error).partition(' The last good')[0]} {last}"
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return f"Cannot write a checkpoint or a result: {error}. The earlier checkpoints are kept."
    summary = (str(error).strip().splitlines() or [""])[-1]
    return f"{type(error).__name__}: {summary}\nThe traceback is in {folder / ERROR_FILE}."
