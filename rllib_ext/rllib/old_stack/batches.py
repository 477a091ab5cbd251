"""Fragments as the SampleBatches that RLlib's own sampler would make."""

from collections import defaultdict
from itertools import count
from typing import Any

import numpy as np
from ray.rllib.evaluation.postprocessing import Postprocessing
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples
from ray.rllib.utils.exploration import Exploration

from rllib_ext.ragged import Layout
from rllib_ext.rollout.advantages import generalized_advantages
from rllib_ext.rollout.collector import Rollout
from rllib_ext.rollout.records import Episode
from rllib_ext.rollout.step_buffer import Fragment, Trajectories

from ..hooks import overrides
from .actor import PREV_ACTIONS, PREV_REWARDS, PolicyActor
from .episodes import agent_id

_unroll_ids = count()


def make_batches(worker: Any, rollout: Rollout, samplers: Any) -> dict[str, SampleBatch]:
    if postprocesses_one_by_one(worker):
        return _postprocessed_one_by_one(worker, rollout, samplers)
    batches = {}
    for policy_id, fragment in rollout.fragments.items():
        sampler = samplers[policy_id]
        columns = _columns(
            fragment, fragment.trajectories, sampler.actor, _learns_from_next(sampler.actor)
        )
        _add_values(columns, fragment, sampler.actor, sampler.buffer.layout)
        batches[policy_id] = _finished(columns, sampler.actor)
    return batches


def postprocesses_one_by_one(worker: Any) -> bool:
    """Whether code of the user's own expects to see each trajectory."""
    return overrides(worker.callbacks, "on_postprocess_trajectory") or any(
        not policy.postprocess_trajectory.__module__.startswith("ray.rllib.")
        or type(policy.exploration).postprocess_trajectory is not Exploration.postprocess_trajectory
        for policy in worker.policy_map.values()
        if getattr(policy, "model", None)
    )


def _columns(
    fragment: Fragment, trajectories: Trajectories, actor: PolicyActor, with_next: bool
) -> dict[str, Any]:
    """One item for each step, but for recurrent states, which RLlib keeps by sequence."""
    steps, lengths = trajectories.steps(), trajectories.lengths
    after, unroll_ids = steps + 1, np.fromiter(_unroll_ids, np.int64, len(lengths))
    extras = {key: values.take(steps, axis=0) for key, values in fragment.decisions.items()}
    actions = [extras[index] for index in range(len(actor.actions.parts))]
    rewards = fragment.rewards[after]
    if isinstance(fragment.bonus, np.ndarray):
        rewards = rewards + fragment.bonus[after]
    columns = {key: values for key, values in extras.items() if isinstance(key, str)}
    columns |= actor.inputs(extras) | {
        SampleBatch.OBS: _rows(fragment, steps),
        SampleBatch.ACTIONS: actor.actions.nest(actions),
        SampleBatch.REWARDS: rewards.astype(np.float32),
        SampleBatch.TERMINATEDS: fragment.terminated[after],
        SampleBatch.TRUNCATEDS: fragment.truncated[after],
        SampleBatch.INFOS: fragment.infos[steps],
        SampleBatch.T: fragment.times[after] - 1,
        SampleBatch.EPS_ID: trajectories.episode_ids.repeat(lengths),
        SampleBatch.AGENT_INDEX: trajectories.ranks.repeat(lengths),
        SampleBatch.UNROLL_ID: unroll_ids.repeat(lengths),
    }
    if with_next:
        columns[SampleBatch.NEXT_OBS] = _rows(fragment, after)
    if actor.actions.parts[0].path and not actor.policy.config["_disable_action_flattening"]:
        flat = [part.reshape(len(steps), -1) for part in actions]
        columns[SampleBatch.ACTIONS] = np.concatenate(flat, axis=1, dtype=np.float32)
    if actor.state_names:
        places = steps - trajectories.firsts.repeat(lengths)
        starts = np.flatnonzero(places % actor.policy.config["model"]["max_seq_len"] == 0)
        columns |= {name: columns[name][starts] for name in actor.state_names}
        columns[SampleBatch.SEQ_LENS] = np.diff(starts, append=len(steps)).astype(np.int32)
    return columns


def _rows(fragment: Fragment, entries: np.ndarray) -> np.ndarray:
    return np.asarray(fragment.observations.take(fragment.places[entries], axis=0))


def _learns_from_next(actor: PolicyActor) -> bool:
    view = actor.policy.view_requirements.get(SampleBatch.NEXT_OBS)
    return view is not None and view.used_for_training


