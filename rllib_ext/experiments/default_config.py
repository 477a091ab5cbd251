"""A config that learns, from an environment alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack, cast

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_ext.console import say
from rllib_ext.errors import SettingError
from rllib_ext.models.options import ModelOptions
from rllib_ext.rllib.defaults import described, leave_open
from rllib_ext.rllib.guidance import Source

from .building import probed_config
from .experiment import Experiment


def default_config(
    env: str | Callable[..., Any],
    algorithm: str = "PPO",
    *,
    env_config: Mapping[str, Any] | None = None,
    imitate: Mapping[str, Any] | None = None,
    init_from: Source | Mapping[str, Source] | None = None,
    curriculum: Sequence[Mapping[str, Any]] | None = None,
    **options: Unpack[ModelOptions],
) -> AlgorithmConfig:
    """Make a configured `AlgorithmConfig` whose settings suit an environment and this machine.

    It plays a few steps at random to time the environment, and prints what it chose. Many agents
    share one policy.

    Args:
        env: A class, a function that makes an environment, or a name.
        algorithm: "PPO", "APPO", "IMPALA", "DQN" or "SAC".
        env_config: The environment's settings.
        imitate: A `teacher` or recorded `data` to learn from first, as for `configure`.
        init_from: A run or a checkpoint whose weights to start from, as for `configure`.
        curriculum: Stages of `env_config`, as for `configure`.
        **options: Those of the entity model, which `docs/keys.md` lists.

    Returns:
        An ordinary config, which RLlib's methods may change before `build_algo()`.

    Raises:
        SettingError: If the environment cannot be made, or an option cannot be honoured.

    Example:
        >>> algo = default_config("CartPole-v1").training(gamma=0.98).build_algo()
        >>> algo.train()["training_iteration"]
        1
        >>> algo.stop()
    """
    if not isinstance(algorithm, str):
        raise SettingError(f"algorithm must be a name, such as 'PPO', not {algorithm!r}.")
    settings = {"env_config": dict(env_config or {})}
    experiment = Experiment(cast(str, env), algorithm, config=settings, options=dict(options))
    experiment = replace(
        experiment,
        imitate=cast(Any, imitate or {}),
        init_from=cast(Any, init_from or ""),
        curriculum=cast(Any, curriculum or []),
    )
    config: AlgorithmConfig = probed_config(experiment)
    say("\n".join(described(config)), to_stderr=True)
    leave_open(config, options)
    return config
