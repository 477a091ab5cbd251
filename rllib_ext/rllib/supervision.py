"""Puts a `Supervisor` around each algorithm that is built from a configured config.

RLlib offers no hook that a later `config.callbacks(...)` or Tune's choice of the class by name
would keep. So a few methods of `Algorithm` are wrapped, and pass through for other configs.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.tune import tune

from rllib_ext.local_ray import start_unless_given

from .api_stack import has_fast_sampler
from .supervisor import Supervisor

_MARK = "_rllib_ext"
_METHODS = "setup train add_module get_module get_state set_state save_checkpoint save_to_path"


class Mark:
    """Wherever a config that holds it is unpickled, as in a trial, it calls `install`."""

    def __reduce__(self) -> Any:
        return new_mark, ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mark)

    def __repr__(self) -> str:
        return "configured"


def new_mark() -> Mark:
    install()
    return Mark()


def supervise(config: Any) -> None:
    setattr(config, _MARK, new_mark())


@cache
def install() -> None:
    for name in _METHODS.split():
        setattr(Algorithm, name, _wrapped(getattr(Algorithm, name)))
    plain_start = tune._ray_auto_init

    def start_for_tune(*args: Any, **kwargs: Any) -> None:
        start_unless_given()
        plain_start(*args, **kwargs)

    tune._ray_auto_init = start_for_tune


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(algo: Any, *args: Any, **kwargs: Any) -> Any:
        supervisor = supervisor_of(algo)
        if supervisor is None:
            return method(algo, *args, **kwargs)
        return getattr(supervisor, method.__name__)(method.__get__(algo), *args, **kwargs)

    return wrapper


def supervisor_of(algo: Any) -> Any:
    if _MARK not in vars(algo):
        is_ours = hasattr(algo.config, _MARK) or has_fast_sampler(algo.config)
        setattr(algo, _MARK, Supervisor(algo) if is_ours else None)
    return getattr(algo, _MARK)
