"""What passes between environments, policies and the collector."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rllib_ext.ragged import RaggedBatch

AgentID: TypeAlias = Hashable
PolicyID: TypeAlias = str


@dataclass(eq=False, slots=True)
class AgentTotals:
    """One agent's part in an episode, over all its lives."""

    policy_id: PolicyID
    #: What was credited to its actions, which is what RLlib counts.
    reward: float = 0.0
    #: What came before its first action or after it was done, or was clipped away.
    uncredited: float = 0.0
    steps: int = 0
    lives: int = 0


class Score(NamedTuple):
    """All that one policy's agents earned in an episode."""

    total: float
    agents: int

    @property
    def mean(self) -> float:
        return self.total / self.agents


@dataclass(eq=False, slots=True)
class Episode:
    """What the `Ledger` does not hold of an episode. Kept for many agents, or for an observer."""

    env_index: int
    id: int
    length: int = 0
    #: By rank. One that is over leaves with the rollout that takes its last steps.
    lives: dict[int, "Life"] = field(default_factory=dict)
    lives_begun: int = 0
    agents: dict[AgentID, AgentTotals] = field(default_factory=dict)
    #: The observer's own object for it.
    view: Any = None

    def add_life(self, agent_id: AgentID, policy_id: PolicyID, slot: int) -> "Life":
        totals = self.agents.get(agent_id) or self.agents.setdefault(
            agent_id, AgentTotals(policy_id)
        )
        rank, self.lives_begun, totals.lives = (
            self.lives_begun,
            self.lives_begun + 1,
            totals.lives + 1,
        )
        life = Life(self.env_index, agent_id, policy_id, slot, totals, self.id, rank, totals.lives)
        self.lives[rank] = life
        return life

    @property
    def total_reward(self) -> float:
        return sum(totals.reward for totals in self.agents.values())

    def scores(self) -> dict[PolicyID, Score]:
        """With agents that never got to act, such as one whose opponent gave up at once."""
        scores: dict[PolicyID, Score] = {}
        for own in self.agents.values():
            total, agents = scores.get(own.policy_id, (0.0, 0))
            scores[own.policy_id] = Score(total + own.reward + own.uncredited, agents + 1)
        return scores


@dataclass(eq=False, slots=True)
class Life:
    """One agent, from its first observation to its last. One that returns starts another."""

    env_index: int
    agent_id: AgentID
    policy_id: PolicyID
    #: A small number that no other living agent has.
    slot: int
    totals: AgentTotals
    episode_id: int = 0
    #: Its place among its episode's lives, from 0, and among its agent's, from 1.
    rank: int = 0
    number: int = 1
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
    #: The observer's own object for it.
    view: Any = None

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
    #: Which have nothing to choose, if any. Set only until their lane decides.
    idle: np.ndarray | None = None


@dataclass(slots=True)
class Orders:
    """The actions of one policy's waiting agents, ready for their environments."""

    waiting: Waiting
    #: An array for each part of the action space.
    arrays: list[np.ndarray]


def objects(values: Sequence[Any]) -> np.ndarray:
    """A 1-D object array, whatever the values are."""
    return np.fromiter(values, object, len(values))
