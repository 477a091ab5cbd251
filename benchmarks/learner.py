"""PPO's learner: against the peer and an earlier release, its share of arithmetic, and two cores.

`peer` needs `pip install stable-baselines3`. For `release`, set RELEASE to a checkout of that one,
with `envs`, `models` and `tune_configs` moved into its `rllib_ext`.
"""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium as gym
import torch

from . import timing
from .training import Case, training

_ROOT = Path(__file__).resolve().parent.parent
_TRUNK = {"fcnet_hiddens": [128, 128], "fcnet_activation": "relu", "vf_share_layers": True}
_SIZES, _STACKS = ("small", "large"), ("modelv2", "rlmodule")
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_", "mkldnn::_linear_pointwise")
#: Trains for one iteration at each line that it reads, and answers with its steps so far.
_SERVER = """
import logging, os, sys
os.sched_setaffinity(0, {cores})
answers, sys.stdout = sys.stdout, sys.stderr
logging.disable(logging.WARNING)
import rllib_ext
from benchmarks.training import Case
rllib_ext.start_local_ray(logging_level="ERROR", log_to_driver=False)
algo = ({config}).build_algo()
for _ in sys.stdin:
    print("steps", algo.train()["num_env_steps_sampled_lifetime"], file=answers, flush=True)
"""


def _elsewhere(stack, config, cores, root=_ROOT):
    """Like `training`, in a process of its own that lasts as long as `stack`."""
    code = _SERVER.format(config=config, cores=sorted(os.sched_getaffinity(0))[:cores])
    variables = os.environ | {"PYTHONPATH": str(root)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    server = stack.enter_context(
        subprocess.Popen([sys.executable, "-c", code], cwd=root, env=variables, **pipes)
    )
    totals = [0.0]

    def work():
        server.stdin.write("\n")
        totals.append(float(next(own for own in server.stdout if own.startswith("steps"))[6:]))
        return totals[-1] - totals[-2]

    return work


def against_peer(name):
    from . import peer

    for size in _SIZES:
        algos = {key: Case(env_config={"size": size}).config(key).build_algo() for key in _STACKS}
        model = peer.on_relic(size, 512, 0)
        works = {key: training(algo) for key, algo in algos.items()}
        found = timing.rates(works | {"peer": lambda model=model: model.learn(4096).num_timesteps})
        theirs = {"peer": found.pop("peer")}
        timing.show(f"{name}, {size}, steps/s", found, theirs)
        for algo in algos.values():
            algo.stop()


def against_release(name):
    if "RELEASE" not in os.environ:
        print(f"{name}: NOT MEASURED, as RELEASE is not set")
        return
    for size, key in product(_SIZES, _STACKS):
        config = f"Case(env_config={{'size': {size!r}}}, model={_TRUNK}).config({key!r})"
        with ExitStack() as stack:
            roots = {key: _ROOT, "release": Path(os.environ["RELEASE"])}
            found = timing.rates({k: _elsewhere(stack, config, 1, own) for k, own in roots.items()})
        timing.show(f"{name}, {size}, shared trunk, steps/s", {key: found.pop(key)}, found)


def products(name):
    """The profiler slows each call, so the learner's whole time is taken without it."""
    for size, (title, model) in product(_SIZES, {"default": {}, "shared trunk": _TRUNK}.items()):
        algo = Case(env_config={"size": size}, model=model).config("rlmodule").build_algo()
        learn = partial(algo.learner_group.update, num_epochs=4, minibatch_size=512)
        learn = partial(learn, episodes=algo.env_runner.sample(), shuffle_batch_per_epoch=True)
        seconds = 1 / timing.rate(lambda learn=learn: bool(learn()))
        with torch.profiler.profile() as profile:
            learn()
        events = [own for own in profile.key_averages() if own.key in _PRODUCTS]
        share = sum(own.self_cpu_time_total for own in events) / 1e6 / seconds
        print(f"{name}, {size}, {title}: {share:.0%} of the learner's {1000 * seconds:.0f} ms")
        algo.stop()


class Busy(gym.Wrapper):
    """CartPole, with a millisecond of work in each step."""

    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        started = time.thread_time()
        while time.thread_time() - started < 1e-3:
            pass
        return self.env.step(action)


def cores(name):
    for title, arguments in {
        "large": "'benchmarks.relic:Relic', env_config={'size': 'large'}",
        "the RPG": "'RPG-v0'",
        "1 ms": "'benchmarks.learner:Busy'",
    }.items():
        config = f"rllib_ext.default_config({arguments})"
        with ExitStack() as stack:
            counts = {"two cores": 2, "one core": 1}
            found = timing.rates({key: _elsewhere(stack, config, n) for key, n in counts.items()})
        timing.show(f"{name}, {title}, steps/s", {"two cores": found.pop("two cores")}, found)


if __name__ == "__main__":
    cases = {"peer": against_peer, "release": against_release, "products": products}
    timing.run(cases | {"cores": cores}, __doc__)
