"""What passes between environments, policies and the collector."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from rllib_ext.ragged import RaggedBatch

AgentID: TypeAlias = Hashable
PolicyID: TypeAlias = str


@dataclass(eq=False, slots=True)
class Episode:
    """What the `Ledger` does not hold of an episode. Kept for many agents, or for an observer."""

    env_index: int
    id: int
    length: int = 0
    lives: list["Life"] = field(default_factory=list)
    #: The observer's own object for it.
    view: Any = None

    @property
    def total_reward(self) -> float:
        return sum(life.total_reward for life in self.lives)

    def mean_returns(self) -> dict[PolicyID, float]:
        """By policy, the return of its average agent."""
        returns: dict[PolicyID, dict[AgentID, float]] = {}
        for life in self.lives:
            agents = returns.setdefault(life.policy_id, {})
            agents[life.agent_id] = agents.get(life.agent_id, 0.0) + life.total_reward
        return {key: sum(agents.values()) / len(agents) for key, agents in returns.items()}


@dataclass(eq=False, slots=True)
class Life:
    """One agent, from its first observation to its last. One that returns starts another."""

    env_index: int
    agent_id: AgentID
    policy_id: PolicyID
    #: A small number that no other living agent has.
    slot: int
    episode_id: int = 0
    #: Its place among its episode's lives.
    rank: int = 0
    total_reward: float = 0.0
    #: Earned since its last decision.
    pending_reward: float = 0.0
    steps: int = 0
    over: bool = False
    #: How many of its steps the metrics have counted.
    reported: int = 0
    #: Its policy's latest action and other outputs, kept only for an observer.
    decision: tuple[Any, dict[Any, Any]] | None = None
    #: A heuristic's own object for it.
    state: Any = None

    def __str__(self) -> str:
        agent = "" if self.agent_id is None else f"agent {self.agent_id!r} of "
        return f"{agent}environment {self.env_index}"


@dataclass(slots=True)
class Arrivals:
    """Agents of one policy that each got an observation. Every array has one item for each."""

    policy_id: PolicyID
    lives: np.ndarray
    slots: np.ndarray
    episode_ids: np.ndarray
    ranks: np.ndarray
    #: The agent's steps so far: 0 with its first observation.
    steps: np.ndarray
    #: None for agents that ended with no new observation.
    observations: RaggedBatch | None
    #: As the environments gave them, where they came one by one.
    raw: Sequence[Any] | None
    #: The episode's length so far.
    times: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    #: None if all are empty.
    infos: np.ndarray | None


@dataclass(slots=True)
class Waiting:
    """Agents of one policy that want a decision."""

    lives: np.ndarray
    slots: np.ndarray
    observations: RaggedBatch
    raw: Sequence[Any] | None
    #: Whether it is the agent's first observation, which no action led to.
    fresh: np.ndarray
    rewards: np.ndarray


@dataclass(slots=True)
class Orders:
    """The actions of one policy's waiting agents, ready for their environments."""

    waiting: Waiting
    #: An array for each part of the action space.
    arrays: list[np.ndarray]


def objects(values: Sequence[Any]) -> np.ndarray:
    """A 1-D object array, whatever the values are."""
    return np.fromiter(values, object, len(values))
