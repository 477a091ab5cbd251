"""A team with one reward, whose critic sees all teammates while each agent sees only itself."""

import numpy as np
from gymnasium.spaces import Box, Discrete
from ray.rllib.env.multi_agent_env import MultiAgentEnv

import rllib_ext

ROWERS = ["bow", "middle", "stern"]


class Crew(MultiAgentEnv):
    """Each rower feels the current on its own oar, and should pull only if that is above 0.

    The boat also drifts with the sum of all currents. That makes most of the reward's variance,
    and only a critic that sees the whole crew can tell it from the effect of the rowing.
    """

    def __init__(self, config=None):
        self.possible_agents, self.agents = list(ROWERS), list(ROWERS)
        self.observation_spaces = dict.fromkeys(ROWERS, Box(-1, 1, ()))
        self.action_spaces = dict.fromkeys(ROWERS, Discrete(2))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.strokes = 0
        return self.observe(), {}

    def step(self, pulls):
        in_time = np.mean([pulls[rower] == (self.currents[rower] > 0) for rower in ROWERS])
        rewards = dict.fromkeys(ROWERS, in_time + 3 * sum(self.currents.values()))
        self.strokes += 1
        infos = {rower: {"in_time": in_time} for rower in ROWERS}
        return self.observe(), rewards, {"__all__": self.strokes == 10}, {"__all__": False}, infos

    def observe(self):
        self.currents = {rower: self.np_random.uniform(-1, 1) for rower in ROWERS}
        return self.currents


# All rowers share one policy. Only training needs the teammates' observations.
config = rllib_ext.default_config(Crew, critic="team").training(gamma=0).debugging(seed=0)
algo = config.build_algo()
for _ in range(10):
    explained = algo.train()["learners"]["shared"]["vf_explained_var"]
    print(f"The critic explains {explained:.0%} of the variance.")

score = rllib_ext.evaluate(algo, deterministic=True)["info"]["in_time"]["mean"]
print(f"{score:.0%} of the rowers' decisions are right.")
algo.stop()
