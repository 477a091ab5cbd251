"""Runs an experiment's trials through Ray Tune."""

import json
import os
import signal
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock, Timeout
from ray import tune

from rllib_ext.errors import InputError, SettingError
from rllib_ext.rllib.checkpoints import newest_by_trial

from . import cluster, report, search
from .building import has_many_agents, script, with_values
from .experiment import Experiment
from .history import record_of
from .train import RUN_FILE
from .trial import Plan, Trial, checkpoint_settings, trial_number


def _print_to(descriptor: int, line: str) -> None:
    os.write(descriptor, f"{line}\n".encode())


class Progress(tune.Callback):
    """A line for each trial, at most every other second."""

    def __init__(self, name_trials: bool) -> None:
        self.name_trials = name_trials
        self.print = partial(_print_to, sys.stdout.fileno())  # Past the silencing of Tune.
        self.shown: dict[str, tuple[float, dict[str, Any]]] = {}

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        record = record_of(result)
        shown_at, before = self.shown.get(trial.trial_id, (0.0, {}))
        if time.monotonic() - shown_at < 2 and not result.get("done"):
            return
        if (
            not before
            or before["seconds"] >= record["seconds"]
            or before["steps"] > record["steps"]
        ):
            before = {"steps": 0, "seconds": 0.0}
        self.shown[trial.trial_id] = time.monotonic(), record
        rate = (record["steps"] - before["steps"]) / (record["seconds"] - before["seconds"])
        returns = record["returns"]
        if league := result.get("league"):
            scores = [f"elo {league['main']['elo']:.0f}"] if "main" in league else []
            scores += [
                f"beats {name} {own['main_win_rate']:.0%}"
                for name, own in league.items()
                if name != "main" and not name.startswith("snapshot_")
            ]
        else:
            shown = {name: value for name, value in returns.items() if name or len(returns) == 1}
            scores = [f"{name or 'return'} {value:.2f}" for name, value in shown.items()] or [
                "no episode has ended yet"
            ]
        name = f"trial {trial_number(trial.trial_id)}  " if self.name_trials else ""
        self.print(
            f"{name}iteration {record['iteration']:<5d}{record['seconds']:6.0f} "
            f"s{record['steps']:>12,} steps"
            f"{rate:>9,.0f} steps/s   {'  '.join(scores)}",
        )


class Interrupt(tune.Stopper, tune.Callback):
    """After Ctrl-C, each trial ends its iteration and saves. A second one does not wait."""

    def __init__(self) -> None:
        self.asked = False
        self.trials: list[Any] = []

    def handle(self, *_: Any) -> None:
        if self.asked:
            raise KeyboardInterrupt
        self.asked = True
        print("Saving. Press Ctrl-C again to leave at once.", file=sys.stderr)

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self.trials = [(trial.status, trial.is_saving) for trial in trials]

    def __call__(self, trial_id: str, result: Any) -> bool:
        return self.asked

    def stop_all(self) -> bool:
        return self.asked and not any(
            status == "RUNNING" or saving for status, saving in self.trials
        )

    def __deepcopy__(self, memo: Any) -> "Interrupt":
        return self


class Session:
    """One call of `rllib-ext train`. Making it checks all that can be checked without Ray."""

    def __init__(
        self, experiment: Experiment, folders: list[str], out: Path, facts: dict[str, Any]
    ) -> None:
        self.experiment, self.folders, self.out, self.facts = experiment, folders, out, facts
        search.Goals(experiment.stop)
        self.keep = checkpoint_settings(experiment)["keep"]
        if experiment.baseline:
            script(experiment.baseline, "baseline")
        self.space = search.search_space(experiment)
        suffix = f"_resumed_{facts['resumes']:04d}" if facts["resumes"] else ""
        self.tune_config = search.tune_config(
            experiment,
            self.space,
            facts["search_seed"],
            trial_dirname_creator=lambda trial: f"trial_{trial_number(trial.trial_id)}{suffix}",
        )
        probes = search.probes(self.space)
        resumed = {trial: folder for trial, (folder, _) in newest_by_trial(out).items()}
        self.trainable = Trial.for_plan(
            Plan(experiment, has_many_agents(with_values(experiment, probes[0])), folders, resumed)
        )
        self.needs = [self.trainable.default_resource_request(values).bundles for values in probes]

    def run(self, address: str | None, scratch: Path, wait: bool, verbose: bool) -> bool:
        """Returns whether it was interrupted."""
        os.environ.update(TUNE_DISABLE_SIGINT_HANDLER="1", TUNE_DISABLE_STRICT_METRIC_CHECKING="1")
        try:
            cluster.connect(address, max(self.needs, key=len), self.folders, scratch, verbose)
            for needs in [] if wait else self.needs:
                cluster.require_room(needs)
            self.out.mkdir(parents=True, exist_ok=True)
            with FileLock(self.out / ".lock", timeout=0):
                (draft := self.out / f".{RUN_FILE}").write_text(json.dumps(self.facts, indent=1))
                draft.replace(self.out / RUN_FILE)
                results, interrupted = self._fit(verbose)
            errors = [result for result in results if result.error]
            # Still connected, since Ray removes a job's files once it is not.
            if trials := newest_by_trial(self.out):
                print(f"Checkpoint: {max(trials.values(), key=lambda pair: pair[1]['score'])[0]}")
                report.write(self.out, trials, with_baselines=not errors and not interrupted)
        except Timeout:
            raise SettingError(f"Another command is training in {self.out}.") from None
        finally:
            ray.shutdown()
        if errors:
            raise InputError(_explained(errors[0], len(errors), len(results)))
        return interrupted

    def _fit(self, verbose: bool) -> tuple[list[Any], bool]:
        interrupt = Interrupt()
        several = bool(self.space) or self.tune_config.num_samples > 1
        run_config = tune.RunConfig(
            name=self.out.name,
            storage_path=str(self.out.parent),
            stop=interrupt,
            callbacks=[Progress(several), interrupt],
            verbose=int(verbose),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=self.keep, checkpoint_at_end=True),
        )
        print(f"Training {self.experiment.run} on {self.experiment.env} in {self.out}", flush=True)
        tuner = tune.Tuner(
            self.trainable,
            param_space=self.space,
            tune_config=self.tune_config,
            run_config=run_config,
        )
        handlers = {
            number: signal.signal(number, interrupt.handle)
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            with (
                open(os.devnull, "w") as nowhere,
                redirect_stdout(sys.stdout if verbose else nowhere),
            ):
                return list(tuner.fit()), interrupt.asked
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _explained(result: Any, failed: int, trials: int) -> str:
    error = getattr(result.error, "cause", None) or result.error
    count = f"{failed} of {trials} trials failed. " if trials > 1 else ""
    if isinstance(error, InputError):
        return f"{count}{error}"
    if isinstance(error, OSError) and error.errno:
        return (
            f"{count}Cannot write a checkpoint or a result: {error}. "
            "The earlier checkpoints are kept."
        )
    summary = (str(error).strip().splitlines() or [""])[-1]
    return (
        f"{count}{type(error).__name__}: {summary}\nThe traceback is in "
        f"{Path(result.path) / 'error.txt'}."
    )
