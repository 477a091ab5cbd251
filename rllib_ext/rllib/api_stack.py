"""What is done one way on the ModelV2 API stack, and another on the RLModule one."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from rllib_ext.rollout.return_scale import ReturnScale
from rllib_ext.rollout.samplers import ModelSampler


class Exportable(NamedTuple):
    model: Any
    #: As an export names it. None for an action distribution of the user's own.
    distribution: str | None
    #: That of a TensorFlow 1 policy.
    session: Any = None


class ApiStack(ABC):
    """A `policy` is a ModelV2 `Policy` or an `RLModule`, and `algo` a live `Algorithm`."""

    #: What a training step returns that has done nothing.
    empty_result: Any
    #: What a `policy_mapping_fn` gets besides the agent and the episode, outside a worker.
    mapping_keywords: tuple[str, ...]

    @abstractmethod
    def steps_sampled(self, algo: Any) -> int: ...

    @abstractmethod
    def diverged_policies(self, algo: Any) -> list[str]: ...

    @abstractmethod
    def prepare_learners(self, algo: Any) -> None:
        """For packed and standardised steps, once `algo` is set up or has another policy."""

    @abstractmethod
    def return_scales(self, algo: Any) -> dict[str, ReturnScale]:
        """By policy. Empty where nothing is standardised."""

    @abstractmethod
    def set_return_scales(self, algo: Any, scales: dict[str, ReturnScale]) -> None: ...

    @abstractmethod
    def watch_learner_threads(self, algo: Any) -> Callable[[], None]:
        """Make each wait for APPO's or IMPALA's raise their error. Returns a check for between."""

    @abstractmethod
    def learned_weights(self, algo: Any, policy_id: str) -> Any: ...

    def set_weights(self, algo: Any, policy_id: str, weights: Any) -> None:
        """Everywhere. RLlib's syncing skips a runner whose weights have the learner's number."""
        load = self.weights_loader(policy_id, weights)
        for group in filter(None, (algo.env_runner_group, algo.eval_env_runner_group)):
            group.foreach_env_runner(load)

    @abstractmethod
    def weights_loader(self, policy_id: str, weights: Any) -> Callable[[Any], None]: ...

    @abstractmethod
    def restore_keeping_settings(self, algo: Any, checkpoint: str) -> None:
        """As PBT needs. RLlib would also restore the checkpoint's learning rate or config."""

    @abstractmethod
    def live_policy(self, algo: Any, policy_id: str) -> Any:
        """With the learner's newest weights."""

    def unchanging(self, policy: Any) -> AbstractContextManager[Any]:
        """Meanwhile, no thread learns on a `live_policy`."""
        return nullcontext()

    @abstractmethod
    def stored_policy(self, folder: Path, policy_id: str, spaces: tuple[Any, Any] | None) -> Any:
        """From a checkpoint, for its own spaces or for `spaces`."""

    @abstractmethod
    def weights_of(self, policy: Any) -> dict[str, Any]:
        """By name."""

    @abstractmethod
    def sampler(
        self, policy: Any, config: Any, explore: bool, seed: Any, in_framework: bool
    ) -> ModelSampler:
        """For playing outside training."""

    @abstractmethod
    def exportable(self, policy: Any, config: Any) -> Exportable: ...


def has_fast_sampler(config: Any) -> bool:
    return hasattr(getattr(config, "env_runner_cls", None), "_awaits_weights")


def unpickled(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def set_learning_rate(optimizer: Any, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate
