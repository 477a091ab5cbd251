"""Runs a lone trial in this process, which saves starting an actor that imports everything again.

It drives the same `Trial` and the same callbacks as Tune would, and leaves the same trial folder.
"""

import os
import random
import secrets
import shutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from ray.tune.callback import CallbackList
from ray.tune.result import TRIAL_INFO
from ray.tune.trainable import trainable

from rllib_ext.console import muted, say
from rllib_ext.local_ray import children_reaped

from .interrupts import Interrupt, children_outlast_signals
from .run_folder import ERROR_FILE
from .trial import Trial


@dataclass(eq=False)
class _Record:
    """As much of Tune's record of a trial as callbacks read."""

    local_path: str
    trial_id: str = field(default_factory=lambda: f"{secrets.token_hex(3)[:5]}_00000")
    config: dict[str, Any] = field(default_factory=dict)
    evaluated_params = checkpoint = None

    def init_local_path(self) -> None:
        os.makedirs(self.local_path, exist_ok=True)


@contextmanager
def as_an_actor(cpus: float, scratch: Path, verbose: bool) -> Iterator[None]:
    """Gives this process what a trial would have in an actor of Ray's with so many CPUs."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(threads := max(int(cpus), 1))
        os.environ["OMP_NUM_THREADS"] = str(threads)
    # The probe's seed may have reached these through the environment.
    random.seed()
    np.random.seed()
    torch.seed()
    with (
        nullcontext() if verbose else muted(),
        children_outlast_signals(),
        children_reaped(),
        patch.object(trainable, "DEFAULT_STORAGE_PATH", str(scratch)),
    ):
        yield


def fit(
    kind: type[Trial], folder: Path, callbacks: Sequence[Any], interrupt: Interrupt
) -> BaseException | None:
    """Train until a goal or an interrupt, and return the error that ended it instead, if any."""
    record, listeners = _Record(str(folder)), CallbackList(callbacks)
    about: dict[str, Any] = {"iteration": 0, "trials": [record], "trial": record}
    checkpoints = (folder / f"checkpoint_{number:06d}" for number in count())
    record.init_local_path()
    listeners.on_trial_start(**about)
    trial, failure, is_done = None, None, False
    try:
        trial = kind({TRIAL_INFO: record})
        while not is_done:
            result = trial.train()
            is_done = result["done"] = result["done"] or interrupt.asked
            listeners.on_trial_result(result=result, **about)
            if is_done or result["should_checkpoint"]:
                _save(trial, next(checkpoints))
                listeners.on_checkpoint(checkpoint=None, **about)
    except (Exception, SystemExit) as error:
        failure = error
        (folder / ERROR_FILE).write_text(traceback.format_exc(), "utf-8")
    (listeners.on_trial_error if failure else listeners.on_trial_complete)(**about)
    try:
        if trial:
            trial.stop()
    except Exception as error:  # The run is whole, and its report is still to be written.
        say(f"The trial could not be closed: {error!r}", to_stderr=True)
    return failure


def _save(trial: Trial, folder: Path) -> None:
    """The folder gets its name once it is whole."""
    (draft := folder.with_name(f".{folder.name}")).mkdir()
    try:
        trial.save_checkpoint(str(draft))
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
