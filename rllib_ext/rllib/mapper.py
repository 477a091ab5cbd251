"""Maps agents to policies outside a worker."""

from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from rllib_ext.rollout.groups import Observer
from rllib_ext.rollout.records import AgentID, Episode, PolicyID

from .stacks import stack_of


class _EpisodeView(MultiAgentEpisode):
    """Has room for the attributes of the old API stack's episodes too."""


class Mapper(Observer):
    """Calls a config's `policy_mapping_fn` as its stack would."""

    def __init__(self, config: Any, seed: int) -> None:
        self.config, self.rng = config, np.random.default_rng(seed)

    def new_view(self) -> Any:
        number = int(self.rng.integers(2**60))
        view = _EpisodeView(f"{number:x}")
        view.episode_id, view.user_data, view.policies = number, {}, {}
        return view

    def map(self, agent_id: AgentID, view: Any) -> PolicyID:
        more = dict.fromkeys(stack_of(self.config).mapping_keywords)
        if agent_id not in view.policies:
            view.policies[agent_id] = self.config.policy_mapping_fn(agent_id, view, **more)
        return str(view.policies[agent_id])

    def policy_for(self, episode: Episode, agent_id: AgentID) -> PolicyID:
        if episode.view is None:
            episode.view = self.new_view()
        return self.map(agent_id, episode.view)
