"""The lines that `rllib-ext train` prints while it runs."""

import time
from typing import Any

from ray import tune

from rllib_ext.console import say
from rllib_ext.rllib.imitation.phases import IMITATING

from .history import phase_of, record_of
from .run_folder import trial_number
from .search import as_shown

_SECONDS_BETWEEN = 2


class Progress(tune.Callback):
    """A line for each trial, at most every other second."""

    def __init__(self, name_trials: bool) -> None:
        self.name_trials = name_trials
        self.shown: dict[str, tuple[float, dict[str, Any]]] = {}
        #: By trial, the last that were known. An iteration in which no episode ends has none.
        self.returns: dict[str, dict[str, float]] = {}
        self.has_shown_traceback = False
        #: By trial, the searched values that were last shown. PBT changes them.
        self.values: dict[str, str] = {}
        self.advised: set[tuple[str, str]] = set()

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        record = record_of(result)
        name = f"trial {trial_number(trial.trial_id)}  " if self.name_trials else ""
        values = "  ".join(map(_searched, trial.config.items()))
        if values != self.values.get(trial.trial_id, ""):
            self.values[trial.trial_id] = values
            say(f"{name}{values}")
        for line in result.get("started_from", ()):
            say(f"{name}{line}")
        for key, text in result.get("advice", ()):
            if (trial.trial_id, key) not in self.advised:
                self.advised.add((trial.trial_id, key))
                say(f"{name}Note: {text}")
        returns = self.returns[trial.trial_id] = record["returns"] or self.returns.get(
            trial.trial_id, {}
        )
        if not self.has_shown_traceback and (
            trace := result.get("errors", {}).get("first_traceback")
        ):
            self.has_shown_traceback = True
            say(
                f"An environment failed, and its episode was dropped:\n{trace.rstrip()}",
                to_stderr=True,
            )
        shown_at, before = self.shown.get(trial.trial_id, (0.0, {}))
        is_news = result.get("done") or phase_of(record) != phase_of(before)
        if time.monotonic() - shown_at < _SECONDS_BETWEEN and not is_news:
            return
        if (
            not before
            or before["seconds"] >= record["seconds"]
            or before["steps"] > record["steps"]
        ):
            before = {"steps": 0, "seconds": 0.0}
        self.shown[trial.trial_id] = time.monotonic(), record
        rate = (record["steps"] - before["steps"]) / (record["seconds"] - before["seconds"])
        notes = _standings(result.get("league", {})) or _returns(returns)
        notes += _guidance(record)
        for key, words in (
            ("errors", "failures of environments"),
            ("restarts", "workers restarted"),
        ):
            notes += [f"{words} {record[key]:,}"] if record[key] else []
        say(
            f"{name}iteration {record['iteration']:<5d}{record['seconds']:6.0f} "
            f"s{record['steps']:>12,} steps{rate:>9,.0f} steps/s   {'  '.join(notes)}"
        )


def _searched(pair: tuple[str, Any]) -> str:
    return "=".join(as_shown(*pair))


def _guidance(record: dict[str, Any]) -> list[str]:
    own = record.get("imitation", {})
    notes = [phase_of(record)]
    if own.get("teacher_share"):
        notes.append(f"teacher plays {own['teacher_share']:.0%}")
    if "agreement" in own:
        notes.append(f"agreement {own['agreement']:.0%}")
    if "held_out_loss" in own and own["phase"] == IMITATING:
        notes.append(f"held-out loss {own['held_out_loss']:.3f}")
    return list(filter(None, notes))


def _standings(league: dict[str, Any]) -> list[str]:
    """Nothing where no side wins."""
    if not (rated := [name for name, own in league.items() if "main_win_rate" in own]):
        return []
    return ([f"elo {league['main']['elo']:.0f}"] if "main" in league else []) + [
        f"beats {name} {league[name]['main_win_rate']:.0%}"
        for name in rated
        if "snapshot_" not in name
    ]


def _returns(returns: dict[str, float]) -> list[str]:
    shown = {name: value for name, value in returns.items() if name or len(returns) == 1}
    return [f"{name or 'return'} {value:.2f}" for name, value in shown.items()] or [
        "no episode has ended yet"
    ]
