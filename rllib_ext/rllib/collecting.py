"""Sets up the environments and the collector of a worker, a runner or an evaluation."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from ray.rllib.env.env_context import EnvContext

from rllib_ext.rollout.collector import Collector
from rllib_ext.rollout.groups import Observer
from rllib_ext.rollout.samplers import PolicySampler

from .environments import (
    env_factory,
    make_group,
    policy_spaces,
    require_same_spaces,
    spaces_by_agent,
)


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
        self._make_another = make
        group = make_group(self.first, make, self.config, bool(self._context.worker_index))
        return Collector(group, samplers, observer, seed)

    def switch(self, env_config: Mapping[str, Any], collector: Collector) -> None:
        """Replace all of a collector's copies with those of other settings but the same spaces."""
        self._context = self._context.copy_with_overrides(dict(env_config))
        envs, before = collector.envs.envs, spaces_by_agent(self.first)
        for index, env in enumerate(envs):
            env.close()  # First, as it may hold what the next one needs.
            envs[index] = self._make_another(index)
        self.first, collector.needs_reset = envs[0], True
        require_same_spaces(before, spaces_by_agent(self.first), env_config)
