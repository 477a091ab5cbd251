"""A brief look at an environment and at the machine, from which default settings are chosen."""

import gc
import hashlib
import logging
import os
import random
import time
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import ray
import torch
from ray._private.utils import get_num_cpus

from rllib_ext.actions.kinds import FloatPart
from rllib_ext.errors import InputError
from rllib_ext.local_ray import usable_cores
from rllib_ext.models.encoder.boards import is_board
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Numbers
from rllib_ext.ragged.paths import ROWS
from rllib_ext.rollout.agents_vector import AgentsVectorGroup
from rllib_ext.rollout.collector import Collector
from rllib_ext.rollout.samplers import PolicySampler
from rllib_ext.rollout.stopwatch import Stopwatch
from rllib_ext.rollout.vector import VectorGroup

from .heuristics import RANDOM
from .playing import Lineup

logger = logging.getLogger(__name__)

#: How long a step takes, and in seconds where each class but the first begins.
PACES, _SECONDS = ("quick", "brisk", "moderate", "slow"), (1e-4, 4e-4, 4e-3)
#: Each look ends after so many rounds, or once it has had two and this many seconds.
_ROUNDS, _PATIENCE = 24, 0.25
_VECTOR_COPIES = 16
#: In bytes: where an observation counts as large, and what a worker's process needs.
_LARGE, _WORKER_MEMORY = 1000, 1 << 30


@dataclass(frozen=True)
class Probe:
    """Only coarse classes, so that a second look gives the same."""

    pace: str = "quick"
    #: Whether a step mostly waits, as for a simulator in another process.
    waits: bool = False
    #: 1 where a second copy fails or disturbs the first. A vector environment may fix its own.
    most_copies: int | None = None
    #: Whether a process cannot make it again, even after closing it.
    needs_own_process: bool = False
    is_vector: bool = False
    #: How many learning agents act in one step.
    agents: int = 1
    is_continuous: bool = False
    has_lists: bool = False
    #: Whether every learner sees a small image, as of a game's board.
    has_board: bool = False
    #: The numbers in the fields of an observation, with one row for each list.
    inputs: int = 0
    is_large: bool = False
    #: The rows in the longest list of the first observations, rounded up to a power of two.
    rows: int = 1
    cores: int = 1
    gpus: int = 0
    #: How many workers the memory holds.
    most_workers: int = 0


def probe(config: Any, plays: bool = True) -> Probe:
    """Plays at random in this process. Without `plays`, it only reads the spaces.

    The environment must have been made once before, so that a failure now is that of a second.
    """
    found = _probe(config, plays)
    if found.most_copies:
        gc.collect()  # An environment with no `close` lets go of its port or its lock only now.
    return found


class _NotMadeAgain(Exception):
    pass


def _probe(config: Any, plays: bool) -> Probe:
    found, lineup = _machine(), Lineup(config, stand_in=RANDOM)
    try:
        with _opened(lineup, 1) as first:
            found = _of_spaces(found, first, lineup.learners())
            is_compiled = getattr(first.envs.envs[0], "is_compiled", False)
            if is_compiled and isinstance(first.envs, AgentsVectorGroup):
                found = replace(found, agents=first.envs.envs[0].agents_at_once)
            if not plays or is_compiled:
                return found
            if not found.is_vector or found.most_copies:
                found, rounds = _timed(found, first, lineup)
        if found.is_vector and not found.most_copies:
            with _opened(lineup, _VECTOR_COPIES) as many:
                found, _ = _timed(found, many, lineup)
                found = replace(found, most_copies=1 if many.envs.num_envs == 1 else None)
        elif not found.is_vector and not _can_be_copied(lineup, _trace(first), rounds):
            found = replace(found, most_copies=1)
    except _NotMadeAgain:
        found = replace(found, most_copies=1, needs_own_process=True)
    except Exception as error:  # Training meets it again, and survives it or names it.
        logger.debug("The environment could not be timed: %r", error)
    return found


