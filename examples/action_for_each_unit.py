"""One policy gives each of any number of units an order: a foe, and then a weapon for that foe."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Discrete, Sequence

import rllib_ext
from rllib_ext import Chain, ForEach, Select


class Skirmish(gym.Env):
    """A unit hits a foe on its own side of the river, with the weapon that suits the foe's kind."""

    observation_space = Dict(
        units=Sequence(Dict(side=Discrete(2))),
        foes=Sequence(Dict(side=Discrete(2), kind=Discrete(3))),
    )
    action_space = ForEach("units", Chain(foe=Select("foes"), weapon=Discrete(3)))

    def __init__(self, most_units=5):
        self.most_units = most_units

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        sides = rng.integers(2, size=rng.integers(1, self.most_units + 1))
        self.units = [{"side": side} for side in sides]
        self.foes = [
            {"side": side, "kind": rng.integers(3)}
            for side in rng.permutation([0, 1, *rng.integers(2, size=rng.integers(3))])
        ]
        return {"units": self.units, "foes": self.foes}, {}

    def step(self, orders):  # Such as [{"foe": 2, "weapon": 0}, {"foe": 0, "weapon": 1}].
        hits = []
        for unit, order in zip(self.units, orders, strict=True):
            foe = self.foes[order["foe"]]
            hits.append(foe["side"] == unit["side"] and foe["kind"] == order["weapon"])
        return {"units": self.units, "foes": self.foes}, np.mean(hits), True, False, {}


algo = rllib_ext.default_config(Skirmish).debugging(seed=0).build_algo()
for _ in range(10):
    print(f"Hits in training: {algo.train()['env_runners']['episode_return_mean']:.0%}")
print("Orders:", rllib_ext.compute_actions(algo, [Skirmish().reset(seed=0)[0]])[0])

# The weights do not depend on the number of units.
played = rllib_ext.evaluate(algo, env_config={"most_units": 50}, deterministic=True)
score = played["episode_return_mean"]
print(f"With up to 50 units, {score:.0%} of the orders hit.")
algo.stop()
