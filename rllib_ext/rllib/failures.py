"""What a remote worker does when something goes wrong.

RLlib takes any error on a worker for a crash: it logs it, waits a minute and starts the worker
again, for ever. No restart cures an `InputError`, so the worker returns that instead. RLlib never
restarts a worker that hangs, and may not notice one that Ray has restarted without its weights.
"""

import faulthandler
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import ray

from rllib_ext.errors import InputError
from rllib_ext.rollout.collector import Collector
from rllib_ext.rollout.groups import MAX_RESTARTS, Errors

from .supervision import install

#: How many times longer than a step an environment's first reset may take: it may start a program.
_START_ALLOWANCE = 10


class Failure:
    """Stands in for a worker's result, and raises the error on any use."""

    def __init__(self, error: InputError) -> None:
        self._error = error

    def _raise(self, *args: Any) -> NoReturn:
        raise self._error

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Pickle and Ray probe for special attributes.
            raise AttributeError(name)
        self._raise()

    __getitem__ = __iter__ = __contains__ = __len__ = _raise


class MissingWeights(ray.exceptions.RayError):
    """Makes RLlib take the worker for unhealthy, and so send it its whole state."""


class RemoteWorker:
    """A base for workers, ahead of RLlib's class."""

    config: Any
    worker_index: Any
    collector: Collector | None
    #: That of a curriculum which its environments were last switched to.
    stage: int | None = None
    _errors_reported = _errors_taken = 0
    _failed_start: Failure | None = None
    #: Until a worker that Ray restarted has been sent every policy's weights.
    _awaits_weights = False

    @contextmanager
    def _starting(self, is_remote: bool) -> Iterator[None]:
        install()  # A config of format 1 does not ask for it.
        if is_remote and ray.get_runtime_context().get_actor_id():
            self._awaits_weights = ray.get_runtime_context().was_current_actor_reconstructed
        try:
            yield
        except InputError as error:
            if not is_remote:
                raise
            self._failed_start = Failure(error)
        if is_remote:
            gc.freeze()  # Or each full collection would walk all that the libraries have loaded.

    def sample(self, **kwargs: Any) -> Any:
        """On a remote worker, an error of a callback or a model counts as an environment's does."""
        if self._awaits_weights:
            raise MissingWeights("This worker was restarted, and has no weights yet.")
        sample, collector = super().sample, self.collector  # type: ignore[misc]
        if not (self.worker_index and collector and self.config.restart_failed_env_runners):
            return sample(**kwargs)
        for _ in range(MAX_RESTARTS + 1):
            try:
                return sample(**kwargs)
            except InputError:
                raise
            except Exception as error:
                collector.envs.errors.note(last := error)
                collector.needs_reset = True
        trace = "".join(traceback.format_exception(last, limit=-2)).rstrip()
        raise InputError(f"Worker {self.worker_index} keeps failing.\n{trace}") from last

    def _watched(self) -> AbstractContextManager[None]:
        """Around each use of the collector."""
        limit = self.config.sample_timeout_s
        return (
            _watchdog(self.collector, limit)
            if self.collector and self.worker_index and limit
            else nullcontext()
        )

    def take_errors(self) -> tuple[int, str]:
        """How many were survived since the last call, and the first one's traceback."""
        errors = self.collector.envs.errors if self.collector else Errors()
        before, self._errors_taken = self._errors_taken, errors.count
        return max(errors.count - before, 0), errors.first_traceback

    def _new_errors(self) -> int:
        """How many RLlib's metrics have yet to count."""
        assert self.collector
        before, self._errors_reported = self._errors_reported, self.collector.envs.errors.count
        return max(self._errors_reported - before, 0)

    def _guarded(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._failed_start is not None:
            return self._failed_start
        try:
            return function(*args, **kwargs)
        except InputError as error:
            return Failure(error)

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._awaits_weights:  # RLlib's own would end the process on any error.
            return self._guarded(func, self, *args, **kwargs)
        return super().apply(lambda worker: self._guarded(func, worker, *args, **kwargs))  # type: ignore[misc]

    def sample_get_state_and_metrics(self) -> Any:
        return self._guarded(super().sample_get_state_and_metrics)  # type: ignore[misc]


@contextmanager
def _watchdog(collector: Collector, limit: float) -> Iterator[None]:
    """End the process, for Ray to restart, if one call of an environment outlasts `limit` seconds.

    `faulthandler` does it, as a call that hangs may hold Python's lock.
    """
    envs, period, finished = collector.envs, min(limit / 2, 1.0), threading.Event()

    def arm() -> int:
        seconds = limit * (_START_ALLOWANCE if collector.is_starting else 1) + period
        faulthandler.dump_traceback_later(seconds, file=sys.__stderr__ or 2, exit=True)
        return envs.calls

    def watch(calls: int) -> None:
        while not finished.wait(period):
            calls = calls if calls == envs.calls else arm()

    thread = threading.Thread(target=watch, args=(arm(),), daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        faulthandler.cancel_dump_traceback_later()
