"""A game for two, which `scripted_opponent.py` and `self_play.yaml` learn."""

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiBinary
from ray.rllib.env.multi_agent_env import MultiAgentEnv

PLAYERS, MOST_STICKS = ["first", "second"], 15


class Nim(MultiAgentEnv):
    """The players take turns to remove 1 to 3 sticks. Whoever takes the last one wins."""

    def __init__(self, config=None):
        self.possible_agents, self.agents = list(PLAYERS), list(PLAYERS)
        seen = Dict(sticks=Discrete(MOST_STICKS + 1), action_mask=MultiBinary(3))
        self.observation_spaces = dict.fromkeys(PLAYERS, seen)
        self.action_spaces = dict.fromkeys(PLAYERS, Discrete(3, start=1))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sticks = self.np_random.integers(8, MOST_STICKS + 1)
        return {"first": self.observe()}, {}  # Only those who get an observation are asked to act.

    def step(self, actions):
        [(player, taken)] = actions.items()
        other = "second" if player == "first" else "first"
        self.sticks -= taken
        if self.sticks:
            return {other: self.observe()}, {}, {"__all__": False}, {"__all__": False}, {}
        observations = dict.fromkeys(PLAYERS, self.observe())
        infos = {name: {"winner": player} for name in PLAYERS}
        return observations, {player: 1, other: -1}, {"__all__": True}, {"__all__": False}, infos

    def observe(self):
        return {"sticks": self.sticks, "action_mask": np.arange(1, 4) <= self.sticks}


def short_sighted(observation):
    """Plays perfectly with fewer than 8 sticks, and takes one while there are more."""
    sticks = observation["sticks"]
    return max(sticks % 4, 1) if sticks < 8 else 1
