"""What each feature costs beside plain training, with default settings, on one core.

`Harbour` had no part in tuning anything. It is `small` with about 4 ships and `large` with 200.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import cache, partial
from itertools import cycle
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ext import Chain, ForEach, ModelRunner, Recorder, Select, default_config, export
from rllib_ext.rllib.supervision import supervisor_of

from . import timing
from .own_models import Module
from .training import training

SIZES = {"small": 4, "large": 200}
_ORDER = Discrete(5)
ACTIONS = {
    "plain": _ORDER,
    "ForEach": ForEach("ships", _ORDER),
    "Chain": Chain(ship=Select("ships"), order=_ORDER),
}


class Harbour(gym.Env):
    """Ships in their own units. They are drawn ahead of time, and an episode has 40 steps."""

    observation_space = Dict(
        ships=Sequence(Dict(cargo=Box(0, np.inf, (3,)), flag=Discrete(9), place=Box(0, 9e3, (2,)))),
        tide=Box(-np.inf, np.inf, (2,)),
    )

    def __init__(self, ships=4, action="plain"):
        self.action_space, self.scenes = ACTIONS[action], _scenes(ships)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.order = self.np_random.integers(len(self.scenes), size=41).tolist()
        return self.scenes[self.order.pop()], {}

    def step(self, action):
        number = self.order.pop()
        return self.scenes[number], float(number % 3), not self.order, False, {}


@cache
def _scenes(ships):
    rng = np.random.default_rng(0)

    def ship():
        cargo, place = np.float32(rng.exponential(5e4, 3)), np.float32(rng.uniform(0, 9e3, 2))
        return {"cargo": cargo, "flag": int(rng.integers(9)), "place": place}

    counts = rng.integers(ships // 2, 3 * ships // 2 + 1, 200)
    return [
        {"ships": [ship() for _ in range(count)], "tide": np.float32(rng.normal(size=2))}
        for count in counts
    ]


class Pilots(MultiAgentEnv):
    """Four agents, each in a harbour of its own."""

    def __init__(self, ships=4):
        self.games = {agent: Harbour(ships) for agent in range(4)}
        self.possible_agents = self.agents = list(self.games)
        self.observation_spaces = dict.fromkeys(self.games, Harbour.observation_space)
        self.action_spaces = dict.fromkeys(self.games, _ORDER)
        super().__init__()

    def reset(self, *, seed=None, options=None):
        return {agent: game.reset()[0] for agent, game in self.games.items()}, {}

    def step(self, actions):
        seen, rewards = {}, {}
        for agent, action in actions.items():
            seen[agent], rewards[agent], is_over, *_ = self.games[agent].step(action)
        return seen, rewards, {"__all__": is_over}, {"__all__": False}, {}


def rule(observation):
    return observation["ships"][0]["flag"] % 5


def config_of(ships, env=Harbour, action=None, **options):
    given = {"ships": ships} | ({"action": action} if action else {})
    config = default_config(env, env_config=given, **options)
    return config.env_runners(num_env_runners=0).debugging(seed=0)


def _studying(algo):
    """Gives the recorded steps that one iteration learns from."""
    state = supervisor_of(algo).guidance.get_state
    before = state()["imitation"]["taught"]
    algo.train()
    return state()["imitation"]["taught"] - before


def _compare(name, configs):
    """The first is the measure of the others."""
    algos = {key: config.build_algo() for key, config in configs.items()}
    works = {key: training(algo) for key, algo in algos.items()}
    if "recorded" in algos:
        works["recorded"] = partial(_studying, algos["recorded"])
    found = timing.rates(works)
    timing.show(f"{name}, steps/s", found, {(first := next(iter(found))): found.pop(first)})
    for algo in algos.values():
        algo.stop()


def _play(env, steps=2000):
    observation, _ = env.reset(seed=0)
    for _ in range(steps):
        observation, _, is_over, *_ = env.step(rule(observation))
        if is_over:
            observation, _ = env.reset()
    return steps


def learning(ships, name):
    config, for_ever = partial(config_of, ships), {"steps": 10**8}
    with tempfile.TemporaryDirectory() as folder:
        with Recorder(Harbour(ships), folder, every_s=1) as env:
            _play(env, 20_000)
        configs = {
            "plain": config(),
            "unstandardised": config(standardize=False),
            "own module": config().rl_module(rl_module_spec=RLModuleSpec(Module)),
            "ForEach": config(action="ForEach"),
            "Chain": config(action="Chain"),
            "teacher": config(imitate={"teacher": rule} | for_ever),
            "recorded": config(imitate={"data": folder} | for_ever),
        }
        _compare(name, configs)
    _compare(name, {"agents": config(Pilots), "team critic": config(Pilots, critic="team")})


def recording(ships, name):
    with (
        tempfile.TemporaryDirectory() as folder,
        Recorder(Harbour(ships), Path(folder, "each")) as each,
        Recorder(Harbour(ships), Path(folder, "timed"), every_s=1) as timed,
    ):
        works = {"each episode": partial(_play, each), "every_s=1": partial(_play, timed)}
        timing.show(f"{name}, steps/s", timing.rates(works), {})


def exports(ships, name):
    for action in ACTIONS:
        algo, scenes = config_of(ships, action=action).build_algo(), cycle(_scenes(ships))
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            file = export(algo, Path(folder, "policy.onnx"))
            seconds, runner = time.perf_counter() - started, ModelRunner(file)

        def act(agents, runner=runner, scenes=scenes):
            return len(runner.act(dict(zip(range(agents), scenes, strict=False))))

        found = timing.rates({f"{agents} at once": partial(act, agents) for agents in (1, 64)})
        timing.show(f"{name}, {action}, written in {seconds:.1f} s, decisions/s", found, {})
        algo.stop()


def commands(ships, name):
    experiment = f"""
env: {__spec__.name}:Harbour
baseline: {__spec__.name}:rule
stop: {{training_iteration: 3}}
config: {{env_config: {{ships: {ships}}}}}
"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "harbour.yaml").write_text(experiment)
        for command in (
            "check harbour.yaml",
            "train harbour.yaml --out run",
            "evaluate run --episodes 200",
            "record run --episodes 200 --out play",
            "train harbour.yaml --out copy --set imitate.data=play",
            "export run policy.onnx",
        ):
            started, words = time.perf_counter(), [sys.executable, "-m", "rllib_ext"]
            subprocess.run(words + command.split(), cwd=folder, check=True, capture_output=True)
            print(f"{name}, {command}: {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    cases = {
        f"{case.__name__}-{size}": partial(case, ships)
        for case in (learning, recording, exports, commands)
        for size, ships in SIZES.items()
    }
    timing.run(cases, __doc__)
