"""Times an environment's own calls."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any


class Stopwatch:
    """Times each `reset` and `step` of `env`, which it wraps."""

    def __init__(self, env: Any) -> None:
        self.seconds: dict[str, list[float]] = {"reset": [], "step": []}
        #: The seconds of those calls in which this process was on a core.
        self.working = 0.0
        self._env = env
        for name, seconds in self.seconds.items():
            setattr(self, name, partial(self._timed, getattr(env, name), seconds))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    @property
    def total(self) -> float:
        return sum(map(sum, self.seconds.values()))

    def _timed(
        self, call: Callable[..., Any], seconds: list[float], *args: Any, **more: Any
    ) -> Any:
        worked, started = time.process_time(), time.perf_counter()
        try:
            return call(*args, **more)
        finally:
            seconds.append(time.perf_counter() - started)
            self.working += time.process_time() - worked
