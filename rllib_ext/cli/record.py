"""`rllib-ext record`"""

import argparse
import secrets
import time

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
        try:
            _play(tape)
        finally:
            say(f"{_progress(tape)} in {arguments.out}, with seed {seed}.")
    finally:
        collector.envs.close()
    return 0


def _play(tape: Tape) -> None:
    """A signal stops it between two rounds, where nothing is half done."""
    # Only now, as the experiment decides whether Ray loads TensorFlow.
    from rllib_ext.experiments.interrupts import Interrupt

    interrupt, due_at = Interrupt(), time.monotonic() + _SECONDS_TO_REPORT

    def between_rounds() -> None:
        nonlocal due_at
        if interrupt.asked:
            raise KeyboardInterrupt
        if time.monotonic() > due_at:
            due_at = time.monotonic() + _SECONDS_TO_REPORT
            say(f"{_progress(tape)} so far.", to_stderr=True)

    with interrupt.listening():
        tape.play(between_rounds)


def _progress(tape: Tape) -> str:
    own = tape.written
    text = f"Recorded {own.episodes:,} of {tape.episodes:,} episodes"
    if own.episodes:
        text += f" ({own.steps:,} steps, mean return {own.total_reward / own.episodes:.3f})"
    return text
