"""The public `HeuristicPolicy`, which can also take its place in an RLlib config."""

from typing import TYPE_CHECKING, Any

from gymnasium import Space

from .rollout import heuristics

if TYPE_CHECKING:
    from ray.rllib.policy.policy import PolicySpec


class HeuristicPolicy(heuristics.HeuristicPolicy):
    """A hand-written policy: a raw observation goes in, and the environment's action comes out.

    Args:
        function: Takes one observation. If it is a class, each agent gets an instance of its own
            for one episode, which is called in its place.
        batched: Whether `function` takes a list of all waiting agents' observations instead, and
            returns a list of their actions.
    """

    def policy_spec(
        self, observation_space: Space[Any] | None = None, action_space: Space[Any] | None = None
    ) -> "PolicySpec":
        """For `config.multi_agent(policies=...)`, with or without `configure`."""
        from .rllib.heuristics import policy_spec  # Only now is Ray needed.

        return policy_spec(self, observation_space, action_space)