def _machine() -> Probe:
    cores, gpus = min(usable_cores(), int(get_num_cpus(True))), torch.cuda.device_count()
    if ray.is_initialized():  # It may have been given less than this machine has, or told of more.
        offered = ray.cluster_resources()
        cores, gpus = min(cores, int(offered.get("CPU", 0))), min(gpus, int(offered.get("GPU", 0)))
    most_workers = max(psutil.virtual_memory().total // _WORKER_MEMORY - 2, 0)
    return Probe(cores=max(cores, 1), gpus=gpus, most_workers=most_workers)


@contextmanager
def _opened(lineup: Lineup, copies: int, seed: int = 0) -> Iterator[Collector]:
    try:
        collector = lineup.collector(copies, seed)
    except InputError:
        raise
    except Exception as error:
        raise _NotMadeAgain from error
    collector.start_surveys()
    try:
        yield collector
    finally:
        collector.envs.close()


def _of_spaces(found: Probe, collector: Collector, learners: list[str]) -> Probe:
    samplers = [collector.samplers[name] for name in learners]
    columns = max((sampler.layout.columns for sampler in samplers), key=len)
    envs = collector.envs
    return replace(
        found,
        is_vector=isinstance(envs, VectorGroup | AgentsVectorGroup),
        most_copies=envs.num_envs if envs.num_envs > 1 else None,
        is_continuous=all(isinstance(p, FloatPart) for s in samplers for p in s.choices.leaf_parts),
        has_lists=any(column.holds_lengths for column in columns),
        has_board=all(map(_has_board, samplers)),
        inputs=sum(column.size for column in columns),
    )


def _has_board(sampler: PolicySampler) -> bool:
    return any(
        isinstance(node, Numbers)
        and is_board(node)
        and ROWS not in path
        and not sampler.choices.is_mask(path)
        for path, node in walk(sampler.layout.root)
    )


def _timed(found: Probe, collector: Collector, lineup: Lineup) -> tuple[Probe, int]:
    """Also gives the number of rounds that were played."""
    collector.envs.envs[0] = watch = Stopwatch(collector.envs.envs[0])
    rounds, started = 0, time.monotonic()
    while rounds < 2 or (rounds < _ROUNDS and time.monotonic() - started < _PATIENCE):
        collector.collect_steps(1)
        rounds += 1
        if rounds == 1:
            surveys = [collector.surveys[name] for name in lineup.learners()]
            agents = max(sum(own.steps for own in surveys) // collector.envs.num_envs, 1)
            rows = max((_rows(sample) for own in surveys if (sample := own.sample())), default=1)
    # Medians, since a first call may load things, and any may be interrupted.
    steps, resets = watch.seconds["step"], watch.seconds["reset"][1:]
    seconds = median(steps) + (median(resets) * len(resets) / len(steps) if resets else 0)
    pace = _steady(seconds / collector.envs.num_envs, lineup.config)
    # Workers would gain little: a batch's time is mostly fixed, and many agents' is the learner's.
    if pace == "brisk" and (found.is_vector or agents > 1):
        pace = "quick"
    samples = [sample for own in surveys if (sample := own.sample())]
    return replace(
        found,
        pace=pace,
        waits=pace == "slow" and watch.working < 0.1 * watch.total,
        agents=agents,
        rows=rows,
        is_large=any(sample.take(np.arange(1)).nbytes >= _LARGE for sample in samples),
    ), rounds


def _rows(sample: RaggedBatch) -> int:
    most = max(sample.items(column.within) for column in sample.columns) // len(sample)
    return 1 << (most - 1).bit_length()


def _steady(seconds: float, config: Any) -> str:
    """A timing near the border of two classes keeps the last answer, so that a run repeats."""
    first, own, last = (bisect(_SECONDS, seconds * factor) for factor in (1 / 2.5, 1, 2.5))
    pace, near = PACES[own], PACES[first : last + 1]
    if len(near) == 1:
        return pace
    name = repr((getattr(config.env, "__qualname__", config.env), config.env_config)).encode()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rllib-ext")
    file = folder / f"pace-{hashlib.sha256(name).hexdigest()[:16]}"
    try:
        if file.exists() and (earlier := file.read_text("ascii", "replace")) in near:
            return earlier
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(pace)
    except OSError as error:
        logger.warning("The next run may get other default settings than this one: %s", error)
    return pace


def _can_be_copied(lineup: Lineup, alone: list[bytes], rounds: int) -> bool:
    """Whether a copy plays the same beside another as it did `alone`, unless it never repeats."""
    with _opened(lineup, 1) as first:
        try:
            with _opened(lineup, 1, seed=1) as second:
                for _ in range(rounds):
                    first.collect_steps(1)
                    states: Any = random.getstate(), np.random.get_state()
                    second.collect_steps(1)
                    random.setstate(states[0])  # To share these does no harm.
                    np.random.set_state(states[1])
        except Exception:
            return False
    if _trace(first) == alone:
        return True
    with _opened(lineup, 1) as again:
        for _ in range(rounds):
            again.collect_steps(1)
    return _trace(again) != alone


def _trace(collector: Collector) -> list[bytes]:
    samples = filter(None, (survey.sample() for survey in collector.surveys.values()))
    return [array.tobytes() for sample in samples for array in sample.arrays]
