"""What passes between environments, policies and the collector."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rllib_ext.ragged import RaggedBatch

type AgentID = Hashable
type PolicyID = str


@dataclass(eq=False, slots=True)
class AgentTotals:
    """One agent's part in an episode, however often it came back."""

    policy_id: PolicyID
    #: What was credited to its actions, which is what RLlib counts.
    reward: float = 0.0
    #: What came before its first action or after it was done, or was clipped away.
    uncredited: float = 0.0
    steps: int = 0
    agent_episodes: int = 0
    last_info: Any = None
    #: How it did, if the environment or the user says so. More is better.
    result: float | None = None


class Score(NamedTuple):
    """All that one policy's agents earned in an episode."""

    total: float
    agents: int
    #: The best of its agents'.
    result: float | None = None

    @property
    def mean(self) -> float:
        return self.total / self.agents


@dataclass(eq=False, slots=True)
class Episode:
    """What the `EpisodeTable` does not hold. It is kept for many agents, or for an observer."""

    env_index: int
    id: int
    length: int = 0
    #: By rank. One that is over leaves with the rollout that takes its last steps.
    agent_episodes: dict[int, "AgentEpisode"] = field(default_factory=dict)
    agent_episodes_begun: int = 0
    agents: dict[AgentID, AgentTotals] = field(default_factory=dict)
    #: The observer's own object for it.
    view: Any = None

    def add_agent_episode(
        self, agent_id: AgentID, policy_id: PolicyID, slot: int
    ) -> "AgentEpisode":
        totals = self.agents.get(agent_id) or self.agents.setdefault(
            agent_id, AgentTotals(policy_id)
        )
        rank, self.agent_episodes_begun, totals.agent_episodes = (
            self.agent_episodes_begun,
            self.agent_episodes_begun + 1,
            totals.agent_episodes + 1,
        )
        agent_episode = AgentEpisode(
            self.env_index, agent_id, policy_id, slot, totals, self.id, rank, totals.agent_episodes
        )
        self.agent_episodes[rank] = agent_episode
        return agent_episode

    @property
    def total_reward(self) -> float:
        return sum(totals.reward for totals in self.agents.values())

    def scores(self, side_of: Callable[[AgentID], str] | None = None) -> dict[PolicyID, Score]:
        """By policy or by side, with agents that never acted, as when another gave up at once."""
        scores: dict[PolicyID, Score] = {}
        for agent_id, own in self.agents.items():
            key = side_of(agent_id) if side_of else own.policy_id
            total, agents, result = scores.get(key, (0.0, 0, None))
            results = [value for value in (result, own.result) if value is not None]
            scores[key] = Score(
                total + own.reward + own.uncredited, agents + 1, max(results, default=None)
            )
        return scores


@dataclass(eq=False, slots=True)
class AgentEpisode:
    """One agent, from its first observation to its last. One that returns starts another."""

    env_index: int
    agent_id: AgentID
    policy_id: PolicyID
    #: A small number that no other living agent has.
    slot: int
    totals: AgentTotals
    episode_id: int = 0
    #: Its place among all of its episode, from 0, and among its own agent's, from 1.
    rank: int = 0
    number: int = 1
    #: Earned since its last decision.
    pending_reward: float = 0.0
    steps: int = 0
    over: bool = False
    #: Whether it has died, while its last step stays open for what its team earns afterwards.
    has_fallen: bool = False
    #: Its share of its team's rewards since its last decision, which is learned but not reported.
    bonus: float = 0.0
    #: How many of its steps the metrics have counted.
    reported: int = 0
    #: Its policy's latest action and other outputs, kept only for an observer.
    decision: tuple[Any, dict[Any, Any]] | None = None
    #: A heuristic's own object for it.
    state: Any = None
    #: The observer's own object for it.
    view: Any = None

    @property
    def has_left(self) -> bool:
        return self.over or self.has_fallen

    def __str__(self) -> str:
        agent = "" if self.agent_id is None else f"agent {self.agent_id!r} of "
        return f"{agent}environment {self.env_index}"


@dataclass(slots=True)
class StepResults:
    """Agents of one policy that each got an observation. Every array has one item for each."""

    policy_id: PolicyID
    agent_episodes: np.ndarray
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
    #: What each is credited with beyond its reward, if anything.
    bonus: np.ndarray | None = None
    #: Where the sampler wants them: each agent's number among the states, and their columns.
    states: tuple[np.ndarray, list[np.ndarray]] | None = None
    #: The critic's own columns, which the sampler fills in.
    critic: list[np.ndarray] | None = None


@dataclass(slots=True)
class Waiting:
    """Agents of one policy that want a decision."""

    agent_episodes: np.ndarray
    slots: np.ndarray
    observations: RaggedBatch
    raw: Sequence[Any] | None
    #: Whether it is the agent's first observation, which no action led to.
    fresh: np.ndarray
    rewards: np.ndarray
    #: Which have nothing to choose, if any. Set only until their sampler decides.
    idle: np.ndarray | None = None

    def take(self, chosen: np.ndarray) -> "Waiting":
        return Waiting(
            self.agent_episodes[chosen],
            self.slots[chosen],
            self.observations.take(chosen),
            None if self.raw is None else objects(self.raw)[chosen].tolist(),
            self.fresh[chosen],
            self.rewards[chosen],
        )


@dataclass(slots=True)
class EnvActions:
    """The actions of one policy's waiting agents, ready for their environments."""

    waiting: Waiting
    #: A value for each part of the action space.
    arrays: list[Any]


def objects(values: Sequence[Any]) -> np.ndarray:
    """A 1-D object array, whatever the values are."""
    return np.fromiter(values, object, len(values))
