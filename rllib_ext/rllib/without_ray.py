"""Lets an algorithm that has no workers run with no Ray cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray.rllib.algorithms import algorithm
from ray.rllib.env import env_runner_group

from rllib_ext.local_ray import postponed, start_local_ray


class _NoObjectStore:
    """Stands in for `ray` where RLlib stores things for workers, even if it has none."""

    def __getattr__(self, name: str) -> Any:
        return getattr(ray, name)

    def put(self, value: Any) -> Any:
        return value

    def get(self, value: Any) -> Any:
        return value


@contextmanager
def ray_on_demand(start: Callable[[], None] = start_local_ray) -> Iterator[None]:
    """Within, Ray is started only once something needs it, such as a user's remote function."""
    if ray.is_initialized():
        yield
        return
    with postponed(start) as until_started:
        for module in (algorithm, env_runner_group):
            until_started.enter_context(patch.object(module, "ray", _NoObjectStore()))
        yield
