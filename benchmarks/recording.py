"""What recording adds to the CPU time of sampling, and how fast a recording is read.

Each ratio comes from one run, in which the recording's own calls and its thread are timed.
"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from rllib_ext import default_config
from rllib_ext.envs import RPG, SquadRPG, TeamRPG, rpg_heuristic, squad_commander
from rllib_ext.experiments.evaluation import lineup_of
from rllib_ext.recording.reading import read_steps
from rllib_ext.recording.taping import Tape

from . import timing
from .relic import Relic

MODEL = "model"


class TimedTape(Tape):
    seconds = 0.0

    def timed(self, name, *arguments):
        started = time.thread_time()
        getattr(Tape, name)(self, *arguments)
        self.seconds += time.thread_time() - started

    def observe(self, *arguments):
        self.timed("observe", *arguments)

    def decide(self, *arguments):
        self.timed("decide", *arguments)

    def _write(self):
        self.timed("_write")


def trial(lineup, episodes, folder):
    collector = lineup.collector(episodes, seed=0)
    tape = TimedTape(collector, episodes, folder)
    began, began_here = time.process_time(), time.thread_time()
    tape.play()
    in_all, sampling = time.process_time() - began, time.thread_time() - began_here - tape.seconds
    choices, began = next(iter(collector.samplers.values())).choices, time.process_time()
    steps = sum(map(len, read_steps(folder, choices, rng=np.random.default_rng(0))))
    reading = time.process_time() - began
    size = sum(path.stat().st_size for path in Path(folder).iterdir())
    shares = tape.seconds / sampling, in_all / sampling - 1
    return *shares, steps / sampling, steps / reading, size / steps


def case(player, env, settings, episodes, name):
    if player == MODEL:
        config = default_config(env, env_config=settings).env_runners(num_env_runners=0)
        player = config.build_algo()
    lineup, trials = lineup_of(player, env, settings), []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            trials.append(trial(lineup, episodes, folder))
    here, in_all, sampled, read, size = map(statistics.median, zip(*trials, strict=True))
    print(
        f"{name}: recording adds {here:.1%} to the loop, and {in_all:.1%} with its thread. "
        f"Steps a second: {sampled:,.0f} sampled, {read:,.0f} read. {size:,.0f} bytes a step.",
        flush=True,
    )


CASES = {
    "rpg": partial(case, rpg_heuristic, RPG, {}, 200),
    "squad": partial(case, squad_commander, SquadRPG, {}, 100),
    "teams": partial(case, "random", TeamRPG, {}, 64),
    # This environment costs next to nothing, so recording weighs the most, above all at random.
    "small_model": partial(case, MODEL, Relic, {"size": "small"}, 1280),
    "large_model": partial(case, MODEL, Relic, {"size": "large"}, 320),
    "small_random": partial(case, "random", Relic, {"size": "small"}, 1280),
    "large_random": partial(case, "random", Relic, {"size": "large"}, 320),
}

if __name__ == "__main__":
    timing.run(CASES, __doc__)
