"""Printing that a closed pipe or a lost terminal cannot turn into a lost run."""

import os
import sys
from collections.abc import Sequence


def say(line: str, to_stderr: bool = False) -> None:
    """It also gets past the silencing of Tune."""
    stream = sys.__stderr__ if to_stderr else sys.__stdout__
    if stream is None:
        return
    try:
        print(line, file=stream, flush=True)
    except OSError:  # Later writes, Python's own at exit too, must not fail either.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
