"""Episodes as the new stack's callbacks know them."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rllib_ext.rollout.groups import Observer, Step
from rllib_ext.rollout.infos import copied
from rllib_ext.rollout.records import AgentEpisode, AgentID, Episode, PolicyID

from ..hooks import EPISODE_HOOKS, overrides
from .chunks import episode_id


class CallbackObserver(Observer):
    """Where a callback wants one, keeps an episode of raw observations. It is never cut."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.watches_steps = overrides(runner._callbacks, *EPISODE_HOOKS) or any(
            getattr(runner.config, f"callbacks_{hook}") for hook in EPISODE_HOOKS
        )

    def ended(self, episode: Episode) -> None:
        self._call("on_episode_end", episode, prev_episode_chunks=[])

    def _call(self, hook: str, episode: Episode, **more: Any) -> None:
        runner = self.runner
        arguments = {
            "episode": episode.view,
            "env_runner": runner,
            "metrics_logger": runner.metrics,
            "env": runner.env,
            "rl_module": runner.module,
            "env_index": episode.env_index,
        }
        functions = getattr(runner.config, f"callbacks_{hook}")
        make_callback(hook, runner._callbacks, functions, kwargs=arguments | more)

    def _take_decision(self, agent_episode: AgentEpisode) -> tuple[Any, dict[str, Any]]:
        assert agent_episode.decision
        (action, extras), agent_episode.decision = agent_episode.decision, None
        actor = self.runner.actors.get(agent_episode.policy_id)
        return action, actor.nested(extras) if actor else {}


class SingleAgentObserver(CallbackObserver):
    def created(self, episode: Episode) -> None:
        episode.view = SingleAgentEpisode(episode_id(episode.id))
        self._call("on_episode_created", episode)

    def started(self, episode: Episode, observations: Mapping[AgentID, Any], infos: Any) -> None:
        episode.view.add_env_reset(deepcopy(observations[None]), infos[None])
        self._call("on_episode_start", episode)

    def stepped(self, episode: Episode, step: Step) -> None:
        observation, reward, terminated, truncated, info = (values[None] for values in step)
        action, extras = self._take_decision(episode.agent_episodes[0])
        episode.view.add_env_step(
            deepcopy(observation),
            action,
            reward,
            info,
            terminated=terminated,
            truncated=truncated,
            extra_model_outputs=extras,
        )
        self._call("on_episode_step", episode)


class _WatchedEpisode(MultiAgentEpisode):
    """RLlib's own ends when the agents that it knows are done, though others may just then come."""

    is_stepping = False

    @property
    def agent_ids(self) -> set[AgentID]:
        return {*self.agent_episodes, *[object()] * self.is_stepping}


class MultiAgentObserver(CallbackObserver):
    def created(self, episode: Episode) -> None:
        mapping = self.runner.config.policy_mapping_fn
        episode.view = _WatchedEpisode(episode_id(episode.id), agent_to_module_mapping_fn=mapping)
        if self.watches_steps:
            self._call("on_episode_created", episode)

    def policy_for(self, episode: Episode, agent_id: AgentID) -> PolicyID:
        policy_id: PolicyID = episode.view.module_for(agent_id)
        return policy_id

    def started(self, episode: Episode, observations: Mapping[AgentID, Any], infos: Any) -> None:
        episode.view.add_env_reset(observations=deepcopy(observations), infos=copied(infos))
        self._call("on_episode_start", episode)

    def stepped(self, episode: Episode, step: Step) -> None:
        view, observations = episode.view, dict(deepcopy(step.observations))
        decisions = {
            agent_episode.agent_id: self._take_decision(agent_episode)
            for agent_episode in episode.agent_episodes.values()
            if agent_episode.decision
        }
        latest = {
            agent_episode.agent_id: agent_episode
            for agent_episode in episode.agent_episodes.values()
        }
        for agent_id, agent_episode in latest.items():
            if (own := view.agent_episodes.get(agent_id)) is None:
                continue
            if own.is_done and not agent_episode.has_left:  # It came back, which RLlib cannot hold.
                view._del_agent(agent_id)
                view._agent_to_module_mapping[agent_id] = own.module_id
            elif not own.is_done and agent_episode.has_left:
                observations.setdefault(agent_id, own.get_observations(-1))
        known = view.agent_episodes

        def living(values: Mapping[AgentID, Any]) -> dict[AgentID, Any]:
            return {
                key: value
                for key, value in values.items()
                if key not in known or not known[key].is_done
            }

        view.is_stepping = True
        view.add_env_step(
            living(observations),
            {agent_id: action for agent_id, (action, _) in decisions.items()},
            dict.fromkeys(decisions, 0.0) | living(step.rewards),
            copied(living(step.infos)),
            terminateds=living(step.terminateds),
            truncateds=living(step.truncateds),
            extra_model_outputs={agent_id: extras for agent_id, (_, extras) in decisions.items()},
        )
        view.is_stepping = False
        for agent_id in decisions:
            latest[agent_id].view = known[agent_id]
        self._call("on_episode_step", episode)
