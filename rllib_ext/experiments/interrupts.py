"""Ctrl-C, SIGTERM and a lost terminal each save the run, and then stop it."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import tune

from rllib_ext.console import say

_HANGUP = [signal.SIGHUP] if hasattr(signal, "SIGHUP") else []


class Interrupt(tune.Stopper, tune.Callback):
    """Each trial ends its iteration and saves. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.asked = False
        self.trials: list[Any] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Under nohup, a hangup is to change nothing.
        hangup = [number for number in _HANGUP if signal.getsignal(number) != signal.SIG_IGN]
        numbers = (signal.SIGINT, signal.SIGTERM, *hangup)
        handlers = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: Any) -> None:
        if self.asked and number not in _HANGUP:  # A terminal and its shell each send a hangup.
            raise KeyboardInterrupt
        self.asked = True
        say("Saving. Press Ctrl-C again to leave at once.", to_stderr=True)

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


@contextmanager
def children_outlast_hangups() -> Iterator[None]:
    """The processes started within keep SIGHUP blocked, so that they are there to save the run."""
    if _HANGUP:
        signal.pthread_sigmask(signal.SIG_BLOCK, _HANGUP)
    try:
        yield
    finally:
        if _HANGUP:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _HANGUP)
