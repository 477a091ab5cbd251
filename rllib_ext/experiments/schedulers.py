"""Tune's schedulers, with what they know kept in the run's folder, for `--resume`."""

import json
from pathlib import Path
from typing import Any

from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining, TrialScheduler

from rllib_ext.errors import FormatError

from .run_folder import trial_number, write_whole

_FILE = "scheduler.json"


class Resumable(TrialScheduler):
    """Tune's class follows in the MRO. Trials are known by number, as their ids change."""

    _path: Path | None = None

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        #: By the number of a trial, as text, what is known of it.
        self._known: dict[str, dict[str, Any]] = {}
        self._values: dict[int, dict[str, Any]] = {}

    def continue_in(self, run: Path, values: dict[int, dict[str, Any]]) -> None:
        """`values` are the searched values of the trials' checkpoints."""
        self._path, self._values = run / _FILE, values
        if self._path.exists():
            try:
                self._known = dict(json.loads(self._path.read_bytes())["trials"])
            except (KeyError, TypeError, ValueError) as error:
                raise FormatError(f"{self._path} is damaged: {error!r}") from None

    @property
    def stopped(self) -> set[int]:
        """The trials that it has ended."""
        return {int(number) for number, known in self._known.items() if known["stopped"]}

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        super().on_trial_add(tune_controller, trial)
        self._restore(trial, self._known.get(str(trial_number(trial.trial_id))))

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision: str = super().on_trial_result(tune_controller, trial, result)
        known = {**self._facts(trial), "stopped": decision == self.STOP}
        number = str(trial_number(trial.trial_id))
        if self._path and known != self._known.get(number):
            self._known[number] = known
            write_whole(self._path, json.dumps({"format_version": 1, "trials": self._known}))
        return decision

    def _facts(self, trial: Any) -> dict[str, Any]:
        raise NotImplementedError

    def _restore(self, trial: Any, known: dict[str, Any] | None) -> None:
        raise NotImplementedError


class ResumableASHA(Resumable, ASHAScheduler):
    def continue_in(self, run: Path, values: dict[int, dict[str, Any]]) -> None:
        super().continue_in(run, values)
        for number, known in self._known.items():  # Also of trials that Tune adds only later.
            rungs = self._brackets[known["bracket"]]._rungs
            for (_, scores), score in zip(rungs, known["scores"], strict=True):
                if score is not None:
                    scores[number] = score

    def _facts(self, trial: Any) -> dict[str, Any]:
        bracket = self._trial_info[trial.trial_id]
        scores = [scores.get(trial.trial_id) for _, scores in bracket._rungs]
        return {"bracket": self._brackets.index(bracket), "scores": scores}

    def _restore(self, trial: Any, known: dict[str, Any] | None) -> None:
        if known:
            bracket = self._trial_info[trial.trial_id] = self._brackets[known["bracket"]]
            for _, scores in bracket._rungs:
                if (number := str(trial_number(trial.trial_id))) in scores:
                    scores[trial.trial_id] = scores.pop(number)


class ResumablePBT(Resumable, PopulationBasedTraining):
    _KEPT = ("last_score", "last_perturbation_time", "last_train_time")

    def _facts(self, trial: Any) -> dict[str, Any]:
        return {name: getattr(self._trial_state[trial], name) for name in self._KEPT}

    def _restore(self, trial: Any, known: dict[str, Any] | None) -> None:
        trial.config.update(self._values.get(trial_number(trial.trial_id), {}))
        if known:
            vars(self._trial_state[trial]).update({name: known[name] for name in self._KEPT})
