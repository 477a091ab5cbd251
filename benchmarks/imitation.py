"""Starting from a teacher or from recorded play, with default settings and three seeds."""

import statistics
import tempfile
import time
from functools import partial
from itertools import permutations

import numpy as np
import psutil

from rllib_ext import Recorder, default_config, evaluate
from rllib_ext.envs import RPG, BatchedRPG, rpg_heuristic
from rllib_ext.experiments.building import first_config
from rllib_ext.experiments.experiment import load
from rllib_ext.rllib.supervision import supervisor_of

from . import timing
from .default_runs import SEEDS
from .learning import _nearest
from .natural_units import Scheduler, shortest_first
from .structured import _STEPS, Rally
from .teams import SPREAD

_GOAL, _EPISODES, _AFTERWARDS = 0.95, 200, 200_000


def towards_flag(seen):
    gaps = np.abs(seen["units"][:, None] + _STEPS - seen["flag"]).sum(axis=2)
    return gaps.argmin(axis=1).tolist()


def cover(seen):
    """For simple_spread: head for one's own landmark under the shortest assignment, and brake."""
    marks, agents = seen[4:10].reshape(3, 2), np.append([0, 0], seen[10:14]).reshape(3, 2)
    ways = np.linalg.norm(marks[None] - agents[:, None], axis=2)
    own = min(permutations(range(3)), key=lambda order: ways[range(3), order].sum())[0]
    gap = marks[own] - 0.3 * seen[:2]
    axis = int(abs(gap[1]) >= abs(gap[0]))
    return 0 if abs(gap[axis]) < 0.04 else 1 + 2 * axis + int(gap[axis] > 0)


def _return(policy, env=None, episodes=_EPISODES):
    """Of sampled actions, always on the same episodes."""
    return evaluate(policy, env, episodes=episodes, seed=7)["episode_return_mean"]


def _course(env, seed, share, until, **options):
    """Yields the steps, the phase and the `share` of the way, each time the steps have grown."""
    algo = default_config(env, **options).debugging(seed=seed).build_algo()
    steps = due = 0
    try:
        while steps < until:
            result = algo.train()
            if (steps := int(result["num_env_steps_sampled_lifetime"])) >= min(due, until):
                due = steps + min(0.4 * steps, 10_000 if steps < 50_000 else 30_000)
                yield steps, result.get("imitation", {}).get("phase"), share(algo)
    finally:
        algo.stop()


def from_teacher(env, teacher, name, episodes=_EPISODES):
    low, high = _return("random", env, episodes), _return(teacher, env, episodes)
    print(f"{name}: random play {low:.4g}, the teacher {high:.4g}")

    def share(algo):
        return (_return(algo, None, episodes) - low) / (high - low)

    rows = []
    for seed in SEEDS:
        course = list(_course(env, seed, share, 41_000 + _AFTERWARDS, imitate={"teacher": teacher}))
        soon = next((steps for steps, _, own in course if own >= _GOAL), np.inf)
        later = np.array([own for _, phase, own in course if phase != "imitating"])
        later = np.append(course[-len(later) - 1][2], later)
        # From scratch, there is no need to look further than the target asks.
        plain = _course(env, seed, share, min(5 * soon, 300_000)) if soon < np.inf else ()
        scratch = next((steps for steps, _, own in plain if own >= _GOAL), np.inf)
        rows.append((soon, scratch, (np.maximum.accumulate(later) - later).max(), later[-1]))
        print(
            f"  seed {seed}, from scratch {scratch}:",
            *(f"{steps}:{own:.2f}" for steps, _, own in course),
            flush=True,
        )
    soon, scratch, fall, last = map(statistics.median, zip(*rows, strict=True))
    print(
        f"  95% of the way after {soon} steps, and from scratch after {scratch}. After the "
        f"hand-over it falls by {fall:.1%} at most, and ends at {last:.0%}.",
        flush=True,
    )


def weak_teacher(name):
    experiment, _ = load("tsp_ppo", ["imitate.teacher=benchmarks.learning:_nearest"])
    for seed in SEEDS:
        algo, steps = first_config(experiment).debugging(seed=seed).build_algo(), 0
        while steps < 400_000:
            steps = algo.train()["num_env_steps_sampled_lifetime"]
        teacher = evaluate(
            _nearest, experiment.env, env_config=algo.config.env_config, episodes=_EPISODES, seed=7
        )["episode_return_mean"]
        print(
            f"{name}, seed {seed}: {_return(algo):.3f}, against {teacher:.3f}",
            flush=True,
        )
        algo.stop()


def _record(folder, steps):
    with Recorder(RPG(), folder) as env:
        seen, _ = env.reset(seed=0)
        for _ in range(steps):
            seen, _, terminated, truncated, _ = env.step(rpg_heuristic(seen))
            seen = env.reset()[0] if terminated or truncated else seen


def from_files(name):
    """One pass over each data set of the RPG, beside PPO's learner on the same model."""
    plain = default_config(RPG).build_algo()
    seconds = [plain.train()["timers"]["learner_update_timer"] for _ in range(30)][-1]
    rate = plain.config.total_train_batch_size / seconds
    print(f"{name}: PPO's learner takes {rate:,.0f} steps a second")
    for steps in (50_000, 500_000):
        with tempfile.TemporaryDirectory() as folder:
            _record(folder, steps)
            algo = default_config(RPG, imitate={"data": folder, "steps": 500_000}).build_algo()
            started, memory, result = time.perf_counter(), [], algo.train()
            while result["imitation"]["phase"] == "imitating":
                result = algo.train()
                memory.append(psutil.Process().memory_info().rss)
            taught = supervisor_of(algo).guidance.get_state()["imitation"]["taught"]
            print(
                f"  {steps:,} recorded steps: {taught / (time.perf_counter() - started):,.0f} a "
                f"second, at most {max(memory) >> 20} MB resident, return {_return(algo):.2f}",
                flush=True,
            )
            algo.stop()


CASES = {
    "scheduler": partial(from_teacher, Scheduler, shortest_first),
    "rally": partial(from_teacher, Rally, towards_flag),
    "rpg": partial(from_teacher, BatchedRPG, rpg_heuristic, episodes=1500),
    "spread": partial(from_teacher, SPREAD, cover),
    "weak-teacher": weak_teacher,
    "files": from_files,
}

if __name__ == "__main__":
    timing.run(CASES, __doc__)
