"""`rllib-ext record`"""

import argparse
import secrets
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rllib_ext.console import say
from rllib_ext.experiments.evaluation import lineup_of
from rllib_ext.recording.taping import Tape

from .evaluate import players

_SECONDS_TO_REPORT = 10


def run(arguments: argparse.Namespace) -> int:
    lineup = lineup_of(
        **players(arguments), deterministic=arguments.deterministic, max_steps=arguments.max_steps
    )
    # With a fixed seed, a second recording into the folder would repeat the first.
    seed = secrets.randbelow(10**9) if arguments.seed is None else arguments.seed
    collector = lineup.collector(arguments.episodes, seed)
    try:
        tape = Tape(collector, arguments.episodes, arguments.out)
        watch = _Watch(tape)
        try:
            with watch.listening():
                tape.play(watch.between_rounds)
        finally:
            say(f"{_progress(tape)} in {arguments.out}, with seed {seed}.")
    finally:
        collector.envs.close()
    return 0


def _progress(tape: Tape) -> str:
    own = tape.written
    text = f"Recorded {own.episodes:,} of {tape.episodes:,} episodes"
    if own.episodes:
        text += f" ({own.steps:,} steps, mean return {own.total_reward / own.episodes:.3f})"
    return text


class _Watch:
    """Reports progress, and stops between two rounds, where nothing is half done."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.is_asked_to_stop = tape, False
        self.due_at = time.monotonic() + _SECONDS_TO_REPORT

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGINT, signal.SIGTERM)
        handlers = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _handle(self, number: int, frame: Any) -> None:
        if self.is_asked_to_stop:  # An environment may hang.
            raise KeyboardInterrupt
        self.is_asked_to_stop = True

    def between_rounds(self) -> None:
        if self.is_asked_to_stop:
            raise KeyboardInterrupt
        if time.monotonic() > self.due_at:
            self.due_at = time.monotonic() + _SECONDS_TO_REPORT
            say(f"{_progress(self.tape)} so far.", to_stderr=True)
