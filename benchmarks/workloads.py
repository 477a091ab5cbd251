"""Variations on `relic.py`, and other shapes of observation, each also padded for stock RLlib."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Graph, GraphInstance, Sequence
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.utils.spaces.repeated import Repeated

from .relic import PaddedRelic, Relic


class Varied(gym.Wrapper):
    """A Relic that may be `padded`, `continuous` or cut short at `length` steps."""

    def __init__(self, config):
        super().__init__((PaddedRelic if config.get("padded") else Relic)(config))
        self.length, self.continuous = config.get("length", 64), config.get("continuous")
        if self.continuous:
            self.action_space = Box(-1, 1, (2,))

    def step(self, action):
        quadrant = 2 * (action[0] > 0) + (action[1] > 0) if self.continuous else action
        observation, reward, *_ = self.env.step(quadrant)
        return observation, reward, len(self.env.order) <= 64 - self.length, False, {}


class Crowd(MultiAgentEnv):
    """Eight agents, each in a Relic of its own."""

    def __init__(self, config):
        super().__init__()
        self.games = {n: (PaddedRelic if config.get("padded") else Relic)(config) for n in range(8)}
        self.possible_agents = self.agents = list(self.games)
        self.observation_spaces = dict.fromkeys(self.games, self.games[0].observation_space)
        self.action_spaces = dict.fromkeys(self.games, self.games[0].action_space)

    def reset(self, *, seed=None, options=None):
        return {n: game.reset(seed=seed and seed + n)[0] for n, game in self.games.items()}, {}

    def step(self, actions):
        observations, rewards = {}, {}
        for n, action in actions.items():
            observations[n], rewards[n], done, _, _ = self.games[n].step(action)
        return observations, rewards, {"__all__": done}, {"__all__": False}, {}


class Drawn(gym.Env):
    """Shows observations that were drawn ahead of time, 50 to an episode."""

    action_space = Discrete(4)

    def __init__(self, config):
        self.pads = config.get("padded") and hasattr(self, "pad")
        rng = np.random.default_rng(0)
        self.scenes = [self.draw(rng, config) for _ in range(config.get("scenes", 50))]
        if self.pads:
            self.observation_space = Box(-1, 1, self.pad(self.scenes[0]).shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.order = self.np_random.integers(len(self.scenes), size=51).tolist()
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action == 0), not self.order, False, {}

    def observe(self):
        scene = self.scenes[self.order.pop()]
        return self.pad(scene) if self.pads else scene


def floats(rng, *shape):
    return rng.uniform(-1, 1, shape).astype(np.float32)


class Deep(Drawn):
    """Armies of squads of soldiers with weapons."""

    observation_space = Repeated(Repeated(Repeated(Repeated(Box(-1, 1, (3,)), 4), 8), 6), 4)

    def draw(self, rng, config, limits=(4, 6, 8, 4)):
        if not limits:
            return floats(rng, 3)
        count = rng.integers(1, limits[0] // 2 + 2)
        return [self.draw(rng, config, limits[1:]) for _ in range(count)]

    def pad(self, scene):
        table = np.zeros((4, 6, 8, 4, 4), np.float32)
        table_rows = (
            (table[a, s, n, : len(soldier)], soldier)
            for a, army in enumerate(scene)
            for s, squad in enumerate(army)
            for n, soldier in enumerate(squad)
        )
        for rows, weapons in table_rows:
            rows[:, 0], rows[:, 1:] = 1, weapons
        return table.ravel()


class Network(Drawn):
    """Up to 64 nodes, with two edges each."""

    observation_space = Graph(Box(-1, 1, (6,)), Box(-1, 1, (1,)))

    def draw(self, rng, config):
        count = min(64, 2 + rng.geometric(1 / 14))
        links = rng.integers(count, size=(2 * count, 2))
        return GraphInstance(floats(rng, count, 6), floats(rng, 2 * count, 1), links)

    def pad(self, scene):
        table = np.zeros((64, 70), np.float32)
        table[: len(scene.nodes), :6] = scene.nodes
        table[scene.edge_links[:, 0], 6 + scene.edge_links[:, 1]] = scene.edges[:, 0]
        return table.ravel()


class Pictures(Drawn):
    observation_space = Box(-1, 1, (42, 42, 3))

    def draw(self, rng, config):
        return floats(rng, 42, 42, 3)


class Swarm(Drawn):
    observation_space = Sequence(Dict(kind=Discrete(5), state=Box(-1, 1, (8,))), stack=True)

    def draw(self, rng, config):
        count = config["entities"]
        return {"kind": rng.integers(5, size=count), "state": floats(rng, count, 8)}
