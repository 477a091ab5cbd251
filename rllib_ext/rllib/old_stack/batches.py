"""Fragments as the SampleBatches that RLlib's own sampler would make."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from ray.rllib.evaluation.postprocessing import Postprocessing
from ray.rllib.policy.sample_batch import SampleBatch, concat_samples
from ray.rllib.utils.exploration import Exploration

from rllib_ext.ragged import Layout
from rllib_ext.rollout.advantages import generalized_advantages
from rllib_ext.rollout.log import Fragment, Trajectory
from rllib_ext.rollout.records import Episode, Life

from ..hooks import overrides
from .actor import PREV_ACTIONS, PREV_REWARDS, PolicyActor
from .episodes import agent_id

_unroll_ids = count()


def make_batches(worker: Any, fragments: dict[str, Fragment], lanes: Any) -> dict[str, SampleBatch]:
    if postprocesses_one_by_one(worker):
        return _postprocessed_one_by_one(worker, fragments, lanes)
    batches = {}
    for policy_id, fragment in fragments.items():
        lane = lanes[policy_id]
        columns = _columns(fragment, lane.actor)
        _add_values(columns, fragment, lane.actor, lane.layout)
        batches[policy_id] = _finished(columns, lane.actor)
    return batches


def postprocesses_one_by_one(worker: Any) -> bool:
    """Whether code of the user's own expects to see each trajectory."""
    return overrides(worker.callbacks, "on_postprocess_trajectory") or any(
        not policy.postprocess_trajectory.__module__.startswith("ray.rllib.")
        or type(policy.exploration).postprocess_trajectory is not Exploration.postprocess_trajectory
        for policy in worker.policy_map.values()
        if getattr(policy, "model", None)
    )


def _columns(fragment: Fragment, actor: PolicyActor) -> dict[str, Any]:
    """One item for each step, but for recurrent states, which RLlib keeps by sequence."""
    steps, lengths = fragment.steps()
    lives = [trajectory.life for trajectory in fragment.trajectories]
    extras = {key: values[steps] for key, values in fragment.decisions.items()}
    actions = [extras[index] for index in range(len(actor.actions.parts))]
    columns = {key: values for key, values in extras.items() if isinstance(key, str)}
    columns |= actor.inputs(extras) | {
        SampleBatch.OBS: fragment.rows[steps],
        SampleBatch.NEXT_OBS: fragment.rows[steps + 1],
        SampleBatch.ACTIONS: actor.actions.nest(actions),
        SampleBatch.REWARDS: fragment.rewards[steps + 1].astype(np.float32),
        SampleBatch.TERMINATEDS: fragment.terminated[steps + 1],
        SampleBatch.TRUNCATEDS: fragment.truncated[steps + 1],
        SampleBatch.INFOS: fragment.infos[steps],
        SampleBatch.T: fragment.times[steps + 1] - 1,
        SampleBatch.EPS_ID: np.repeat([life.episode.id for life in lives], lengths),
        SampleBatch.AGENT_INDEX: np.repeat(list(map(_agent_index, lives)), lengths),
        SampleBatch.UNROLL_ID: np.repeat([next(_unroll_ids) for _ in lives], lengths),
    }
    if actor.actions.parts[0].path and not actor.policy.config["_disable_action_flattening"]:
        flat = [part.reshape(len(steps), -1) for part in actions]
        columns[SampleBatch.ACTIONS] = np.concatenate(flat, axis=1, dtype=np.float32)
    if actor.state_names:
        places = steps - np.repeat([t.first for t in fragment.trajectories], lengths)
        starts = np.flatnonzero(places % actor.policy.config["model"]["max_seq_len"] == 0)
        columns |= {name: columns[name][starts] for name in actor.state_names}
        columns[SampleBatch.SEQ_LENS] = np.diff(starts, append=len(steps)).astype(np.int32)
    return columns


def _agent_index(life: Life) -> int:
    return life.episode.lives.index(life)


def _add_values(
    columns: dict[str, Any], fragment: Fragment, actor: PolicyActor, layout: Layout
) -> None:
    """What RLlib's PPO, APPO and IMPALA add to each trajectory, for all of them at once."""
    config, values = actor.policy.config, columns[SampleBatch.VF_PREDS]
    lasts = np.array([trajectory.last for trajectory in fragment.trajectories])
    ends = fragment.steps()[1].cumsum() - 1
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
    return actor.values(layout.from_rows(fragment.rows[entries]), actor.inputs(extras))


def _finished(columns: Any, actor: PolicyActor) -> SampleBatch:
    """Without the columns that the learner never reads."""
    views = actor.policy.view_requirements
    unused: tuple[str, ...] = ("state_out_",)
    if SampleBatch.NEXT_OBS not in views or not views[SampleBatch.NEXT_OBS].used_for_training:
        unused += (SampleBatch.NEXT_OBS,)
    batch = SampleBatch(
        {name: values for name, values in columns.items() if not name.startswith(unused)}
    )
    batch.num_grad_updates = actor.policy.num_grad_updates
    if actor.state_names:
        batch.max_seq_len = actor.policy.config["model"]["max_seq_len"]
    return batch


def _postprocessed_one_by_one(
    worker: Any, fragments: dict[str, Fragment], lanes: Any
) -> dict[str, SampleBatch]:
    by_episode: dict[Episode, dict[Any, tuple[str, Any, SampleBatch]]] = defaultdict(dict)
    for policy_id, fragment in fragments.items():
        actor = lanes[policy_id].actor
        for trajectory, columns in _each_trajectory(fragment, actor):
            agents, key = by_episode[trajectory.life.episode], agent_id(trajectory.life)
            # An agent that came back has a second trajectory.
            key = (key, _agent_index(trajectory.life)) if key in agents else key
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
            parts[policy_id].append(_finished(batch, lanes[policy_id].actor))
    return {policy_id: concat_samples(batches) for policy_id, batches in parts.items()}


def _each_trajectory(
    fragment: Fragment, actor: PolicyActor
) -> Iterator[tuple[Trajectory, dict[str, Any]]]:
    for trajectory in fragment.trajectories:
        alone = Fragment(**{**vars(fragment), "trajectories": [trajectory]})
        yield trajectory, _columns(alone, actor)
