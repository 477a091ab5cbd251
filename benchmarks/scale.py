"""Memory, bytes and time as runs and observations grow."""

import gc
import pickle
import tracemalloc

import psutil
import ray

from . import timing, workloads
from .training import Case, end_to_end, sampled


def long_run(name):
    settings = {"train_batch_size": 16384, "minibatch_size": 4096, "num_epochs": 1}
    case = Case(env_config={"size": "small"}, settings=settings, model={"fcnet_hiddens": [32]})
    for contender in ("modelv2", "rlmodule"):
        algo, sizes, steps = case.config(contender).build_algo(), [], 0
        for millions in range(1, 6):
            while steps < millions * 1_000_000:
                steps = algo.train()["num_env_steps_sampled_lifetime"]
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss >> 20)
        print(f"{name}, {contender}, resident MB after each million steps: {sizes}")
        algo.stop()


def entities(name):
    settings = {"num_envs_per_env_runner": 4, "train_batch_size": 64, "minibatch_size": 16}
    for count in (100, 1000, 10_000):
        case = Case(workloads.Swarm, {"entities": count, "scenes": 4}, settings=settings)
        algo = case.config("rlmodule").build_algo()
        print(f"{name}, {count:,}: {1e6 / end_to_end(algo) / count:.2f} us for each, end to end")
        algo.stop()


def transfer(name):
    """What a worker sends, and what taking it in costs the learner's process."""
    for size, contenders in (("large", Case.contenders), ("roomy", "modelv2 rlmodule")):
        for contender in contenders.split():
            algo = Case(env_config={"size": size}).config(contender).build_algo()
            drawn = algo.env_runner.sample()
            reference, size_sent = ray.put(drawn), len(pickle.dumps(drawn))
            reads = timing.rate(lambda reference=reference: ray.get(reference) and 1, seconds=0.5)
            micros = 1e6 / reads
            print(
                f"{name}, {size}, {contender}: {size_sent // 4096:,} bytes a step, read in "
                f"{micros / 4096:.2f} us"
            )
            algo.stop()


def replay(name):
    for contender in ("padded", "rlmodule"):
        algo = Case(algorithm="DQN").config(contender).build_algo()
        sampled(algo)
        tracemalloc.start()
        for _ in range(20):
            algo.local_replay_buffer.add(algo.env_runner.sample())
        before = tracemalloc.get_traced_memory()[0]
        for _ in range(20):
            algo.local_replay_buffer.add(algo.env_runner.sample())
        grown = tracemalloc.get_traced_memory()[0] - before
        tracemalloc.stop()
        print(f"{name}, {contender}: {grown // (20 * 256):,} bytes for each further step")
        algo.stop()


if __name__ == "__main__":
    cases = {"long-run": long_run, "entities": entities, "transfer": transfer, "replay": replay}
    timing.run(cases, __doc__)
