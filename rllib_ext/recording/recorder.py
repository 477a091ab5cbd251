"""`rllib_ext.Recorder`"""

import os
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Self

import gymnasium as gym

from rllib_ext.actions import ActionLayout, Choices, choices_for
from rllib_ext.actions.choices import mask_in
from rllib_ext.actions.masks import ORDERS
from rllib_ext.errors import ActionError, SettingError, suggestion
from rllib_ext.ragged import Layout
from rllib_ext.ragged.node import brief
from rllib_ext.ragged.paths import FieldName
from rllib_ext.ragged.spaces import TableSpecs
from rllib_ext.rollout.groups import Step, require_step_result

from .logbook import Logbook


class Recorder:
    """Wraps an environment, and writes the episodes that are played in it as Parquet files.

    It is used in the environment's place. An action that does not fit its space, or that a mask
    forbids, raises `ActionError` before the environment gets it, and the episode can go on.
    `reset` ends an episode under way as truncated, while `close` drops it.

    Args:
        env: A Gymnasium environment, a `MultiAgentEnv`, or PettingZoo's `ParallelEnv`.
        folder: Where the files go, beside any that are there.
        every_s: The least time between two writes. By default, each episode is on the disk when
            its last `step` returns, which costs a few milliseconds.
        policy_of: From an agent's id to the name for the column `policy`.
        ignore: Fields to leave out. This and the rest are as for `configure`.
        tables: Padded arrays, whose padding is then neither checked nor kept.
        for_each: Reads a `Sequence` or a padded action as a `ForEach`.
        chain: Reads an action as a `Chain`.
        select: Reads a `Discrete` as a `Select`.
        action_mask_key: The name of the mask in an observation or an info.
        mask_order: "declared" or "sorted", for a flat mask over a `Dict`.

    Example:
        >>> import tempfile
        >>> with Recorder(gym.make("CartPole-v1"), tempfile.mkdtemp()) as env:
        ...     observation, info = env.reset()
        ...     while not any(env.step(0)[2:4]):
        ...         pass
    """

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> "Recorder":
        is_gym = cls is Recorder and isinstance(env, gym.Env) and not _spaces_by_agent(env)
        return super().__new__(_GymRecorder if is_gym else cls)

    def __init__(
        self,
        env: Any,
        folder: str | os.PathLike[str],
        *,
        every_s: float = 0.0,
        policy_of: Callable[[Hashable], str] | None = None,
        ignore: Iterable[FieldName] = (),
        tables: TableSpecs | None = None,
        for_each: Any = None,
        chain: Any = None,
        select: Any = None,
        action_mask_key: str = "action_mask",
        mask_order: str | None = None,
    ) -> None:
        by_agent = _spaces_by_agent(env)
        if not (by_agent or isinstance(env, gym.Env)):
            raise SettingError(
                "A Recorder takes a Gymnasium environment, a MultiAgentEnv or a ParallelEnv, not a "
                f"{type(env).__name__}. For a vector environment, wrap each copy. For PettingZoo's "
                "turn-based API, pass rllib_ext.envs.TurnBasedAdapter(env)."
            )
        if not isinstance(every_s, int | float) or not every_s >= 0:
            raise SettingError(f"every_s must be a number of seconds, not {every_s!r}.")
        if mask_order not in (None, *ORDERS):
            raise SettingError(
                f"mask_order cannot be {mask_order!r}. {suggestion(mask_order, ORDERS)}"
            )
        if isinstance(self, gym.Wrapper):
            gym.Wrapper.__init__(self, env)
        self.env, self._is_alone = env, by_agent is None
        ignored, rereads = list(ignore), {"for_each": for_each, "chain": chain, "select": select}

        def choices_of(agent_id: Hashable) -> Choices:
            spaces = by_agent(agent_id) if by_agent else (env.observation_space, env.action_space)
            layout = Layout(spaces[0], ignore=ignored, tables=tables)
            actions = ActionLayout(spaces[1], rereads, mask_in(layout, action_mask_key))
            return choices_for(layout, actions, action_mask_key, mask_order)

        agents = getattr(env.unwrapped, "possible_agents", None) or () if by_agent else [None]
        self._logbook = Logbook(folder, choices_of, agents, policy_of)
        self._every_s, self._due_at = every_s, 0.0
        weakref.finalize(self, self._logbook.write)  # Also when an exception ends the program.

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        self._logbook.end()
        self._write_if_due()
        result = self.env.reset(*args, **kwargs)
        self._logbook.begin(*map(self._by_agent, result))
        return result

    def step(self, action: Any) -> Any:
        if not (self._is_alone or isinstance(action, Mapping)):
            raise ActionError(f"Expected a dict of actions by agent, got {brief(action)}.")
        moves = self._logbook.moves(self._by_agent(action))
        try:
            require_step_result(result := self.env.step(action))
            self._logbook.note(moves, Step(*map(self._by_agent, result)))
        except BaseException:
            self._logbook.drop()  # With a step missing, the rest would not follow from its start.
            raise
        self._write_if_due()
        return result

    def close(self) -> None:
        self._logbook.drop()
        try:
            self._logbook.write()
        finally:
            self.env.close()

    def _by_agent(self, value: Any) -> Any:
        return {None: value} if self._is_alone else value

    def _write_if_due(self) -> None:
        if self._logbook.has_unwritten and time.monotonic() >= self._due_at:
            self._logbook.write()
            self._due_at = time.monotonic() + self._every_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> Any:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


class _GymRecorder(Recorder, gym.Wrapper[Any, Any, Any, Any]):
    """Gymnasium's own wrappers and tools take nothing else."""


def _spaces_by_agent(env: Any) -> Callable[[Hashable], tuple[Any, Any]] | None:
    """Both libraries are known by their shape, so that neither is imported."""
    inner = getattr(env, "unwrapped", env)
    if hasattr(inner, "get_observation_space") and hasattr(inner, "possible_agents"):
        return lambda agent: (inner.get_observation_space(agent), inner.get_action_space(agent))
    if callable(getattr(env, "observation_space", None)) and not hasattr(type(env), "agent_iter"):
        return lambda agent: (env.observation_space(agent), env.action_space(agent))
    return None
