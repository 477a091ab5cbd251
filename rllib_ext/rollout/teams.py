"""An agent's share of its team's rewards. A team is one policy's agents in an episode."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .records import AgentEpisode, AgentID

#: The last step of an agent that has fallen is closed once later rewards weigh this little, or
#: after so many steps.
_LEAST_WEIGHT, _MOST_STEPS = 0.01, 1000


@dataclass
class Fallen:
    agent_episode: AgentEpisode
    #: What its last step earned by itself, and its last info.
    reward: float
    info: Any
    weight: float = 1.0
    steps: int = 0
    has_team: bool = True

    @property
    def is_due(self) -> bool:
        return not self.has_team or self.weight < _LEAST_WEIGHT or self.steps >= _MOST_STEPS


def share_rewards(
    living: Iterable[AgentEpisode],
    fallen: Iterable[Fallen],
    rewards: Mapping[AgentID, float],
    share: float,
    discount: float | None,
) -> None:
    """Add one step's `rewards`, which have been checked, to each agent's `bonus`."""
    teams, means = defaultdict(list), {}
    for own in living:
        earned: Any = rewards.get(own.agent_id, 0.0)
        teams[own.policy_id].append(
            (own, earned.item() if hasattr(earned, "item") else float(earned))
        )
    for policy_id, members in teams.items():
        mean = means[policy_id] = sum(earned for _, earned in members) / len(members)
        for own, earned in members if share else ():
            own.bonus += share * (mean - earned)
    for one in fallen:
        one.weight, one.steps = one.weight * (discount or 0.0), one.steps + 1
        one.has_team = one.agent_episode.policy_id in means
        one.agent_episode.bonus += one.weight * means.get(one.agent_episode.policy_id, 0.0)
