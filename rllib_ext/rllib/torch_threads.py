"""Keeps torch's threads from spinning while other programs need the cores.

Between operations, GNU OpenMP's threads spin for milliseconds. Beside one busy process, that makes
a small network learn thirty times more slowly. Its variables for this are read when torch loads,
but it also stops spinning whenever it has more threads than there are cores. So an idle team of
threads serves as a switch. The number of threads that work, and so every result, stays the same.
"""

import os
import threading
import time
from functools import cache

import psutil
import torch

#: The least seconds between looks, as the system counts in hundredths.
_INTERVAL = 0.25
#: The share of a core that others may take from torch's threads unheeded.
_TOLERATED = 0.15
_VARIABLES = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}


class SpinGuard:
    def __init__(self) -> None:
        self.cores = sorted(os.sched_getaffinity(0))
        self._release: threading.Event | None = None
        self._last = time.monotonic(), self._seconds_of_others()
        self.stop_spinning()  # Until the machine is known to be free.

    def look(self) -> None:
        if (elapsed := time.monotonic() - self._last[0]) < _INTERVAL:
            return
        before, self._last = self._last[1], (time.monotonic(), self._seconds_of_others())
        spare = len(self.cores) - torch.get_num_threads()
        if (self._last[1] - before) / elapsed > spare + _TOLERATED:
            self.stop_spinning()
        elif self._release:
            self._release.set()
            self._release = None

    def _seconds_of_others(self) -> float:
        times = psutil.cpu_times(percpu=True)
        own = [times[core] for core in self.cores if core < len(times)]
        return float(sum(t.user + t.nice + t.system for t in own)) - time.process_time()

    def stop_spinning(self) -> None:
        if self._release:
            return
        threads, has_team = torch.get_num_threads(), threading.Event()
        self._release = release = threading.Event()

        def hold_a_team() -> None:
            try:
                torch.get_num_threads()  # A thread's first call would undo the next.
                torch.set_num_threads(len(self.cores) + 1)
                torch.zeros(1 << 16, device="cpu").add_(1)
            finally:
                has_team.set()
            release.wait()

        threading.Thread(target=hold_a_team, name="idle-team", daemon=True).start()
        has_team.wait()
        torch.set_num_threads(threads)


_guard = cache(SpinGuard)


def share_cores() -> None:
    """To be called before each step of training."""
    if psutil.LINUX and torch.get_num_threads() > 1 and not _VARIABLES & os.environ.keys():
        _guard().look()
