"""How soon `default_config` gives a good policy, on one core and as the median of three seeds.

It needs `pip install stable-baselines3 box2d mujoco`.
"""

import os
import statistics
from functools import partial

import gymnasium as gym

from rllib_ext import evaluate

from . import peer, timing
from .default_runs import SEEDS, mean_return, train
from .natural_units import Parity, Scheduler, shortest_first
from .relic import SIZES, Relic

#: By task, the return that counts as solved, and the peer's `gamma`.
_TUNED = {
    "CartPole-v1": (475, 0.98),
    "Acrobot-v1": (-100, 0.99),
    "Pendulum-v1": (-250, 0.9),
    "medium": (57.6, 0),
    "large": (57.6, 0),
}


def _medians(rows):
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def tuned(name):
    ratios = []
    for task, (target, gamma) in _TUNED.items():
        env, given = (Relic, {"size": task, "scenes": 50_000}) if task in SIZES else (task, {})
        ours, theirs = [], []
        for seed in SEEDS:
            algo, history = train(env, seed, gamma, given, target, steps=400_000)
            algo.stop()
            ours.append(history[-1][:2])
            theirs.append(peer.tuned(task, target, seed))
        (seconds, steps), (peers, peer_steps) = _medians(ours), _medians(theirs)
        ratios.append(peers / seconds)
        print(
            f"{task}: {seconds:.1f} s and {steps:,.0f} steps, the peer {peers:.1f} s and "
            f"{peer_steps:,} steps, {ratios[-1]:.1f}x",
            flush=True,
        )
    print(f"{name}: {statistics.geometric_mean(ratios):.1f}x in the geometric mean")


def _paying(factor, bounds):
    return gym.wrappers.TransformReward(Scheduler(bounds), lambda reward: reward * factor)


def scheduler(bounds, factor, name):
    env, found = lambda: _paying(factor, bounds), []
    rule = evaluate(shortest_first, env, episodes=500)["episode_return_mean"]
    for seed in SEEDS:
        algo, history = train(env, seed, steps=99_000)
        greedy = evaluate(algo, episodes=500, deterministic=True)["episode_return_mean"]
        learner = history[-1][2]["learners"]["default_policy"]
        found.append((greedy / rule - 1, learner["vf_explained_var"]))
        algo.stop()
    behind, explained = _medians(found)
    each = ", ".join(f"{own:.1%}" for own, _ in found)
    print(f"{name}: {behind:.1%} behind the rule ({each}), explaining {explained:.0%}", flush=True)


def parity(name):
    steps = [train(Parity, seed, target=0.95, steps=100_000)[1][-1][1] for seed in SEEDS]
    print(f"{name}: 0.95 after {statistics.median(steps):,.0f} steps", flush=True)


def _door_key():
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("minigrid:MiniGrid-DoorKey-5x5-v0"))


def _game_2048():
    import jumanji.wrappers

    return jumanji.wrappers.JumanjiToGymWrapper(jumanji.make("Game2048-v1"))


#: Tasks that had no part in finding the defaults: the environment, the peer's, and the seconds.
_UNTUNED = {
    "LunarLander": ("LunarLander-v3", None, 30),
    "Taxi": ("Taxi-v3", None, 30),
    "DoorKey": (_door_key, _door_key, 30),
    "highway": ("highway_env:highway-fast-v0", None, 90),
    "HalfCheetah": ("HalfCheetah-v5", None, 30),
    "2048": ("jumanji:Game2048-v1", _game_2048, 30),
}


def untuned(env, for_peer, seconds, name):
    rows = []
    for seed in SEEDS:
        plain = gym.wrappers.FlattenObservation(for_peer()) if for_peer else gym.make(env)
        theirs, their_steps = peer.untuned(plain, seconds, seed)
        algo, history = train(env, seed, seconds=seconds)
        algo.stop()
        by_then = [result for _, steps, result in history if steps <= their_steps] or [
            history[0][2]
        ]
        last = history[-1]
        rows.append((mean_return(last[2]), last[1], mean_return(by_then[-1]), theirs, their_steps))
    ours, steps, level, theirs, their_steps = _medians(rows)
    print(
        f"{name}, after {seconds} s: {ours:.4g} in {steps:,.0f} steps, the peer {theirs:.4g} in "
        f"{their_steps:,}; ours after as many, {level:.4g}",
        flush=True,
    )


CASES = {
    "tuned": tuned,
    "parity": parity,
    "scheduler": partial(scheduler, False, 1),
    "scheduler-bounds": partial(scheduler, True, 1),
    "scheduler-small-rewards": partial(scheduler, False, 1e-4),
    "scheduler-large-rewards": partial(scheduler, True, 1e4),
    **{f"untuned-{name}": partial(untuned, *own) for name, own in _UNTUNED.items()},
}

if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    timing.run(CASES, __doc__)
