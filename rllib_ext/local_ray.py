"""Starts a Ray that stays on this machine, and that ends with this process."""

import atexit
import ipaddress
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from .errors import SettingError

#: What the Ray that this process started was given.
_options: dict[str, Any] = {}
_is_postponed = False


def start_local_ray(**options: Any) -> None:
    """Start a Ray that listens on loopback only, contacts nothing outside, and ends on exit.

    A plain `ray.init()` listens on every interface, and asks cloud metadata addresses. A configured
    algorithm that finds no Ray calls this by itself. If such a Ray is running already, it is kept.

    Args:
        **options: The arguments of `ray.init`, such as `num_cpus`.

    Raises:
        SettingError: If a Ray is running with other options, or not on loopback.

    Example:
        >>> import ray
        >>> start_local_ray()
        >>> ray.is_initialized()
        True
    """
    import ray
    from ray._private import node

    if ray.is_initialized():
        other = [name for name, value in options.items() if _options.get(name, ()) != value]
        if other or not is_on_loopback():
            why = f"with another {' and '.join(other)}" if other else "and not on loopback"
            raise SettingError(f"Ray is running already, {why}. Call ray.shutdown() first.")
        return
    _keep_to_loopback()

    def skip(self: Any, **_: Any) -> None:
        self._webui_url = ""

    # With the dashboard off, its process runs only to ask cloud metadata addresses.
    with children_reaped(), patch.object(node.Node, "start_api_server", skip):
        ray.init(address="local", include_dashboard=False, **options)
    _options.clear()
    _options.update(options)


def start_lean_ray(*, log_to_driver: bool, **options: Any) -> None:
    """`start_local_ray`, without the processes that only a cluster or a dashboard has a use for.

    Each would take half a second or more of a core, to import Ray.
    """
    from ray._private import node, utils

    unused = ["start_monitor"] + ["start_log_monitor"] * (not log_to_driver)
    skipped: dict[str, Any] = dict.fromkeys(unused, lambda self: None)
    with (
        patch.multiple(node.Node, **skipped),
        # The agent then runs as it does where `ray[default]` is not installed.
        patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        start_local_ray(
            log_to_driver=log_to_driver,
            _system_config={"prestart_worker_first_driver": False},
            **options,
        )


def _keep_to_loopback() -> None:
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    from ray._private import ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # It is read at import, which may be past.


@contextmanager
def postponed(start: Callable[[], None]) -> Iterator[ExitStack]:
    """Within, no Ray starts until a call needs one. Then the stack is closed, and `start` runs."""
    import ray

    def init(*args: Any, **kwargs: Any) -> None:
        until_started.close()
        handler = signal.getsignal(signal.SIGTERM)
        start()
        with suppress(ValueError):  # Outside the main thread, Ray could not replace it either.
            signal.signal(signal.SIGTERM, handler)

    _keep_to_loopback()  # A trainable looks up this machine's address.
    with ExitStack() as until_started:
        until_started.enter_context(patch.object(ray, "init", init))
        until_started.enter_context(patch(f"{__name__}._is_postponed", True))
        yield until_started


def start_unless_given() -> None:
    """In place of the plain `ray.init()` that RLlib and Tune call unasked."""
    import ray
    from ray._private import services

    if ray.is_initialized() or _is_postponed:
        return
    if not os.environ.get("RAY_ADDRESS") and not services.find_bootstrap_address(None):
        start_local_ray()


def stop_ray_for_good() -> None:
    """A thread that is left over, such as APPO's learner, would else start a plain Ray unasked."""
    import ray
    from ray._private import auto_init_hook

    auto_init_hook.enable_auto_connect = False
    ray.shutdown()


def is_on_loopback() -> bool:
    """Of the running Ray."""
    import ray

    return ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback


@contextmanager
def children_reaped() -> Iterator[None]:
    """The programs started within end with this process, even if it is killed."""
    variables = _start_reaper()
    earlier = {name: os.environ[name] for name in variables.keys() & os.environ.keys()}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(earlier)


@cache
def _start_reaper() -> dict[str, str]:
    """Returns the variables by which it knows its processes, and all that they start."""
    import ray

    mark = "RLLIB_EXT_RAY", secrets.token_hex(16)
    reaper = subprocess.Popen(
        [sys.executable, "-P", Path(__file__).with_name("reaper.py"), *mark],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    owner = os.getpid()

    @atexit.register
    def finish() -> None:
        if os.getpid() == owner:
            ray.shutdown()
            reaper.communicate(b"\n")

    # Without the second, a worker overwrites its variables with its title.
    return {mark[0]: mark[1], "SPT_NOENV": "1"}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
