"""Sets up the environments and the collector of a worker, a runner or an evaluation."""

import copy
from collections.abc import Callable
from typing import Any

from ray.rllib.env.env_context import EnvContext

from rllib_ext.rollout.collector import Collector
from rllib_ext.rollout.groups import Observer
from rllib_ext.rollout.samplers import PolicySampler

from .environments import env_factory, make_group, policy_spaces


class Environments:
    """It makes the `first` at once, since policies are built for its spaces."""

    def __init__(self, config: Any, context: EnvContext) -> None:
        self.config, self._context, self._factory = config, context, env_factory(config)
        self.first = self._make(0)

    def context(self, index: int) -> EnvContext:
        return self._context.copy_with_overrides(vector_index=index)

    def _make(self, index: int) -> Any:
        return self._factory(copy.deepcopy(self.context(index)))

    def spaces(self, policy_for: Callable[[Any], str]) -> dict[str, tuple[Any, Any]]:
        """By policy, its observation and action spaces. `policy_for` takes an agent's id."""
        return policy_spaces(self.first, self.config, policy_for)

    def collector(
        self,
        samplers: dict[str, PolicySampler],
        observer: Observer,
        seed: int | None,
        on_made: Callable[[Any, int], None] = lambda env, index: None,
    ) -> Collector:
        """With all the other copies. `on_made` gets each, and later each replacement."""

        def make(index: int) -> Any:
            on_made(env := self._make(index), index)
            return env

        on_made(self.first, 0)
        group = make_group(self.first, make, self.config, bool(self._context.worker_index))
        return Collector(group, samplers, observer, seed)