def _add_values(
    columns: dict[str, Any], fragment: Fragment, actor: PolicyActor, layout: Layout
) -> None:
    """What RLlib's PPO, APPO and IMPALA add to each trajectory, for all of them at once."""
    config, values = actor.policy.config, columns[SampleBatch.VF_PREDS]
    lasts, ends = fragment.trajectories.lasts, fragment.trajectories.lengths.cumsum() - 1
    next_values = np.append(values[1:], np.float32(0))
    next_values[ends] = 0.0
    goes_on = ~fragment.terminated[lasts]
    if goes_on.any() and (config.get("use_gae") or config.get("vtrace")):
        next_values[ends[goes_on]] = _values_at(lasts[goes_on], fragment, actor, layout)
    columns[SampleBatch.VALUES_BOOTSTRAPPED] = next_values
    if config.get("vtrace"):
        return
    is_last = np.zeros(len(values), bool)
    is_last[ends] = True
    lambda_ = config["lambda"] if config["use_gae"] else 1.0
    rewards = columns[SampleBatch.REWARDS]
    advantages = generalized_advantages(
        rewards, values, next_values, is_last, config["gamma"], lambda_
    )
    targets = advantages + values
    if not config.get("use_critic", True):
        advantages, targets = targets, np.zeros_like(targets)
    columns[Postprocessing.ADVANTAGES] = advantages.astype(np.float32)
    columns[Postprocessing.VALUE_TARGETS] = targets.astype(np.float32)


def _values_at(
    entries: np.ndarray, fragment: Fragment, actor: PolicyActor, layout: Layout
) -> np.ndarray:
    """The values of observations on which nothing has been decided yet."""
    before = fragment.decisions
    extras: dict[Any, np.ndarray] = {
        name: before[name.replace("_in_", "_out_")][entries - 1] for name in actor.state_names
    }
    for index in range(len(actor.last_actions.initial)):
        extras[PREV_ACTIONS, index] = before[index][entries - 1]
    if actor.sees_rewards:
        extras[PREV_REWARDS] = fragment.rewards[entries].astype(np.float32)
    return actor.values(layout.from_rows(_rows(fragment, entries)), actor.inputs(extras))


def _finished(columns: Any, actor: PolicyActor) -> SampleBatch:
    """Without the columns that the learner never reads."""
    unused = ("state_out_", *(() if _learns_from_next(actor) else (SampleBatch.NEXT_OBS,)))
    batch = SampleBatch(
        {name: values for name, values in columns.items() if not name.startswith(unused)}
    )
    batch.num_grad_updates = actor.policy.num_grad_updates
    if actor.state_names:
        batch.max_seq_len = actor.policy.config["model"]["max_seq_len"]
    return batch


def _postprocessed_one_by_one(
    worker: Any, rollout: Rollout, samplers: Any
) -> dict[str, SampleBatch]:
    by_episode: dict[Episode, dict[Any, tuple[str, Any, SampleBatch]]] = defaultdict(dict)
    for policy_id, fragment in rollout.fragments.items():
        actor = samplers[policy_id].actor
        for index, id_ in enumerate(fragment.trajectories.episode_ids.tolist()):
            alone, episode = fragment.trajectories.take([index]), rollout.records[id_]
            agent_episode = rollout.agent_episodes[id_][alone.ranks[0]]
            agents, key = by_episode[episode], agent_id(agent_episode.agent_id)
            # An agent that came back has a second trajectory.
            key = (key, agent_episode.rank) if key in agents else key
            columns = _columns(fragment, alone, actor, with_next=True)
            agents[key] = (policy_id, actor.policy, SampleBatch(columns))
    parts = defaultdict(list)
    for episode, agents in by_episode.items():
        for key, (policy_id, policy, batch) in agents.items():
            others = {other: value for other, value in agents.items() if other != key}
            policy.exploration.postprocess_trajectory(policy, batch, policy.get_session())
            batch.set_get_interceptor(None)
            batch = policy.postprocess_trajectory(batch, others, episode.view)
            worker.callbacks.on_postprocess_trajectory(
                worker=worker,
                episode=episode.view,
                agent_id=key,
                policy_id=policy_id,
                policies=worker.policy_map,
                postprocessed_batch=batch,
                original_batches=agents,
            )
            parts[policy_id].append(_finished(batch, samplers[policy_id].actor))
    return {policy_id: concat_samples(batches) for policy_id, batches in parts.items()}
