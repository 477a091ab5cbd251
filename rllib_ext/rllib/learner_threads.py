"""APPO and IMPALA learn in threads. If one raises, RLlib waits for it for ever."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

_POLL_SECONDS = 0.5


def watch_learner_thread(thread: Any) -> Callable[[], None]:
    """ModelV2's. Each wait for it raises its error, and so does the check that is returned."""
    check = _checker([thread, *filter(None, [getattr(thread, "loader_thread", None)])])
    _poll_puts(thread.inqueue, check)
    return check


def watch_learner(learner: Any) -> None:
    """An RLModule's learner. Each wait for its threads raises their error."""
    check = _checker([learner._learner_thread, *getattr(learner, "_gpu_loader_threads", ())])
    for inbox in (learner._gpu_loader_in_queue, learner._learner_thread_in_queue):
        if isinstance(inbox, queue.Queue):
            _poll_puts(inbox, check)
    wait = learner._agg_event.wait

    def polling_wait() -> bool:
        while not wait(_POLL_SECONDS):
            check()
        return True

    learner._agg_event.wait = polling_wait


def _checker(threads: Sequence[threading.Thread]) -> Callable[[], None]:
    _keep_errors_on_threads()

    def check() -> None:
        for thread in threads:
            if error := getattr(thread, "error", None):
                raise error

    return check


def _keep_errors_on_threads() -> None:
    report = threading.excepthook
    if getattr(report, "__module__", None) == __name__:
        return

    def keep(failure: Any) -> None:
        if type(failure.thread).__module__.startswith("ray.rllib."):
            failure.thread.error = failure.exc_value
        report(failure)

    threading.excepthook = keep


def _poll_puts(inbox: Any, check: Callable[[], None]) -> None:
    put = inbox.put

    def polling_put(item: Any, block: bool = True, timeout: float | None = None) -> Any:
        while block and timeout is None:
            try:
                return put(item, timeout=_POLL_SECONDS)
            except queue.Full:
                check()
        return put(item, block, timeout)

    inbox.put = polling_put
