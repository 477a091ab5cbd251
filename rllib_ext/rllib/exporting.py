"""Writes a policy as one ONNX file."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import tree
from ray.rllib.core.columns import Columns

from rllib_ext.actions import StructuredChoices
from rllib_ext.actions.choices import FORBIDDEN
from rllib_ext.errors import DivergenceError, FormatError, SettingError
from rllib_ext.inference.exported import EXPORT_VERSION, METADATA_KEY, ExportedPolicy
from rllib_ext.inference.model import NotFinite
from rllib_ext.inference.tensors import Batch
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.node import MAX_LIST_LENGTH
from rllib_ext.ragged.samples import random_batch
from rllib_ext.ragged.schema import to_schema
from rllib_ext.ragged.steps import AGENT

from .graph.layers import UnknownLayer
from .graph.policy import policy_graph
from .graph.tracing import traced_graph
from .new_stack.actor import device_of
from .own_models import network_in
from .trained import Source, Trained, first_steps


def export(source: Source, path: str | os.PathLike[str], *, policy_id: str | None = None) -> Path:
    """Write a policy as one ONNX file, after checking the file against the live model.

    Args:
        source: A live `Algorithm`, a checkpoint, a run's folder, or the result of `algo.save()`.
        path: Where to write. A failure leaves it as it was.
        policy_id: Which policy, if several are trained.

    Returns:
        `path`.

    Raises:
        SettingError: If the model cannot be exported. The message names the layer.
    """
    trained = Trained(source)
    policy = trained.policy(trained.policy_id(policy_id))
    with trained.stack.unchanging(policy):
        return _write_whole(Path(path), _checked_file(trained, policy))


def _checked_file(trained: Trained, policy: Any) -> bytes:
    sampler = trained.sampler(policy, explore=False, compiled=False)
    live, distribution, session = trained.stack.exportable(policy, trained.config)
    if (network := network_in(live)) is None:
        raise SettingError(
            f"{type(live).__name__} ran on RLlib's own sampler, so it has no export."
        )
    if distribution is None:
        raise UnknownLayer("An action distribution of your own")
    model: onnx.ModelProto | None
    try:
        model = policy_graph(live, for_sampling=False, session=session).ops.model(frozen=True)
    except UnknownLayer:
        if not isinstance(live, torch.nn.Module) or not getattr(live, "reads_rows", True):
            raise
        model = None
    model = model or traced_graph(live, gives_q_values=distribution == "greedy")
    description = {
        "format_version": EXPORT_VERSION,
        "observations": network.layout.schema(),
        "actions": to_schema(network.actions.root),
        "action_mask_key": network.options.action_mask_key,
        "history": network.options.history,
        "agents": network.steps.agents,
        "mask_order": network.options.mask_order,
        "scales_open_boxes": network.actions.scales_open_boxes,
        "distribution": distribution,
        "normalize_actions": bool(sampler.normalize_actions),
        "env": trained.config.env
        if isinstance(trained.config.env, str) and not trained.config.env_config
        else None,
    }
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(description)})
    data = model.SerializeToString()
    _compare(ExportedPolicy.load(data), sampler, type(live).__name__)
    return bytes(data)


def _compare(exported: ExportedPolicy, sampler: Any, name: str) -> None:
    """Several steps, so that memory counts: uneven lists, long ones, empty ones, and one agent."""
    rng, actor, history = np.random.default_rng(0), sampler.actor, sampler.history
    seen: dict[str, np.ndarray] = {}
    output, is_structured = exported.choices.outputs[0], exported.action_layout.is_structured
    choose = exported.applier[output]

    def note(logits: np.ndarray, batch: Batch) -> None:
        seen["logits"] = logits
        choose(logits, batch)

    eaches = exported.choices.tree.eaches if isinstance(exported.choices, StructuredChoices) else ()
    room = min((each.limit for each in eaches if each.limit), default=MAX_LIST_LENGTH)
    exported.applier[output] = note
    exported.generator["prev_reward"] = lambda batch: np.zeros(batch.size)
    exported.generator[AGENT] = lambda batch: np.zeros(batch.size)
    for step, (count, longest) in enumerate([(16, 9), (16, 20), (4, 300), (4, 0), (1, 3)]):
        waiting = first_steps(random_batch(exported.layout, count, min(longest, room), rng))
        waiting.fresh[:] = step == 0
        # A structured action is drawn by both, from the same noise.
        actor.explore, actor.rng = is_structured, np.random.default_rng(step)
        own_rng = np.random.default_rng(step)
        batch = Batch(
            range(count), waiting.observations.as_dict(), None, own_rng, not is_structured
        )
        try:
            exported.run(batch, waiting.slots, waiting.fresh)
        except NotFinite:
            raise DivergenceError(
                "The policy's outputs are not finite: its training has diverged."
            ) from None
        if history:
            known = waiting.slots, waiting.fresh, waiting.rewards
            waiting.observations = history.observe(waiting.observations, *known)
            history.act(waiting.slots, list(batch.actions.values()))
        if exported.distribution == "greedy":
            states = actor.states.read(waiting.slots, waiting.fresh)
            live = _q_values(actor, waiting.observations, states)
            if (idle := exported.choices.idle(waiting.observations)) is not None:
                live[idle] = FORBIDDEN  # The module keeps the first choice's value, as a target.
            actor.decide(waiting)
        else:
            live = actor.decide(waiting).extras[Columns.ACTION_DIST_INPUTS]
        scale = np.abs(live[live > FORBIDDEN]).max(initial=0.01)
        ours, theirs = (np.maximum(logits, FORBIDDEN) for logits in (seen["logits"], live))
        agree = np.isclose(ours, theirs, rtol=1e-3, atol=1e-3 * scale).all(axis=1)
        if np.count_nonzero(~agree) > is_structured:  # Rounding may tip one draw.
            raise FormatError(
                f"The exported graph does not compute what {name} does, so nothing was written. "
                "Its forward pass may be random, or take a size from `len()` and not `.shape`."
            )


@torch.no_grad()
def _q_values(actor: Any, observations: RaggedBatch, states: list[np.ndarray]) -> np.ndarray:
    batch = {Columns.OBS: observations}
    if states:
        batch[Columns.STATE_IN] = tree.unflatten_as(
            actor.initial_state,
            [torch.from_numpy(own).to(device_of(actor.module)) for own in states],
        )
    values = actor.module.compute_q_values(batch)["qf_preds"]
    return np.asarray(values.reshape(len(observations), -1).numpy(force=True))


def _write_whole(path: Path, data: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(path)
