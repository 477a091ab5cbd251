"""Tiny tasks, each of which needs one ability of the model. The best return is always `ROUNDS`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, MultiBinary, Sequence

from rllib_ext.ragged import Chain, ForEach, Select

ROUNDS = 8


class Quiz(gym.Env[Any, Any]):
    """`ROUNDS` independent questions, each worth 1."""

    def question(self) -> tuple[Any, Any]:
        """An observation and its answer."""
        raise NotImplementedError

    def score(self, action: Any) -> float:
        return float(action == self.answer)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.round = 0
        observation, self.answer = self.question()
        return observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = self.score(action)
        self.round += 1
        observation, self.answer = self.question()
        return observation, reward, self.round == ROUNDS, False, {}

    def uniform(self, *shape: int) -> np.ndarray:
        return self.np_random.uniform(-1, 1, shape).astype(np.float32)

    def number(self, low: int, high: int) -> int:
        return int(self.np_random.integers(low, high + 1))


class KeyHolder(Quiz):
    """Nested lists: name the colour of the one player who holds the key, item 3."""

    observation_space = Sequence(Dict(colour=Discrete(3), items=Sequence(Discrete(4))))
    action_space = Discrete(3)

    def question(self) -> tuple[Any, Any]:
        players: list[Any] = [
            {"colour": self.number(0, 2), "items": [self.number(0, 2)] * self.number(0, 2)}
            for _ in range(self.number(1, 5))
        ]
        holder = players[self.number(0, len(players) - 1)]
        holder["items"].append(3)
        return players, holder["colour"]


class ThirdInLine(Quiz):
    """Order: name the third of the list."""

    observation_space = Sequence(Discrete(3), stack=True)
    action_space = Discrete(3)

    def question(self) -> tuple[Any, Any]:
        line = self.np_random.integers(3, size=self.number(3, 7))
        return line, line[2]


class Cheapest(Quiz):
    """`Select` with a mask: pick the lowest price that is allowed."""

    observation_space = Dict(prices=Sequence(Box(0, 8, ()), stack=True), action_mask=MultiBinary(8))
    action_space = Select("prices", 8)

    def question(self) -> tuple[Any, Any]:
        prices = self.np_random.permutation(8)[: self.number(2, 8)].astype(np.float32)
        self.mask = self.uniform(8) > -0.5
        self.mask[self.number(0, len(prices) - 1)] = True
        self.allowed = np.flatnonzero(self.mask[: len(prices)])
        return {"prices": prices, "action_mask": self.mask}, self.allowed[
            prices[self.allowed].argmin()
        ]

    def score(self, action: Any) -> float:
        if action not in self.allowed:
            raise ValueError(f"{action} is not among the allowed {self.allowed}.")
        return super().score(action)


class Twins(Quiz):
    """Attention: pick either of the two entities that are alike."""

    observation_space = Sequence(Box(-1, 1, (8,)), stack=True)
    action_space = Select("", 8)

    def question(self) -> tuple[Any, Any]:
        faces = np.sign(self.uniform(self.number(6, 8), 8))
        twins = self.np_random.permutation(len(faces))[:2]
        faces[twins[1]] = faces[twins[0]]
        return faces, np.flatnonzero((faces[:, None] == faces).all(axis=2).sum(axis=1) > 1)

    def score(self, action: Any) -> float:
        return float(action in self.answer)


class Bearing(Quiz):
    """Relative positions: in a wide world, name the quadrant in which the marked neighbour is."""

    observation_space = Dict(
        me=Box(-1000, 1000, (2,)),
        others=Sequence(Dict(location=Box(-1000, 1000, (2,)), marked=MultiBinary(1)), stack=True),
    )
    action_space = Discrete(4)

    def question(self) -> tuple[Any, Any]:
        me, offsets = 990 * self.uniform(2), 10 * self.uniform(self.number(1, 5), 2)
        marked = np.arange(len(offsets)) == self.number(0, len(offsets) - 1)
        east, north = offsets[marked][0] > 0
        others = {"location": me + offsets, "marked": marked[:, None]}
        return {"me": me, "others": others}, 2 * east + north


class Neighbour(Quiz):
    """Message passing: in a ring, name the colour that the marked node, kind 3, points to."""

    observation_space = Graph(Discrete(4), None)
    action_space = Discrete(3)

    def question(self) -> tuple[Any, Any]:
        nodes = self.np_random.integers(3, size=self.number(4, 8))
        ring = self.np_random.permutation(len(nodes))
        nodes[ring[0]] = 3
        return GraphInstance(nodes, None, np.stack([ring, np.roll(ring, -1)], axis=1)), nodes[
            ring[1]
        ]


class Recall(Quiz):
    """Memory: name the colour that was shown in the first round alone."""

    observation_space = Sequence(Discrete(3))
    action_space = Discrete(3)

    def question(self) -> tuple[Any, Any]:
        if self.round:
            return (), self.answer
        colour = self.number(0, 2)
        return (colour,), colour


class Homing(Quiz):
    """A continuous action: point at the marked beacon. The reward falls with the distance."""

    observation_space = Sequence(Dict(location=Box(-1, 1, (2,)), marked=MultiBinary(1)), stack=True)
    action_space = Box(-1, 1, (2,))

    def question(self) -> tuple[Any, Any]:
        locations = 0.8 * self.uniform(self.number(1, 5), 2)
        marked = np.arange(len(locations)) == self.number(0, len(locations) - 1)
        return {"location": locations, "marked": marked[:, None]}, locations[marked][0]

    def score(self, action: Any) -> float:
        return float(1 - ((action - self.answer) ** 2).sum())


class Heist(gym.Env[Any, Any]):
    """`Chain`: pick a door, and the key of its colour. An unseen guard waits at the last door.

    Nothing that is seen changes within an episode, so a policy without memory must pick at random.
    If door i has the chance p[i], a round pays at most the sum of p[i] * (1 - p[i]), which is 3/4.
    If the key is drawn by itself, with the chances q, it pays the sum of q[i] * p[i] * (1 - p[i]),
    which is at most 1/4. Rewards are scaled so that the former makes `ROUNDS`.
    """

    DOORS = 4
    observation_space = Dict(
        doors=Sequence(Discrete(DOORS), stack=True), keys=Sequence(Discrete(DOORS), stack=True)
    )
    action_space = Chain(door=Select("doors"), key=Select("keys"))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.seen = {name: self.np_random.permutation(self.DOORS) for name in ("doors", "keys")}
        self.round, self.guarded = 0, None
        return self.seen, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        opens = self.seen["doors"][action["door"]] == self.seen["keys"][action["key"]]
        # The first round only places the guard.
        gets_in = opens and self.guarded not in (None, action["door"])
        self.round, self.guarded = self.round + 1, action["door"]
        return self.seen, gets_in * self.DOORS / (self.DOORS - 1), self.round > ROUNDS, False, {}


class Sorting(Quiz):
    """`ForEach`: tell each parcel whether it is heavier than the limit. The share right is paid."""

    observation_space = Dict(limit=Box(-1, 1, ()), parcels=Sequence(Box(-1, 1, ()), stack=True))
    action_space = ForEach("parcels", Discrete(2))

    def question(self) -> tuple[Any, Any]:
        limit, parcels = self.uniform(), self.uniform(self.number(1, 9))
        return {"limit": limit, "parcels": parcels}, parcels > limit

    def score(self, action: Any) -> float:
        return float(np.mean(action == self.answer))


class Gusts(KeyHolder):
    """A critic's state: gusts that the policy cannot see make nearly all of each reward's variance.

    They add up to 0 in an episode. The state holds the next one, and the sum of all that are left.
    """

    state_space = Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        first = super().reset(seed=seed)
        gusts = self.np_random.normal(0, 10, ROUNDS)
        self.gusts = np.append(gusts - gusts.mean(), [0.0])
        return first

    def score(self, action: Any) -> float:
        return super().score(action) + float(self.gusts[self.round])

    def state(self) -> np.ndarray:
        return np.array([self.gusts[self.round], self.gusts[self.round :].sum()], np.float32)
