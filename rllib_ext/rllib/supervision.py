"""Puts a `Supervisor` around each algorithm that is built from a configured config.

RLlib offers no hook that a later `config.callbacks(...)` or Tune's choice of the class by name
would keep. So a few methods of `Algorithm` are wrapped, and pass through for other configs.
"""

from collections.abc import Callable
from functools import cache, partial, partialmethod, wraps
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import ppo
from ray.tune import tune

from rllib_ext.local_ray import start_unless_given

from .api_stack import has_fast_sampler
from .chosen import follow_changes
from .foreign_bytecode import guard_unpickling
from .old_stack.units import train_one_step
from .supervisor import Supervisor

_MARK, _WRAPPED = "_rllib_ext", "supervised_"
_METHODS = """
setup train add_module add_policy get_module get_state set_state __getstate__ __setstate__
save_checkpoint save_to_path
"""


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
    guard_unpickling()
    for name in _METHODS.split():
        setattr(Algorithm, name, _wrapped(getattr(Algorithm, name)))
    for name in ("train_one_step", "multi_gpu_train_one_step"):
        setattr(ppo, name, partial(_ppo_step, getattr(ppo, name)))
    plain_validate, plain_start = AlgorithmConfig.validate, tune._ray_auto_init

    @wraps(plain_validate)
    def validate(config: Any) -> None:
        follow_changes(config)
        plain_validate(config)

    AlgorithmConfig.validate = validate
    ppo.PPOConfig.validate = partialmethod(_validate_ppo, ppo.PPOConfig.validate)

    def start_for_tune(*args: Any, **kwargs: Any) -> None:
        start_unless_given()
        plain_start(*args, **kwargs)

    tune._ray_auto_init = start_for_tune


def _validate_ppo(config: Any, own: Callable[[Any], None]) -> None:
    """RLlib holds a minibatch to the steps of a batch, though each may have many rows."""
    if not (hasattr(config, _MARK) and config.is_multi_agent):
        return own(config)
    follow_changes(config)
    size = config.minibatch_size
    vars(config)["minibatch_size"] = size and min(size, config.train_batch_size_per_learner)
    try:
        return own(config)
    finally:
        vars(config)["minibatch_size"] = size


def _ppo_step(own: Callable[..., Any], algo: Any, *args: Any) -> Any:
    return train_one_step(own, algo, *args) if supervisor_of(algo) else own(algo, *args)


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(algo: Any, *args: Any, **kwargs: Any) -> Any:
        supervisor = supervisor_of(algo)
        if supervisor is None:
            return method(algo, *args, **kwargs)
        return getattr(supervisor, method.__name__.strip("_"))(
            method.__get__(algo), *args, **kwargs
        )

    # A trial's actor gets its methods by name, before it gets a config. `__getattr__` finds this.
    wrapper.__module__, wrapper.__qualname__ = __name__, _WRAPPED + method.__name__
    return wrapper


def __getattr__(name: str) -> Any:
    if not name.startswith(_WRAPPED):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    install()
    return getattr(Algorithm, name.removeprefix(_WRAPPED))


def supervisor_of(algo: Any) -> Any:
    if "config" not in vars(algo):  # It is being unpickled.
        return None
    if _MARK not in vars(algo):
        is_ours = hasattr(algo.config, _MARK) or has_fast_sampler(algo.config)
        setattr(algo, _MARK, Supervisor(algo) if is_ours else None)
    return getattr(algo, _MARK)
