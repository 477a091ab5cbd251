"""Lessons from a teacher that watches on every worker."""

from functools import partial
from typing import Any

from rllib_ext.rollout.lessons import Lessons, Notebook
from rllib_ext.rollout.samplers import ModelSampler
from rllib_ext.rollout.teaching import Teacher

from ..graph.live import actor_seed
from ..heuristics import scripted_sampler
from ..own_models import network_in
from .settings import settings_of


def notebook_for(sampler: ModelSampler, actor: Any) -> Notebook:
    if hasattr(actor, "module"):
        model, keys = actor.module, actor.module.model_config
    else:
        model, keys = actor.policy.model, actor.policy.config["model"]
    network = network_in(model)
    assert network
    longest = keys["max_seq_len"] if actor.states.initial else 1
    return Notebook(sampler.choices, network.steps, sampler.normalize_actions, longest)


def set_share(algo: Any, share: float | None) -> None:
    """Of the steps that teachers take themselves. None sends them away."""
    algo.env_runner_group.foreach_env_runner(partial(_set_share, share))


def _set_share(share: float | None, worker: Any) -> None:
    config = worker.config
    for policy_id, script in settings_of(config).by_policy(config).items():
        if not worker.collector:
            return
        student, actor = worker.sampler_and_actor(policy_id)
        if share is None:
            student.teacher = None
            continue
        if student.teacher is None:
            name = f"teacher of {policy_id}" if config.is_multi_agent else "teacher"
            seed = actor_seed(config, worker.worker_index or 0, name)
            own = scripted_sampler(name, script, worker.get_spaces()[policy_id], config, seed)
            student.teacher = Teacher(
                name, own, student, actor, notebook_for(student, actor), seed and [*seed, 1]
            )
            worker.collector.needs_reset = True  # It must see each episode from its start.
        student.teacher.share = share


def take_lessons(algo: Any, policy_id: str) -> tuple[Lessons | None, float | None]:
    """Those since the last call, and how far the student agreed with them."""
    found = [
        own
        for own in algo.env_runner_group.foreach_env_runner(partial(_take, policy_id))
        if own and own[0]
    ]
    if not found:
        return None, None
    lessons, agreed, compared = zip(*found, strict=True)
    return Lessons.concatenate(lessons), sum(agreed) / sum(compared) if sum(compared) else None


def _take(policy_id: str, worker: Any) -> Any:
    teacher = getattr(worker.samplers.get(policy_id), "teacher", None)
    return teacher and teacher.take()
