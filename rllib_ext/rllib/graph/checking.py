"""Checks a graph against the live model that it was made from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns

from rllib_ext.actions import ActionLayout
from rllib_ext.actions.choices import FORBIDDEN
from rllib_ext.actions.kinds import DiscretePart
from rllib_ext.actions.restrictions import allowed_by
from rllib_ext.errors import FormatError
from rllib_ext.inference.exported import ExportedPolicy, action_output, choice_columns
from rllib_ext.inference.model import Model, NotFinite
from rllib_ext.inference.porting import Json, room_of
from rllib_ext.inference.runtime import open_session
from rllib_ext.inference.tensors import Batch, observation
from rllib_ext.inference.unity import CONTINUOUS, DISCRETE, UnityModel
from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.ragged.numpy_ops import NUMPY
from rllib_ext.ragged.paths import ROWS, Path
from rllib_ext.ragged.samples import random_batch
from rllib_ext.ragged.steps import AGENT, PREV_REWARD
from rllib_ext.ragged.tensors import TensorColumns

from ..new_stack.actor import device_of
from ..trained import first_steps
from .unity import UnityGraph

#: The agents and the longest list of each step: uneven lists, long ones, empty ones, and one agent.
_STEPS = ((16, 9), (16, 20), (4, 300), (4, 0), (1, 3))


@dataclass
class _Step:
    """One decision of the live model."""

    number: int
    observations: RaggedBatch
    #: What it saw besides, by the name of an input.
    extras: dict[str, np.ndarray]
    #: Its logits, its Q values, or the summary of a structured action.
    outputs: np.ndarray
    #: As the policy makes them.
    actions: list[Any]

    def run(self, model: Model, inputs: Mapping[str, Any], masks: Any, draws: bool) -> Batch:
        """The same decision by a file, from the same noise."""
        slots, rng = np.arange(len(self.observations)), np.random.default_rng(self.number)
        batch = Batch(range(len(slots)), inputs, masks, rng, not draws)
        try:
            model.run(batch, slots, np.full(len(slots), self.number == 0))
        except NotFinite:
            raise FormatError(
                "The exported graph's outputs are not finite, so nothing was written."
            ) from None
        return batch


class Live:
    """The live model behind `sampler`, called `name` in errors."""

    def __init__(self, sampler: Any, layout: Layout, distribution: str, name: str) -> None:
        self.sampler, self.layout, self.distribution, self.name = (
            sampler,
            layout,
            distribution,
            name,
        )

    def steps(self, limits: Mapping[Path, int], draws: bool, narrow: bool) -> Iterator[_Step]:
        """Several, so that memory counts. With `narrow`, float32 holds all their numbers."""
        rng, actor, history = np.random.default_rng(0), self.sampler.actor, self.sampler.history
        parts = [] if self.sampler.actions.is_structured else self.sampler.actions.parts
        last = [np.zeros((_STEPS[0][0], part.leaf.size)) for part in parts]
        for number, (count, longest) in enumerate(_STEPS):
            batch = random_batch(self.layout, count, longest, rng, limits)
            if narrow:
                arrays = [own.astype(np.float32).astype(own.dtype) for own in batch.arrays]
                batch = replace(batch, arrays=arrays)
            waiting = first_steps(batch)
            waiting.fresh[:] = number == 0
            if history:
                waiting.observations = history.observe(
                    batch, waiting.slots, waiting.fresh, waiting.rewards
                )
            actor.explore, actor.rng = draws, np.random.default_rng(number)
            outputs = self._q_values(waiting) if self.distribution == "greedy" else None
            decision = actor.decide(waiting)
            if outputs is None:
                outputs = decision.extras[Columns.ACTION_DIST_INPUTS]
            if history:
                history.act(waiting.slots, decision.actions)
            extras = {f"prev_action_{index}": own[:count] for index, own in enumerate(last)}
            extras |= dict.fromkeys((PREV_REWARD, AGENT), np.zeros(count))
            yield _Step(number, batch, extras, outputs, decision.actions)
            last = [np.reshape(own, (count, -1)) for own in decision.actions[: len(parts)]]

    @torch.no_grad()
    def _q_values(self, waiting: Any) -> np.ndarray:
        actor, batch = self.sampler.actor, {Columns.OBS: waiting.observations}
        if states := actor.states.read(waiting.slots, waiting.fresh):
            batch[Columns.STATE_IN] = tree.unflatten_as(
                actor.initial_state,
                [torch.from_numpy(own).to(device_of(actor.module)) for own in states],
            )
        values = actor.module.compute_q_values(batch)["qf_preds"]
        values = np.array(values.reshape(len(waiting.slots), -1).numpy(force=True))
        if (idle := self.sampler.choices.idle(waiting.observations)) is not None:
            values[idle] = FORBIDDEN  # The module keeps the first choice's value, as a target.
        return values

    def require(self, agree: Any, may_differ: int = 0) -> None:
        if np.count_nonzero(~np.asarray(agree)) > may_differ:
            raise FormatError(
                f"The exported graph does not compute what {self.name} does, so nothing was "
                "written. Its forward pass may be random, or take a size from `len()` and not "
                "`.shape`."
            )


def _agree(ours: np.ndarray, live: np.ndarray) -> np.ndarray:
    """For each row."""
    scale = np.abs(live[live > FORBIDDEN]).max(initial=0.01)
    ours, live = (np.maximum(own, FORBIDDEN) for own in (ours, live))
    return np.asarray(np.isclose(ours, live, rtol=1e-3, atol=1e-3 * scale).all(axis=1))


def check_export(data: bytes, live: Live) -> None:
    """Raise `FormatError` unless the file's logits and finished actions are the model's."""
    exported = ExportedPolicy.load(data)
    actions, first = exported.action_layout, exported.choices.outputs[0]
    mode = None if actions.is_structured else "greedy"
    finished = [name for name in exported.outputs if name.startswith(action_output(mode, ()))]
    seen = exported.watch(first, *finished)
    # A structured action is drawn by both.
    for step in live.steps(room_of(exported.choices), actions.is_structured, narrow=False):
        exported.generator |= {name: observation(name) for name in step.extras}
        inputs = step.observations.as_dict() | step.extras
        batch = step.run(exported, inputs, None, actions.is_structured)
        live.require(_agree(seen[first], step.outputs), actions.is_structured)  # A draw may tip.
        in_python = actions.to_env(exported.parts(batch), exported.normalize, clip=True)
        for path, array in _arrays(actions, in_python, ()):
            live.require(_is_close(seen[action_output(mode, path)], array))


def _is_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if theirs.dtype.kind != "f":
        return bool(np.array_equal(ours, theirs))
    tolerance = 2e-3 * float(np.abs(theirs).max(initial=0.01))
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=tolerance)


def _arrays(actions: ActionLayout, values: Sequence[Any], at: Path) -> Iterator[tuple[Path, Any]]:
    for path, value in zip(actions.paths[: len(actions.parts)], values, strict=False):
        yield (*at, *path), value
    for own, rows in zip(actions.lists, values[len(actions.parts) :], strict=True):
        yield from _arrays(own.actions, rows.values, (*at, *own.path, ROWS))


def check_unity(graph: UnityGraph, live: Live) -> list[Json]:
    """Raise `FormatError` unless the reader of Unity's models acts as the model does.

    Returns the first agent's steps, as sample cases.
    """
    session = open_session(graph.model.SerializeToString(), "cpu", 1, None)
    reader, actions = UnityModel(session, True, None), live.sampler.actions
    seen, cases = reader.watch("logits"), []
    for step in live.steps(graph.plan.most, draws=False, narrow=True):
        count = len(step.observations)
        inputs = graph.plan.tensors(step.observations.as_dict() | step.extras, count)
        masks = _unity_masks(graph.actions, live.sampler.choices, step.observations)
        made, logits = step.run(reader, inputs, masks, draws=False).actions, seen["logits"]
        if not actions.is_structured:
            # A Select from an empty list scores its 0 even where a mask forbids that.
            is_masked = np.zeros(logits.shape, bool)
            is_masked[:, choice_columns(actions)] = masks is not None and masks == 0
            live.require(_agree(logits, np.where(is_masked, FORBIDDEN, step.outputs)))
        floats, choices = list[np.ndarray](), list[np.ndarray]()
        in_env = actions.to_env(step.actions, live.sampler.normalize_actions, clip=True)
        for part, own, value in zip(actions.parts, step.actions, in_env, strict=True):
            is_discrete = isinstance(part, DiscretePart)
            (choices if is_discrete else floats).append(
                (own if is_discrete else value).reshape(count, -1)
            )
        if floats:
            live.require(_is_close(made[CONTINUOUS], np.concatenate(floats, axis=1)))
        if choices:  # Between choices that tie, rounding decides.
            layout = graph.actions
            firsts = np.concatenate(
                [layout.spans[own.path].start + own.firsts for own in layout.discrete_parts]
            )
            both = (made[DISCRETE], np.concatenate(choices, axis=1))
            live.require(
                _agree(*(np.take_along_axis(logits, own + firsts, axis=1) for own in both))
            )
        case = {name: own[0] for name, own in inputs.items()}
        case |= {} if masks is None else {"action_masks": masks[0]}
        cases.append(case | {f"{kind}_actions": own[0] for kind, own in made.items()})
    return cases


def _unity_masks(fixed: ActionLayout, choices: Any, batch: RaggedBatch) -> np.ndarray | None:
    """The observations' masks, as Unity would give them."""
    if not fixed.discrete_parts:
        return None
    columns = TensorColumns(NUMPY, choices.layout, batch.arrays)
    pieces = [
        allowed_by(choices.masks[part.path], columns)
        if part.path in choices.masks
        else np.ones((len(batch), sum(_widths(fixed, part.path))), np.float32)
        for part in choices.actions.discrete_parts
    ]
    return np.concatenate(pieces, axis=1)


def _widths(fixed: ActionLayout, path: Path) -> list[int]:
    return [own.width for own in fixed.discrete_parts if own.path[: len(path)] == path]
