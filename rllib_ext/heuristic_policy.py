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

    Example:
        >>> first_free = HeuristicPolicy(lambda cells: cells.index(0))
        >>> first_free.act({"ann": [1, 0, 0], "bob": [0, 1, 1]})
        {'ann': 1, 'bob': 0}
    """

    def policy_spec(
        self, observation_space: Space[Any] | None = None, action_space: Space[Any] | None = None
    ) -> "PolicySpec":
        """Describe this policy to RLlib. Without `configure`, that needs the ModelV2 stack.

        Args:
            observation_space: Its agents' observation space, by default the environment's.
            action_space: Its agents' action space, by default the environment's.

        Returns:
            A value for `config.multi_agent(policies={...})`.
        """
        from .rllib.heuristics import policy_spec  # Only now is Ray needed.

        return policy_spec(self, observation_space, action_space)
