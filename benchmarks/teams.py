"""Central critics with default settings, on one core and as the median of three seeds.

The comparisons with MAPPO need `pip install torchrl`.
"""

import os
import statistics
from functools import partial

import numpy as np

from rllib_ext import evaluate
from rllib_ext.envs.tasks import ROUNDS, Gusts

from . import timing
from .default_runs import SEEDS, mean_return, train, trainer

SPREAD = "mpe2.simple_spread_v4:parallel_env"


def hidden_state(name):
    for options in ({"critic": "state"}, {}):
        runs = [train(Gusts, seed, target=0.9 * ROUNDS, steps=300_000, **options) for seed in SEEDS]
        steps = [int(history[-1][1]) for _, history in runs]
        print(f"{name}, {options or 'plain'}: {statistics.median(steps):,} steps, of {steps}")


def cost(name):
    for agents in (4, 64):
        make = partial(trainer, "jaxmarl:MPE_simple_spread_v3", {"num_agents": agents})
        rates = timing.rates({"plain": make(), "team": make(critic="team")}, seconds=6)
        print(
            f"{name}, {agents} agents: {rates['plain'] / rates['team']:.2f}x a plain critic's time"
        )


def against_mappo(scenario, agents, name):
    from .mappo import mappo

    rows = []
    for seed in SEEDS:
        seconds, goal = mappo(scenario, agents, seed)
        given = {"target": goal * agents, "seconds": seconds, "critic": "team"}
        if scenario == "simple_spread":
            algo, history = train(SPREAD, seed, env_config={"N": agents}, **given)
        else:
            algo, history = train(
                f"vmas:{scenario}", seed, env_config={"n_agents": agents}, **given
            )
        algo.stop()
        rows.append((goal, seconds, mean_return(history[-1][2]) / agents, history[-1][0]))
        print(
            f"{name}, seed {seed}: MAPPO's return and seconds, then ours: {np.round(rows[-1], 2)}"
        )
    print(f"{name}: {statistics.median(row[1] / row[3] for row in rows):.1f}x sooner", flush=True)


def long_spread(name):
    for seed in SEEDS:
        algo, _ = train(SPREAD, seed, steps=300_000, critic="team")
        found = evaluate(algo, episodes=300)["episode_return_mean"]
        algo.stop()
        print(f"{name}, seed {seed}: {found:.1f} after 300,000 steps", flush=True)


CASES = {
    "hidden-state": hidden_state,
    "cost": cost,
    "navigation": partial(against_mappo, "navigation", 3),
    "balance": partial(against_mappo, "balance", 3),
    "spread": partial(against_mappo, "simple_spread", 3),
    "long-spread": long_spread,
}

if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    timing.run(CASES, __doc__)
