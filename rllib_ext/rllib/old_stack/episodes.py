"""Episodes as the old stack's callbacks and metrics know them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ray.rllib.env.base_env import _DUMMY_AGENT_ID
from ray.rllib.evaluation.episode_v2 import EpisodeV2
from ray.rllib.evaluation.metrics import RolloutMetrics

from rllib_ext.rollout.collector import Rollout
from rllib_ext.rollout.episode_table import FAILED
from rllib_ext.rollout.groups import Observer, Step
from rllib_ext.rollout.records import AgentID, Episode, PolicyID
from rllib_ext.rollout.single_agent import POLICY_ID

_SOLE_AGENT = (_DUMMY_AGENT_ID, POLICY_ID)


def agent_id(own: AgentID) -> AgentID:
    return _DUMMY_AGENT_ID if own is None else own


def rollout_metrics(rollout: Rollout, timings: dict[str, float]) -> list[RolloutMetrics]:
    """One for each episode that its environment brought to an end."""
    ended, found = rollout.ended[["id", "outcome", "length", "total_reward"]].tolist(), []
    for id_, outcome, length, total in ended:
        if outcome == FAILED:
            continue
        if episode := rollout.records.get(id_):
            view, by_agent = episode.view, _agent_rewards(episode)
            found.append(
                RolloutMetrics(
                    length,
                    total,
                    by_agent,
                    view.custom_metrics,
                    timings,
                    view.hist_data,
                    view.media,
                )
            )
        else:
            found.append(RolloutMetrics(length, total, {_SOLE_AGENT: total}, {}, timings))
    return found


def _agent_rewards(episode: Episode) -> dict[tuple[AgentID, PolicyID], float]:
    agents = episode.agents.items()
    return {(agent_id(key), own.policy_id): own.reward for key, own in agents if own.agent_episodes}


class EpisodeV2Observer(Observer):
    """Keeps an `EpisodeV2` where a callback or the policy mapping needs one."""

    def __init__(self, worker: Any, watches_steps: bool) -> None:
        self.worker, self.watches_steps = worker, watches_steps

    def new_view(self, env_index: int = 0) -> EpisodeV2:
        worker = self.worker
        return EpisodeV2(
            env_index,
            worker.policy_map,
            worker.policy_mapping_fn,
            worker=worker,
            callbacks=worker.callbacks,
        )

    def created(self, episode: Episode) -> None:
        episode.view = self.new_view(episode.env_index)
        episode.view.episode_id = episode.id
        if self.watches_steps:
            self._call("on_episode_created", episode)

    def policy_for(self, episode: Episode, agent_id: AgentID) -> PolicyID:
        mapped = episode.view._agent_to_policy
        if agent_id not in mapped:
            mapped[agent_id] = self.worker.policy_mapping_fn(
                agent_id, episode.view, worker=self.worker
            )
        policy_id: PolicyID = mapped[agent_id]
        return policy_id

    def started(self, episode: Episode, observations: Mapping[AgentID, Any], infos: Any) -> None:
        self._update(episode, Step(observations, {}, {}, {}, infos))
        self._tell_explorations("on_episode_start", episode)
        self._call("on_episode_start", episode)

    def stepped(self, episode: Episode, step: Step) -> None:
        self._update(episode, step)
        self._call("on_episode_step", episode)

    def ended(self, episode: Episode) -> None:
        self._call("on_episode_end", episode)
        self._tell_explorations("on_episode_end", episode)

    def _update(self, episode: Episode, step: Step) -> None:
        view = episode.view
        view.total_env_steps = view.active_env_steps = episode.length
        view.total_agent_steps = view.active_agent_steps = sum(
            own.steps for own in episode.agents.values()
        )
        view.total_reward, view.agent_rewards = (
            episode.total_reward,
            defaultdict(float, _agent_rewards(episode)),
        )
        view.set_last_info("__common__", step.infos.get("__common__", {}))
        for agent_episode in episode.agent_episodes.values():
            own, known = agent_episode.agent_id, agent_id(agent_episode.agent_id)
            view.agent_index(known)
            view._agent_to_policy[known], view._has_init_obs[known] = agent_episode.policy_id, True
            if own in step.observations:
                view.set_last_info(known, step.infos.get(own, {}))
                view._last_terminateds[known] = bool(
                    step.terminateds.get(own) or step.terminateds.get("__all__")
                )
                view._last_truncateds[known] = bool(
                    step.truncateds.get(own) or step.truncateds.get("__all__")
                )
            if own in step.rewards:
                view._agent_reward_history[known].append(step.rewards[own])

    def _call(self, hook: str, episode: Episode) -> None:
        worker = self.worker
        getattr(worker.callbacks, hook)(
            worker=worker,
            base_env=worker.async_env,
            policies=worker.policy_map,
            episode=episode.view,
            env_index=episode.env_index,
        )

    def _tell_explorations(self, hook: str, episode: Episode) -> None:
        for policy in self.worker.policy_map.values():
            if exploration := getattr(policy, "exploration", None):
                getattr(exploration, hook)(
                    policy=policy,
                    environment=self.worker.async_env,
                    episode=episode.view,
                    tf_sess=policy.get_session(),
                )
