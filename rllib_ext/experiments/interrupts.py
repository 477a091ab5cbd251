"""Ctrl-C, SIGTERM and a lost terminal each save the run, and then stop it."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import tune

from rllib_ext.console import say

_HANGUP = [signal.SIGHUP] if hasattr(signal, "SIGHUP") else []
_OF_TERMINAL = [signal.SIGINT, *_HANGUP]


class Interrupt(tune.Stopper, tune.Callback):
    """Each trial ends its iteration and saves. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.asked = False
        self.trials: list[Any] = []
        self._owner = os.getpid()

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
        if os.getpid() != self._owner:  # An environment has forked, and now ends its child.
            raise SystemExit(128 + number)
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
def children_outlast_signals() -> Iterator[None]:
    """A terminal signals all its processes, but Ray's and a simulator's are needed to save the run.

    Those started within inherit this thread's mask, which blocks the signals. So they reach another
    thread, which wakes this one from any wait, for Python to run their handlers.
    """
    if not _HANGUP:
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    handler, wakeup = signal.signal(signal.SIGURG, lambda *_: None), signal.set_wakeup_fd(writer)
    (waker := threading.Thread(target=_wake, args=(reader, threading.get_ident()))).start()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _OF_TERMINAL)
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup)
        os.write(writer, b"\0")  # A forked child may hold the pipe open.
        waker.join()
        os.close(writer)
        signal.signal(signal.SIGURG, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _wake(reader: int, thread: int) -> None:
    with open(reader, "rb", buffering=0) as numbers:
        while number := numbers.read(1)[0]:
            if number in _OF_TERMINAL:
                signal.pthread_kill(thread, signal.SIGURG)
