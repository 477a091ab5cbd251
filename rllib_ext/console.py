"""Printing that a closed pipe or a lost terminal cannot turn into a lost run."""

import faulthandler
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO


def say(line: str, to_stderr: bool = False) -> None:
    """It also gets past the silencing of Tune."""
    stream = sys.__stderr__ if to_stderr else sys.__stdout__
    if stream is None:
        return
    try:
        print(line, file=stream, flush=True)
    except OSError:  # Later writes, Python's own at exit too, must not fail either.
        _send_nowhere(stream)


def _send_nowhere(stream: TextIO) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def muted() -> Iterator[None]:
    """Within, only `say` and a crash are heard: not `print`, compiled code or child processes."""
    with _diverted("__stdout__"), _diverted("__stderr__"):
        if sys.__stderr__:
            faulthandler.enable(sys.__stderr__, all_threads=False)
        try:
            yield
        finally:
            faulthandler.disable()


@contextmanager
def _diverted(name: str) -> Iterator[None]:
    """The stream that `sys` has by this name writes nowhere, and a copy of it takes the name."""
    if (stream := getattr(sys, name)) is None:
        yield
        return
    with suppress(OSError):
        stream.flush()
    with open(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors=stream.errors) as copy:
        setattr(sys, name, copy)
        _send_nowhere(stream)
        try:
            yield
        finally:
            stream.flush()
            os.dup2(copy.fileno(), stream.fileno())
            setattr(sys, name, stream)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
