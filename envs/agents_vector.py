"""Many copies of an environment of several agents, stepped at once."""

from typing import Any, NamedTuple

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv


class Turn(NamedTuple):
    """What all copies show. Agents are in the order of `possible_agents`."""

    #: For each agent, its observations in Gymnasium's batched form.
    observations: list[Any]
    #: (copies, agents): who is asked for an action.
    asked: np.ndarray


class AgentsVectorEnv(MultiAgentEnv):
    """It has the spaces of a `MultiAgentEnv`, and takes and gives arrays for `num_envs` copies."""

    is_compiled = False

    def __init__(
        self, observation_spaces: dict[Any, Any], action_spaces: dict[Any, Any], num_envs: int
    ) -> None:
        self.observation_spaces, self.action_spaces = observation_spaces, action_spaces
        self.possible_agents, self.agents = list(action_spaces), list(action_spaces)
        self.num_envs = num_envs
        super().__init__()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Turn, dict[str, Any]]:
        """All copies, or only those that `options["reset_mask"]` names."""
        raise NotImplementedError

    def step(self, actions: list[Any]) -> tuple[Turn, np.ndarray, np.ndarray, np.ndarray, Any]:
        """From each agent's batched actions, of which only those that were asked for count.

        Rewards are (copies, agents). Terminated and truncated are for whole copies, which are not
        reset by themselves.
        """
        raise NotImplementedError
