"""Sampling from 1,024 copies of an environment."""

import time
from functools import cache

import gymnasium as gym
from gymnasium.wrappers import JaxToNumpy

from .timing import rate, show
from .training import Case, sampled

_COPIES = {"num_envs_per_env_runner": 1024, "train_batch_size": 32768}
_JAX_ENV = "phys2d/CartPole-v1"


def _sampling(case, contender):
    algo = case.config(contender).build_algo()
    found = rate(lambda: sampled(algo))
    algo.stop()
    return found


def _overhead(name, case):
    """The share of sampling that is neither the environment nor the policy."""
    algo, spent = case.config("rlmodule").build_algo(), []
    sampled(algo)
    collector = algo.env_runner.collector
    (lane,) = collector.lanes.values()

    def timed(function):
        def call(*args):
            started, result = time.perf_counter(), function(*args)
            spent.append(time.perf_counter() - started)
            return result

        return call

    env = collector.envs.envs[0]
    env.step, lane.actor.decide = timed(env.step), timed(lane.actor.decide)
    started = time.perf_counter()
    for _ in range(5):
        sampled(algo)
    share = 1 - sum(spent) / (time.perf_counter() - started)
    print(f"{name}: conversion and bookkeeping take {share:.0%} of sampling")
    algo.stop()


def rpg(name):
    batched = Case(
        "RPG-v0", {}, settings=_COPIES | {"gym_env_vectorize_mode": "vector_entry_point"}
    )
    one_by_one = Case("RPG-v0", {}, settings=_COPIES | {"train_batch_size": 8192})
    ours = {contender: _sampling(batched, contender) for contender in ("modelv2", "rlmodule")}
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
    ours = {contender: _sampling(case, contender) for contender in ("modelv2", "rlmodule")}
    show(f"{name}, steps/s", ours, {"JaxToNumpy": _sampling(stock, "padded")})
    _overhead(name, case)
    _overhead(f"{name} (knapsack)", Case("jumanji:Knapsack-v1", {}, settings=_COPIES))


CASES = {"batched-rpg": rpg, "batched-jax": jax}
