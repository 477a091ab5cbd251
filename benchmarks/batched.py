"""Sampling from 1,024 copies of an environment."""

import gc
import time
from functools import cache

import gymnasium as gym
from gymnasium.wrappers import JaxToNumpy
from jax import block_until_ready

from rllib_ext.envs.jax.vector import JaxVectorEnv

from .timing import rate, show
from .training import Case, sampled

_COPIES = {"num_envs_per_env_runner": 1024, "train_batch_size": 32768}
_OURS = ("modelv2", "rlmodule")
_JAX_ENV = "phys2d/CartPole-v1"


def _sampling(case, contender):
    algo = case.config(contender).build_algo()
    found = rate(lambda: sampled(algo))
    algo.stop()
    return found


def _overhead(name, case):
    shares = ", ".join(f"{own} {_overhead_share(case, own):.1%}" for own in _OURS)
    print(f"{name}, conversion and bookkeeping as a share of sampling: {shares}", flush=True)


def _overhead_share(case, contender, seconds=15):
    """All that is neither the environment nor the policy, garbage collection and metrics too."""
    algo, spent = case.config(contender).build_algo(), [0.0]
    sampled(algo)
    collector = algo.env_runner.collector
    (sampler,), (env,) = collector.samplers.values(), collector.envs.envs

    def time_calls(owner, name, wait=lambda result: result):
        function = getattr(owner, name)

        def call(*args):
            started, result = time.perf_counter(), wait(function(*args))
            spent[0] += time.perf_counter() - started
            return result

        setattr(owner, name, call)

    if isinstance(env, JaxVectorEnv):  # Its `step` also converts to numpy.
        time_calls(env, "_step", block_until_ready)
    else:
        time_calls(env, "step")
    time_calls(sampler.actor, "decide")
    if contender == "modelv2":
        time_calls(sampler.actor, "values")
    gc.collect()  # What building left behind.
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        sampled(algo)
        algo.env_runner.get_metrics()
    algo.stop()
    return 1 - spent[0] / elapsed


def rpg(name):
    batched = Case(
        "RPG-v0", {}, settings=_COPIES | {"gym_env_vectorize_mode": "vector_entry_point"}
    )
    one_by_one = Case("RPG-v0", {}, settings=_COPIES | {"train_batch_size": 8192})
    ours = {contender: _sampling(batched, contender) for contender in _OURS}
    show(f"{name}, steps/s", ours, {"one copy at a time": _sampling(one_by_one, "rlmodule")})
    _overhead(name, batched)


class _Wrapped(JaxToNumpy):
    def __init__(self, config):
        super().__init__(gym.make(_JAX_ENV, disable_env_checker=True))
        self.unwrapped.func_env = _compiled()  # Or each of the copies would compile its own.


@cache
def _compiled():
    return gym.make(_JAX_ENV).unwrapped.func_env


def jax(name):
    case = Case(_JAX_ENV, {}, settings=_COPIES)
    stock = Case(_Wrapped, {}, settings=_COPIES | {"train_batch_size": 2048})
    ours = {contender: _sampling(case, contender) for contender in _OURS}
    show(f"{name}, steps/s", ours, {"JaxToNumpy": _sampling(stock, "padded")})
    _overhead(name, case)
    _overhead(f"{name} (knapsack)", Case("jumanji:Knapsack-v1", {}, settings=_COPIES))


CASES = {"batched-rpg": rpg, "batched-jax": jax}
