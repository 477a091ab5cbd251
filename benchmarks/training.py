"""Environment steps a second, sampling alone and end to end, with the same settings for all.

`flat` is stock ModelV2 over RLlib's padding of `Repeated`, and `padded` the stock default stack on
observations padded by hand; `padded-old` and `padded-tf2` are ModelV2 on those. `modelv2`, `tf2`
and `rlmodule` are rllib_ext.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.policy.policy import Policy, PolicySpec

from rllib_ext import configure
from rllib_ext.experiments.settings import algorithm_config

from . import workloads
from .timing import rate, rates, show

OURS = ("modelv2", "tf2", "rlmodule")
_NEW_STACK = ("padded", "rlmodule")
_ASYNC = {"rollout_fragment_length": 16, "num_learners": 0, "num_gpus": 0, "train_batch_size": 1024}
_SETTINGS = {
    "PPO": {"train_batch_size": 4096, "minibatch_size": 512, "num_epochs": 4},
    "APPO": _ASYNC,
    "IMPALA": _ASYNC,
    "DQN": {"rollout_fragment_length": 4, "train_batch_size_per_learner": 256},
    "SAC": {"rollout_fragment_length": 4, "train_batch_size_per_learner": 256},
}


@dataclass
class Case:
    env: Any = workloads.Varied
    env_config: dict = field(default_factory=lambda: {"size": "large"})
    contenders: str = "flat padded modelv2 rlmodule"
    algorithm: str = "PPO"
    settings: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)

    def stock_config(self, contender: str) -> Any:
        new = contender in _NEW_STACK
        settings = {
            "enable_rl_module_and_learner": new,
            "framework": "tf2" if contender.endswith("tf2") else "torch",
            "num_env_runners": 0,
            "num_envs_per_env_runner": 64,
            "min_time_s_per_iteration": 0,
            "min_sample_timesteps_per_iteration": 0,
            "sample_timeout_s": 300,
            "seed": 0,
            "log_level": "ERROR",
            "model": self.model,
        }
        config = algorithm_config(
            self.algorithm, settings | _SETTINGS[self.algorithm] | self.settings
        )
        is_padded = (
            {"padded": True} if contender.startswith("padded") and callable(self.env) else {}
        )
        return config.environment(self.env, env_config=self.env_config | is_padded)

    def config(self, contender: str) -> Any:
        config = self.stock_config(contender)
        if self.env is workloads.Crowd:
            return _half_scripted(config, contender)
        return configure(config) if contender in OURS else config

    def __call__(self, name: str) -> None:
        contenders = self.contenders.split()
        if self.algorithm != "PPO":  # Threads that go on learning rule out taking turns.
            _show(f"{name}, end to end, steps/s", {key: self._alone(key) for key in contenders})
            return
        algos = {key: self.config(key).build_algo() for key in contenders}
        trained = rates({key: training(algo) for key, algo in algos.items()})
        _show(
            f"{name}, sampling, steps/s", rates({k: partial(sampled, a) for k, a in algos.items()})
        )
        _show(f"{name}, end to end, steps/s", trained)
        for algo in algos.values():
            algo.stop()

    def _alone(self, contender: str) -> float:
        algo = self.config(contender).build_algo()
        found = end_to_end(algo)
        algo.stop()
        return found


def _show(title: str, found: dict[str, float]) -> None:
    show(title, {key: found.pop(key) for key in OURS if key in found}, found)


def sampled(algo: Any) -> int:
    drawn = algo.env_runner.sample()
    return sum(part.env_steps() for part in (drawn if isinstance(drawn, list) else [drawn]))


def end_to_end(algo: Any) -> float:
    return rate(training(algo), seconds=5 if hasattr(algo.config, "vtrace") else 2)


def training(algo: Any) -> Callable[[], int]:
    """APPO and IMPALA may sample what they never learn from, so their trained steps count."""
    is_async, done = hasattr(algo.config, "vtrace"), 0

    def work() -> int:
        nonlocal done
        before = done
        while done == before:
            result = algo.train()
            if not is_async:
                done = result["num_env_steps_sampled_lifetime"]
            elif algo.config.enable_rl_module_and_learner:
                learned = result.get("learners", {}).get("__all_modules__", {})
                done = learned.get("num_env_steps_trained_lifetime", done)
            else:
                done = result["num_env_steps_trained"]
        return int(done - before)

    for _ in range(0 if type(algo).__name__ == "PPO" else 8):  # Buffers and queues fill first.
        work()
    return work


def _guard(observation: Any) -> int:
    return len(observation) % 4


class _GuardPolicy(Policy):
    def compute_actions(self, observations, *args, **kwargs):
        return [_guard(observation) for observation in observations], [], {}

    def get_weights(self):
        return {}

    def set_weights(self, weights):
        pass


class _GuardModule(RLModule):
    def _forward(self, batch, **kwargs):
        return {Columns.ACTIONS: torch.tensor(list(map(_guard, batch[Columns.OBS]))).numpy()}


def _half_scripted(config: Any, contender: str) -> Any:
    config.multi_agent(
        policies={"learned": PolicySpec(), "guard": PolicySpec()},
        policy_mapping_fn=lambda agent, *args, **kwargs: "guard" if agent % 2 else "learned",
        policies_to_train=["learned"],
    )
    if contender in OURS:
        return configure(config, heuristics={"guard": _guard})
    if contender in _NEW_STACK:
        specs = {"learned": RLModuleSpec(), "guard": RLModuleSpec(_GuardModule)}
        return config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=specs))
    config.policies["guard"] = PolicySpec(_GuardPolicy)
    return config


def roomy(name: str) -> None:
    """Ten times the limit, on the same data."""
    for contender in ("modelv2", "rlmodule"):
        sizes = ("large", "roomy")
        algos = {
            size: Case(env_config={"size": size}).config(contender).build_algo() for size in sizes
        }
        for phase, work in (("sampling", lambda a: partial(sampled, a)), ("end to end", training)):
            found = rates({size: work(algo) for size, algo in algos.items()})
            show(f"{name}, {contender}, {phase}, steps/s", {"roomy": found.pop("roomy")}, found)
        for algo in algos.values():
            algo.stop()


def evaluation(name: str) -> None:
    settings = {
        "evaluation_interval": 1,
        "evaluation_duration": 64,
        "evaluation_num_env_runners": 0,
    }
    case = Case(env_config={"size": "medium"}, settings=settings)
    algos = {key: case.config(key).build_algo() for key in case.contenders.split()}
    works = {key: lambda algo=algo: algo.evaluate() and 64 for key, algo in algos.items()}
    _show(f"{name}, episodes/s", rates(works))
    for algo in algos.values():
        algo.stop()


def start_up(name: str) -> None:
    """From a config to the first sample, with the libraries loaded."""
    case = Case(env_config={"size": "medium"}, settings={"train_batch_size": 512})
    found: dict[str, list[float]] = {key: [] for key in case.contenders.split()}
    for contender in 5 * list(found):
        started = time.perf_counter()
        algo = case.config(contender).build_algo()
        sampled(algo)
        found[contender].append(1 / (time.perf_counter() - started))
        algo.stop()
    _show(f"{name}, starts/s", {key: statistics.median(own) for key, own in found.items()})


_MEDIUM, _ONE = {"size": "medium"}, {"num_envs_per_env_runner": 1, "train_batch_size": 2048}
_FEW, _NO_FLAT = {"train_batch_size": 1024}, "padded-old padded modelv2 rlmodule"
#: In one process, stock TensorFlow's sampler and learner threads trip over each other.
_REMOTE = {"num_env_runners": 1}
CASES = {
    "ppo-small": Case(env_config={"size": "small"}),
    "ppo-large": Case(),
    "ppo-roomy": roomy,
    "ppo-tf2": Case(contenders="flat-tf2 padded-tf2 tf2"),
    "appo": Case(algorithm="APPO", contenders=_NO_FLAT),
    "impala": Case(algorithm="IMPALA", contenders=_NO_FLAT),
    "appo-tf2": Case(algorithm="APPO", contenders="padded-tf2 tf2", settings=_REMOTE),
    "impala-tf2": Case(algorithm="IMPALA", contenders="padded-tf2 tf2", settings=_REMOTE),
    "dqn": Case(algorithm="DQN", contenders="padded rlmodule"),
    "sac": Case(
        env_config={"size": "large", "continuous": True},
        algorithm="SAC",
        contenders="padded rlmodule",
    ),
    "many-agents": Case(workloads.Crowd, settings=_FEW | {"num_envs_per_env_runner": 16}),
    "one-environment": Case(env_config=_MEDIUM, settings=_ONE),
    "short-episodes": Case(env_config=_MEDIUM | {"length": 3}),
    "lstm": Case(env_config=_MEDIUM, model={"use_lstm": True, "max_seq_len": 16}),
    "deep-nesting": Case(workloads.Deep, {}),
    "graphs": Case(workloads.Network, {}, _NO_FLAT),
    "images": Case(workloads.Pictures, {}, _NO_FLAT, settings=_FEW),
    "cartpole": Case("CartPole-v1", {}),
    "cartpole-one-environment": Case("CartPole-v1", {}, settings=_ONE),
    "evaluation": evaluation,
    "start-up": start_up,
}
