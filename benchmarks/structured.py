"""`ForEach` and `Chain` with default settings, on one core and as the median of three seeds."""

import os
import statistics
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ext import ForEach, Select, evaluate, export
from rllib_ext.envs.tasks import ROUNDS, Heist

from . import timing
from .default_runs import SEEDS, train, trainer

_STEPS = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], np.float32)
_PLACE = Box(-10, 10, (2,))


class Rally(gym.Env):
    """For 8 steps, the reward is the mean way that the units make towards a flag.

    With 2 to 12 units, random play returns 0, and the shortest way 7.36.
    """

    observation_space = Dict(flag=_PLACE, units=Sequence(_PLACE, stack=True))
    action_space = ForEach("units", Discrete(len(_STEPS)))

    def __init__(self, least=2, most=12):
        self.counts = least, most + 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        places = self.np_random.integers(-10, 11, (self.np_random.integers(*self.counts) + 1, 2))
        self.seen, self.time = {"flag": np.float32(places[0]), "units": np.float32(places[1:])}, 0
        return self.seen, {}

    def step(self, orders):
        flag, before = self.seen.values()
        after = (before + _STEPS[orders]).clip(-10, 10)
        self.seen, self.time = {"flag": flag, "units": after}, self.time + 1
        gain = (np.abs(before - flag) - np.abs(after - flag)).sum() / len(after)
        return self.seen, float(gain), self.time == 8, False, {}


class AgentsRally(MultiAgentEnv):
    """The same game with an agent for each unit, which sees its own place and the whole list."""

    def __init__(self, units):
        self.game, self.possible_agents = Rally(units, units), list(range(units))
        seen = Dict({**Rally.observation_space, "me": _PLACE})
        self.agents = list(self.possible_agents)
        self.observation_spaces = dict.fromkeys(self.agents, seen)
        self.action_spaces = dict.fromkeys(self.agents, Discrete(len(_STEPS)))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        return self._by_agent(self.game.reset(seed=seed)[0]), {}

    def step(self, actions):
        seen, gain, ends, *_ = self.game.step([actions[agent] for agent in self.agents])
        rewards = dict.fromkeys(self.agents, gain)
        return self._by_agent(seen), rewards, {"__all__": ends}, {"__all__": False}, {}

    def _by_agent(self, seen):
        return {agent: seen | {"me": place} for agent, place in enumerate(seen["units"])}


class UnchainedHeist(Heist):
    action_space = Dict(door=Select("doors"), key=Select("keys"))


def rally(name):
    found = []
    for seed in SEEDS:
        algo, history = train(Rally, seed, steps=39_000)
        with tempfile.TemporaryDirectory() as folder:
            file = export(algo, Path(folder, "policy.onnx"))
            games = (
                evaluate(file, Rally, episodes=1000, env_config={"most": n}) for n in (12, 200)
            )
            found.append([history[-1][0], *(own["episode_return_mean"] for own in games)])
        algo.stop()
    seconds, few, many = map(statistics.median, zip(*found, strict=True))
    print(
        f"{name}: {few:.2f} after {history[-1][1]:,.0f} steps and {seconds:.1f} s, and {many:.2f} "
        f"with up to 200 units. By seed: {np.round(found, 2).tolist()}"
    )


def heist(name):
    for env in (Heist, UnchainedHeist):
        returns = []
        for seed in SEEDS:
            algo, _ = train(env, seed, steps=30_000)
            returns.append(evaluate(algo, episodes=1000)["episode_return_mean"])
            algo.stop()
        print(f"{name}, {env.__name__}: {statistics.median(returns) / ROUNDS:.0%} of the best")


def units(name):
    trainers = {count: trainer(Rally, {"least": count, "most": count}) for count in (10, 100, 1000)}
    for count, rate in timing.rates(trainers, seconds=10).items():
        print(f"{name}, {count}: {1e6 / rate / count:.1f} microseconds for each unit and step")


def against_agents(name):
    both = {
        "ForEach": trainer(Rally, {"least": 32, "most": 32}),
        "agents": trainer(AgentsRally, {"units": 32}),
    }
    rates = timing.rates(both, seconds=6)
    timing.show(name, {"ForEach": rates.pop("ForEach")}, rates)


CASES = {"rally": rally, "heist": heist, "units": units, "against-agents": against_agents}

if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    timing.run(CASES, __doc__)
