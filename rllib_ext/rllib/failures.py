"""What a remote worker does when something goes wrong.

RLlib takes any error on a worker for a crash: it logs it, waits a minute and starts the worker
again, for ever. No restart cures an `InputError`, so the worker returns that instead. RLlib never
restarts a worker that hangs, and may not notice one that Ray has restarted without its weights.
"""

import faulthandler
import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import ray

from rllib_ext.errors import InputError
from rllib_ext.rollout.collector import Collector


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
    _failed_start: Failure | None = None
    #: Until a worker that Ray restarted has been sent every policy's weights.
    _awaits_weights = False

    @contextmanager
    def _starting(self, is_remote: bool) -> Iterator[None]:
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

    @contextmanager
    def _sampling(self, collector: Collector) -> Iterator[None]:
        """End a remote worker, for Ray to restart, if one step takes longer than a sample may."""
        if self._awaits_weights:
            raise MissingWeights("This worker was restarted, and has no weights yet.")
        limit, armed_at = self.config.sample_timeout_s, 0.0
        if not (limit and self.worker_index and self.config.restart_failed_env_runners):
            yield
            return

        def heartbeat() -> None:
            nonlocal armed_at
            if time.monotonic() > armed_at + 1:  # Arming starts a thread.
                armed_at = time.monotonic()
                faulthandler.dump_traceback_later(limit + 1, file=sys.__stderr__ or 2, exit=True)

        collector.heartbeat = heartbeat
        heartbeat()
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()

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
