"""Brings a user's mistake from a remote worker to the driver.

RLlib takes any error on a worker for a crash: it logs it, waits a minute and starts the worker
again, for ever. No restart cures an `InputError`, so the worker returns it instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from rllib_ext.errors import InputError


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


class ReportsInputErrors:
    """A base for workers, ahead of RLlib's class."""

    _failed_start: Failure | None = None

    @contextmanager
    def _starting(self, is_remote: bool) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not is_remote:
                raise
            self._failed_start = Failure(error)

    def _guarded(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._failed_start is not None:
            return self._failed_start
        try:
            return function(*args, **kwargs)
        except InputError as error:
            return Failure(error)

    def apply(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def guarded(worker: Any) -> Any:
            return self._guarded(func, worker, *args, **kwargs)

        return super().apply(guarded)  # type: ignore[misc]

    def sample_get_state_and_metrics(self) -> Any:
        return self._guarded(super().sample_get_state_and_metrics)  # type: ignore[misc]
