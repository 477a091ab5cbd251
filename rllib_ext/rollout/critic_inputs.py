"""Adds to each observation what only its critic sees."""

import numpy as np

from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.critic_layout import CriticLayout

from .records import StepResults


class CriticInputs:
    """For one policy, whose agents in one episode are a team."""

    def __init__(self, layout: CriticLayout) -> None:
        self.layout = layout
        self.clear()

    def clear(self) -> None:
        #: The latest observation of each living agent, with its slot, its episode and its object.
        self._latest: RaggedBatch | None = None
        self._slots = self._episodes = np.zeros(0, np.int64)
        self._agents = np.zeros(0, object)

    def take_from(self, results: StepResults) -> None:
        """Move the critic's part of whole observations into `results.critic`, and add the rest."""
        team = self._team(results) if self.layout.is_team else None
        if results.observations is not None:
            results.observations, results.critic = self.layout.split(results.observations)
            if shared := team or results.states:
                results.critic += [shared[0], *shared[1]]

    def _team(self, results: StepResults) -> tuple[np.ndarray, list[np.ndarray]] | None:
        """Each agent's team, and the columns of all teams. Those who wait are in them too."""
        is_kept = ~np.isin(self._slots, results.slots)
        for index in is_kept.nonzero()[0].tolist():
            is_kept[index] = not self._agents[index].has_left
        parts = [self._latest.take(is_kept.nonzero()[0])] if self._latest and is_kept.any() else []
        table = [own[is_kept] for own in (self._slots, self._episodes, self._agents)]
        if results.observations is not None:
            parts.append(results.observations)
            new = (results.slots, results.episode_ids, results.agent_episodes)
            table = list(map(np.concatenate, zip(table, new, strict=True)))
        self._slots, self._episodes, self._agents = table
        self._latest = RaggedBatch.concatenate(parts) if parts else None
        if results.observations is None or self._latest is None:
            return None
        episodes, teams = np.unique(results.episode_ids, return_inverse=True)
        members = np.isin(self._episodes, episodes).nonzero()[0]
        members = members[self._episodes[members].argsort(kind="stable")]
        sizes = np.bincount(episodes.searchsorted(self._episodes[members])).astype(np.int32)
        return teams, [sizes, *self._latest.take(members).arrays]
