"""How well things learn: small tasks with a known best return, and the bundled experiments."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial

import numpy as np

from rllib_ext import configure
from rllib_ext.envs import tasks
from rllib_ext.experiments.building import first_config
from rllib_ext.experiments.experiment import load

from . import timing
from .training import Case


def _until(name, config, goal, most_steps):
    algo, started, steps, score = config.build_algo(), time.perf_counter(), 0, 0.0
    while not score >= goal and steps < most_steps:
        result = algo.train()
        steps = result["num_env_steps_sampled_lifetime"]
        score = result.get("env_runners", {}).get("episode_return_mean", 0.0)
    seconds = time.perf_counter() - started
    print(
        f"{name}: return {score:.1f} (goal {goal:g}) after {steps:,.0f} steps and {seconds:.1f} s",
        flush=True,
    )
    algo.stop()


def relic(name, contenders=None):
    """`contenders` maps each to further settings."""
    scenes = {"size": "medium", "scenes": 50_000}  # Too many to memorise.
    for contender, more in (contenders or {"modelv2": {}, "rlmodule": {}}).items():
        case = Case(env_config=scenes, settings={"gamma": 0, "lr": 1e-3} | more)
        _until(f"{name}, {contender}", case.config(contender), 0.9 * 64, 200_000)


def ability(task, options, name):
    settings = {"gamma": 0, "lr": 2e-3, "train_batch_size": 2048, "minibatch_size": 256}
    case = Case(task, {}, settings=settings, model={"fcnet_hiddens": [64]})
    for given in (options, {}):
        config = configure(case.config("rlmodule"), **given)
        _until(f"{name}, {given or 'plain pooling'}", config, 0.9 * tasks.ROUNDS, 300_000)


def algorithms(name):
    settings = {"gamma": 0, "lr": 3e-3, "num_envs_per_env_runner": 16}
    for algorithm in ("PPO", "APPO", "IMPALA", "DQN"):
        sizes = {"train_batch_size": 1024 if algorithm == "PPO" else 256, "minibatch_size": 256}
        own = {"epsilon": [[0, 1.0], [10_000, 0.01]]} if algorithm == "DQN" else sizes
        case = Case(tasks.KeyHolder, {}, "", algorithm, settings | own, {"fcnet_hiddens": [64]})
        for contender in ("rlmodule", "modelv2", "tf2")[: 1 if algorithm == "DQN" else 3]:
            _until(f"{algorithm}, {contender}", case.config(contender), 0.9 * tasks.ROUNDS, 300_000)
    _until("SAC, rlmodule", first_config(load("homing_sac")[0]), 0.9 * tasks.ROUNDS, 300_000)


def _command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "rllib_ext", *arguments], text=True)


def experiment(evaluations, name):
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        lines = _command("train", name, "--out", out).splitlines()
        last = [line for line in lines if line.startswith("iteration")][-1]
        print(f"{name}: {time.perf_counter() - started:.0f} s in all; {last}", flush=True)
        for evaluation in evaluations:
            figures = json.loads(_command("evaluate", out, "--json", *evaluation.split()))
            mean, error = figures["episode_return_mean"], figures["episode_return_stderr"]
            more = figures.get("policies") or figures.get("info", "")
            print(f"    {evaluation}: {mean:.3f} +- {error:.3f} {more}", flush=True)


def _greedy(goods):
    weights, values = (goods["items"].T + 2) / 4
    return int(np.where(goods["fits"], values / np.maximum(weights, 1e-9), -1).argmax())


def _nearest(cities):
    return int(np.where(cities["unvisited"], cities["places"][:, 4], np.inf).argmin())


_GREEDY, _NEAREST = (f"--heuristic benchmarks.learning:{name}" for name in ("_greedy", "_nearest"))
_MANY, _BEST = "--episodes 1000", "--episodes 1000 --deterministic"
_LONG = "--set env_config.generator.num_items=200 env_config.generator.total_budget"
_RPG = [_MANY, f"{_MANY} --random", f"{_MANY} --heuristic"]
_EXPERIMENTS = {
    "rpg_ppo": _RPG,
    **{f"rpg_{name}": [_MANY] for name in ("appo", "impala", "dqn", "modelv2")},
    "team_rpg_ppo": ["--episodes 500"],
    "squad_ppo": [_MANY],
    "binpack_ppo": [_MANY, _BEST, f"{_MANY} --random", f"{_MANY} --heuristic"],
    "archers_ppo": ["--episodes 200", "--episodes 200 --random"],
    "tictactoe_self_play": ["--episodes 5000 --opponent random"],
    "knapsack_ppo": [
        _MANY,
        _BEST,
        f"{_MANY} {_GREEDY}",
        *(
            f"{who} {_LONG}={budget}"
            for budget in (50, 25)
            for who in (_MANY, f"{_MANY} {_GREEDY}")
        ),
    ],
    "tsp_ppo": [_MANY, _BEST, f"{_MANY} {_NEAREST}"],
}
CASES = {
    "relic": relic,
    "attention": partial(ability, tasks.Twins, {"attention_layers": 1}),
    "relative": partial(ability, tasks.Bearing, {"relative": {"others.location": "me"}}),
    "algorithms": algorithms,
    **{name: partial(experiment, evaluations) for name, evaluations in _EXPERIMENTS.items()},
}

if __name__ == "__main__":
    timing.run(CASES, __doc__)
