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

from rllib_ext.errors import DivergenceError, FormatError
from rllib_ext.inference.exported import EXPORT_VERSION, METADATA_KEY, ExportedPolicy
from rllib_ext.inference.model import NotFinite
from rllib_ext.inference.tensors import Batch
from rllib_ext.models.graph.policy import policy_graph
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.choices import FORBIDDEN
from rllib_ext.ragged.samples import random_batch
from rllib_ext.ragged.schema import to_schema

from .trained import Trained, first_steps


def export(source: Any, path: str | os.PathLike[str], *, policy_id: str | None = None) -> Path:
    """Write a policy of a live algorithm or a checkpoint. A failure leaves `path` as it was."""
    trained = Trained(source)
    policy = trained.policy(trained.policy_id(policy_id))
    if trained.is_new_stack:
        graph, settings = policy_graph(policy, for_sampling=False), trained.config
    else:
        graph, settings = (
            policy_graph(policy.model, for_sampling=False, session=policy.get_session()),
            policy.config,
        )
    network, model = graph.network, graph.ops.model(frozen=True)
    description = {
        "format_version": EXPORT_VERSION,
        "observations": network.layout.schema(),
        "actions": to_schema(network.actions.root),
        "action_mask_key": network.options.action_mask_key,
        "mask_order": network.options.mask_order,
        "scales_open_boxes": network.actions.scales_open_boxes,
        "distribution": graph.distribution,
        "normalize_actions": bool(settings["normalize_actions"]),
        "env": trained.config.env
        if isinstance(trained.config.env, str) and not trained.config.env_config
        else None,
    }
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(description)})
    data = model.SerializeToString()
    _compare(ExportedPolicy.load(data), trained, policy)
    return _write_whole(Path(path), data)


def _compare(exported: ExportedPolicy, trained: Trained, policy: Any) -> None:
    """Two steps, so that memory counts, with lists of many lengths; then none but empty ones."""
    rng, count = np.random.default_rng(0), 16
    seen: dict[str, np.ndarray] = {}
    choose = exported.applier["logits"]

    def note(logits: np.ndarray, batch: Batch) -> None:
        seen["logits"] = logits
        choose(logits, batch)

    exported.applier["logits"] = note
    exported.generator["prev_reward"] = lambda batch: np.zeros(count)
    actor = trained.lane(policy, explore=False, compiled=False).actor
    for step, longest in enumerate((9, 20, 0)):
        waiting = first_steps(random_batch(exported.layout, count, longest, rng))
        waiting.fresh[:] = step == 0
        batch = Batch(range(count), waiting.observations.as_dict(), None, rng, True)
        try:
            exported.run(batch, waiting.slots, waiting.fresh)
        except NotFinite:
            raise DivergenceError(
                "The policy's outputs are not finite: its training has diverged."
            ) from None
        if exported.distribution == "greedy":
            states = actor.states.read(waiting.slots, waiting.fresh)  # type: ignore[attr-defined]
            live = _q_values(actor, waiting.observations, states)
            if (idle := exported.choices.idle(waiting.observations)) is not None:
                live[idle] = FORBIDDEN  # The module keeps the first choice's value, as a target.
            actor.decide(waiting)
        else:
            live = actor.decide(waiting).extras[Columns.ACTION_DIST_INPUTS]
        scale = np.abs(live[live > FORBIDDEN]).max(initial=0.01)
        ours, theirs = (np.maximum(logits, FORBIDDEN) for logits in (seen["logits"], live))
        if not np.allclose(ours, theirs, rtol=1e-3, atol=1e-3 * scale):
            raise FormatError(
                "The exported graph does not compute what the model does, so nothing was written. "
                "A subclass that changes the forward pass cannot be exported."
            )


@torch.no_grad()
def _q_values(actor: Any, observations: RaggedBatch, states: list[np.ndarray]) -> np.ndarray:
    batch = {Columns.OBS: observations}
    if states:
        batch[Columns.STATE_IN] = tree.unflatten_as(
            actor.initial_state, list(map(torch.from_numpy, states))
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
