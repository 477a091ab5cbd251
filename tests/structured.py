"""Environments that refuse any structured action but an allowed one."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence

from rllib_ext import Chain, ForEach, Select
from tests.spaces import member

ARMY = Dict(
    units=Sequence(
        Dict(
            place=Box(-1, 1, (2,)),
            items=Sequence(Discrete(3)),
            action_mask=Dict(order=Dict(move=MultiBinary(3))),
        )
    ),
    foes=Sequence(Box(-1, 1, (2,)), stack=True),
    towers=Sequence(Dict(height=Box(0, 1, ()), action_mask=MultiBinary(1))),
    action_mask=Dict(build=MultiBinary([2, 3])),
)
ORDERS = Dict(
    build=Chain(where=Discrete(2), what=Discrete(3, start=1)),
    target=Select(["foes", "towers"]),
    aims=ForEach("towers", Box(2, 4, (2,))),
    orders=ForEach(
        "units",
        Dict(
            order=Chain(move=Discrete(3), foe=Select("foes"), force=Box(-1, 1, ())),
            drop=ForEach("units.items", MultiBinary(1)),
            use=Select("units.items"),
        ),
    ),
)


class Checked(gym.Env):
    """Episodes of 5 random observations."""

    options = {}  # noqa: RUF012

    def __init__(self, config=None):
        self.taken = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def observe(self):
        self.seen = member(self.observation_space, self.np_random)
        return self.seen, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.check(action)
        self.taken.append(action)
        self.time += 1
        observation, info = self.observe()
        return observation, self.np_random.normal(), False, self.time == 5, info


def is_allowed(mask, *choice):
    """Where nothing is allowed, the first choice is taken."""
    return mask[choice] if np.any(mask) else not any(choice)


class Army(Checked):
    """Every kind of structured action at once."""

    observation_space, action_space = ARMY, ORDERS

    def check(self, action):
        seen, build = self.seen, action["build"]
        assert is_allowed(seen["action_mask"]["build"], build["where"], build["what"] - 1)
        assert action["target"] < max(len(seen["foes"]) + len(seen["towers"]), 1)
        assert isinstance(action["orders"], list)
        for tower, aim in zip(seen["towers"], action["aims"], strict=True):
            assert tower["action_mask"].any() or (aim == 3).all()
        for unit, own in zip(seen["units"], action["orders"], strict=True):
            assert is_allowed(unit["action_mask"]["order"]["move"], own["order"]["move"])
            assert own["order"]["foe"] < max(len(seen["foes"]), 1)
            assert len(own["drop"]) == len(unit["items"]) and own["use"] < max(len(own["drop"]), 1)


class Legacy(Checked):
    """Padded arrays and plain spaces, with masks in `info`."""

    observation_space = Dict(
        hp=Box(0, 1, (4,)), alive=MultiBinary(4), jobs=Sequence(Box(0, 1, ()), stack=True)
    )
    action_space = Dict(
        moves=MultiDiscrete([3] * 4),
        speeds=Box(0, 2, (4,)),
        pair=MultiDiscrete([4, 2]),
        ranks=Sequence(Discrete(2), stack=True),
    )
    options = {  # noqa: RUF012
        "tables": {"units": {"fields": ["hp"], "mask": "alive"}},
        "for_each": {"moves": "units", "speeds": "units", "ranks": "jobs"},
        "chain": "pair",
        "select": {"pair.0": "units"},
    }

    def observe(self):
        self.masks = {"moves": self.np_random.random((4, 3)) < 0.5}
        self.masks["pair"] = self.np_random.random((4, 2)) < 0.5
        return super().observe()[0], {"action_mask": self.masks}

    def check(self, action):
        alive = self.seen["alive"] > 0
        pickable = alive if alive.any() else np.arange(4) == 0
        assert is_allowed(self.masks["pair"] & pickable[:, None], *action["pair"])
        assert len(action["ranks"]) == len(self.seen["jobs"])
        for mask, move in zip(self.masks["moves"] & alive[:, None], action["moves"], strict=True):
            assert is_allowed(mask, move)
