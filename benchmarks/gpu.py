"""Check and time learning on a GPU. It needs one GPU and 13 cores."""

import tempfile
import time
import traceback
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch

from rllib_ext import ModelRunner, compute_actions, configure, export
from rllib_ext.envs.tasks import Gusts, Heist, KeyHolder, Sorting
from rllib_ext.errors import SettingError
from rllib_ext.models.encoder import statistics
from rllib_ext.rllib.ppo.update import epochs_of
from rllib_ext.rllib.stacks import stack_of
from rllib_ext.rllib.trained import Trained

from . import learning, timing, workloads
from .relic import scenes
from .training import Case, end_to_end

_ON_GPU = {"modelv2": {"num_gpus": 1}, "rlmodule": {"num_gpus_per_learner": 1}}
_WORKERS = {"num_env_runners": 12, "train_batch_size": 49152, "minibatch_size": 4096}
#: Steps a second that PPO aims at, on one H100 or H200 with 16 cores.
_GOALS = {"large": 150_000, "small": 200_000}


def agreement(name):
    """A GPU's policy, its checkpoint on the CPU, and a worker on the GPU."""
    seen = [players for players, _ in scenes("medium", 512)]
    for contender, on_gpu in _ON_GPU.items():
        settings = dict.fromkeys((*on_gpu, "num_gpus_per_env_runner"), 0.4)
        case = Case(env_config={"size": "medium"}, settings=settings | {"num_env_runners": 1})
        algo = case.config(contender).build_algo()
        algo.train()
        with tempfile.TemporaryDirectory() as folder:
            algo.save(folder)
            policy = Trained(folder).policy("default_policy")
            assert compute_actions(algo, seen) == compute_actions(folder, seen)
        ops = policy.model.ops if contender == "modelv2" else policy.entities
        batch = ops.network.layout.pack(seen)
        on_cpu, on_cuda = (ops.to(to).encode(batch)[0].detach().cpu() for to in ("cpu", "cuda"))
        np.testing.assert_allclose(on_cuda, on_cpu, atol=1e-4)
        print(f"{name}, {contender}: the GPU and the CPU agree")
        algo.stop()


def graphs(name):
    """PPO's replayed updates against the CPU's, over lists, picks, floats and a restored state."""
    small = {"train_batch_size": 1024, "minibatch_size": 256, "grad_clip": 0.5}
    cases = {
        "lists": Case(env_config={"size": "large"}),
        "floats": Case(env_config={"size": "medium", "continuous": True}),
        "a Select": Case(KeyHolder, {}),
        "deep lists": Case(workloads.Deep, {}),
        "graphs": Case(workloads.Network, {}),
        "images": Case(workloads.Pictures, {}),
    }
    failures = []
    for (title, case), (contender, on_gpu) in product(cases.items(), _ON_GPU.items()):
        moves = []
        for settings in (small, small | on_gpu):
            algo = replace(case, settings=settings).config(contender).build_algo()
            first = _weights(algo)
            algo.train()
            moves.append(_weights(algo) - first)
            with tempfile.TemporaryDirectory() as folder:
                algo.save(folder)
                algo.restore(folder)
            algo.train()
            replayed = getattr(_epochs(algo).static, "replayed", None)
            algo.stop()
        gap = np.linalg.norm(moves[1] - moves[0]) / np.linalg.norm(moves[0])
        how = replayed.obstacle or f"{replayed.captures} captures"
        print(f"{name}, {title}, {contender}: {gap:.2%} from the CPU's updates; {how}", flush=True)
        failures += [title] * bool(replayed.obstacle or not gap < 0.05)
    assert not failures, failures


def others(name):
    """All that learns without a CUDA graph."""
    few, medium = {"train_batch_size": 1024}, {"size": "medium"}
    at_once = {"num_steps_sampled_before_learning_starts": 256}
    cases = {
        "APPO": (Case(algorithm="APPO"), {}),
        "IMPALA": (Case(algorithm="IMPALA"), {}),
        "DQN": (Case(algorithm="DQN", settings=at_once), {}),
        "SAC": (
            Case(env_config=medium | {"continuous": True}, algorithm="SAC", settings=at_once),
            {},
        ),
        "an LSTM": (Case(env_config=medium, settings=few, model={"use_lstm": True}), {}),
        "attention": (Case(env_config=medium, settings=few), {"attention_layers": 1}),
        "a Chain": (Case(Heist, {}, settings=few), {}),
        "a ForEach": (Case(Sorting, {}, settings=few), {}),
        "a central critic": (Case(Gusts, {}, settings=few), {"critic": "state"}),
        "a teacher": (Case(KeyHolder, {}, settings=few), {"imitate": {"teacher": "random"}}),
    }
    failures = []
    for (title, (case, options)), (contender, on_gpu) in product(cases.items(), _ON_GPU.items()):
        if contender == "modelv2" and case.algorithm in ("DQN", "SAC"):
            continue
        config = replace(case, settings=case.settings | on_gpu).stock_config(contender)
        try:
            algo = configure(config, **options).build_algo()
            first, deadline = _weights(algo), time.monotonic() + 20
            while np.array_equal(_weights(algo), first):
                assert time.monotonic() < deadline, "The weights never changed."
                algo.train()
            algo.stop()
            print(f"{name}, {title}, {contender}: learns", flush=True)
        except Exception:  # A GPU's time is dear, so one run shows every fault.
            failures.append(title)
            traceback.print_exc(limit=-5)
    assert not failures, failures


def _weights(algo):
    weights = stack_of(algo.config).learned_weights(algo, "default_policy")
    learned = [own for key, own in weights.items() if statistics.NAME not in key]
    return np.concatenate(list(map(np.ravel, learned)))


def _epochs(algo):
    if algo.config.enable_rl_module_and_learner:
        return epochs_of(algo.learner_group._learner.get_optimizer(), None)
    return epochs_of(algo.get_policy()._optimizers[0], None)


def runner(name):
    seen = {agent: players for agent, (players, _) in enumerate(scenes("medium", 512))}
    algo = Case(env_config={"size": "medium"}).config("rlmodule").build_algo()
    with tempfile.TemporaryDirectory() as folder:
        path = export(algo, Path(folder, "policy.onnx"))
        algo.stop()
        try:
            on_cpu, on_gpu = (ModelRunner(path, to, deterministic=True) for to in ("cpu", "gpu"))
        except SettingError as error:
            print(f"{name}: NOT CHECKED. {error}")
            return
    assert on_gpu.act(seen) == on_cpu.act(seen)
    print(f"{name}: the GPU and the CPU agree")


def learns(name):
    for contender, on_gpu in _ON_GPU.items():
        learning.relic(name, {contender: on_gpu})


def speed(name):
    for algorithm, size in (("PPO", "large"), ("PPO", "small"), ("APPO", "large")):
        sizes = (
            _WORKERS if algorithm == "PPO" else {"num_env_runners": 12, "train_batch_size": 12288}
        )
        for contender, on_gpu in _ON_GPU.items():
            case = Case(env_config={"size": size}, algorithm=algorithm, settings=sizes | on_gpu)
            algo = case.config(contender).build_algo()
            goal = f" (goal {_GOALS[size]:,})" if algorithm == "PPO" else ""
            rate = end_to_end(algo)
            print(
                f"{name}, {algorithm}, {size}, {contender}: {rate:,.0f} steps/s{goal}", flush=True
            )
            algo.stop()


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU.")
    checks = {"agreement": agreement, "graphs": graphs, "others": others, "runner": runner}
    timing.run(checks | {"learning": learns, "speed": speed}, __doc__)
