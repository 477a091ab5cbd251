"""Policies that `rllib_ext.export` wrote."""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rllib_ext.actions import ActionLayout, StructuredChoices, choices_for
from rllib_ext.actions.choosers import Single
from rllib_ext.actions.drawing import draw_actions
from rllib_ext.actions.masks import MaskReader
from rllib_ext.actions.structured import noise_for
from rllib_ext.errors import FormatError
from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.ragged.cells import RowWriter
from rllib_ext.ragged.columns import pack_columns
from rllib_ext.ragged.paths import Path, column_name
from rllib_ext.ragged.schema import from_schema
from rllib_ext.ragged.steps import AGENT, StepLayout

from . import tensors
from .model import Inputs, Model, stacked_masks
from .runtime import Source, open_session
from .tensors import Batch

#: The key of the description among an ONNX file's metadata.
METADATA_KEY = "rllib_ext"
EXPORT_VERSION = 2
#: The input that takes masks from beside the observations.
FORBIDDEN_INPUT = "forbidden"
#: The two ways in which a graph finishes a plain action.
MODES = ("greedy", "sampled")
#: The names in an agent's memory of its earlier observations, and of their number.
_PAST = ("past", "past_count")


def action_output(mode: str | None, path: Path) -> str:
    """The name of a finished part of an action. A structured one has no `mode`, but noise."""
    return column_name(path, f"{mode}_action" if mode else "action")


def choice_columns(actions: ActionLayout) -> np.ndarray:
    """Which logits are those of discrete choices."""
    is_choice = np.ones(actions.width, bool)  # Joint masks follow the parts.
    for part in actions.parts:
        is_choice[actions.spans[part.path]] = part in actions.discrete_parts
    return is_choice


class ExportedPolicy(Model):
    def __init__(self, session: Any, mask_order: str | None = None) -> None:
        """`mask_order` is for masks that are given beside observations."""
        super().__init__(session)
        self.description = _description(session)
        try:
            self.layout = Layout.from_schema(self.description["observations"])
            self.action_layout = ActionLayout(from_schema(self.description["actions"]))
            self.action_layout.scales_open_boxes = self.description["scales_open_boxes"]
            key, order = self.description["action_mask_key"], self.description["mask_order"]
            self.choices = choices_for(self.layout, self.action_layout, key, order)
            history, noise = self.description.get("history", 1), self.choices.action_columns
            self.steps = StepLayout(
                self.layout, history, actions=noise, agents=self.description.get("agents", ())
            )
            self.distribution, self.normalize = (
                self.description[key] for key in ("distribution", "normalize_actions")
            )
        except KeyError as error:
            raise FormatError(f"The policy's description is damaged: it lacks {error}.") from None
        self.writer = RowWriter(self.layout)
        self._masks = MaskReader(self.action_layout, mask_order or order, "action_mask")
        #: Which logits are those of discrete choices, as the columns of `Batch.action_masks` are.
        self.is_choice = choice_columns(self.action_layout)
        self.generator |= {name: tensors.observation(name) for name in self.steps.names}
        self.generator[AGENT] = lambda batch: self.steps.agent_numbers(batch.agent_ids)
        self.generator[FORBIDDEN_INPUT] = lambda batch: self._forbidden(
            np.ones((batch.size, 1)) if batch.action_masks is None else batch.action_masks
        )
        self.initial |= dict(zip(_PAST, self.steps.blank_past(), strict=False))
        if isinstance(self.choices, StructuredChoices):
            self._add_structured(self.choices)
        else:
            self.applier["logits"] = self._choose
        for name, shape in self.shapes.items():
            if name.startswith(("state_in_", "prev_action_")):
                self.initial[name] = np.zeros(shape[1:], np.float32)
                self.generator[name] = tensors.recalled(name)
            if name.startswith("state_in_"):
                self.applier[name.replace("_in_", "_out_")] = tensors.remember(name)

    def _add_structured(self, choices: StructuredChoices) -> None:
        def noise(single: Single, batch: Batch) -> np.ndarray:
            rng = None if batch.deterministic else batch.rng
            return noise_for(single, self._observations(batch).items(single.within), rng)

        # It is read only to see that it is finite.
        self.applier["summary"] = tensors.remember("summary")
        for single in choices.tree.singles:
            self.generator[f"noise_{single.number}"] = partial(noise, single)
            self.applier[f"action_{single.number}"] = tensors.keep_action(single.number)

    def _observations(self, batch: Batch) -> RaggedBatch:
        arrays = [batch.observations[name] for name in self.layout.names]
        return RaggedBatch(self.layout.columns, arrays, batch.size)

    @classmethod
    def load(cls, source: Source) -> "ExportedPolicy":
        return cls(open_session(source, "cpu", 1, None))

    def request(self, agent_id: Hashable, observation: Any, action_mask: Any) -> Any:
        if self.steps.agents:
            self.steps.agent_numbers([agent_id])
        if action_mask is not None:
            if self.choices.mask_path and isinstance(observation, Mapping):
                observation, action_mask = (
                    {**observation, self.choices.mask_path[0]: action_mask},
                    None,
                )
            else:
                forbidden = self._masks.forbidden([action_mask], lambda _: f"agent {agent_id!r}")
                action_mask = ~forbidden[0, self.is_choice]
        return self.writer.row(observation, agent_id), action_mask

    def gather(self, agent_ids: Sequence[Hashable], requests: Sequence[Any]) -> Inputs:
        def source(index: int) -> str:
            return f"agent {agent_ids[index]!r}"

        rows, given_masks = zip(*requests, strict=True)
        batch = RaggedBatch.from_cells(self.layout.columns, zip(*rows, strict=True), len(rows))
        columns = dict(zip(self.layout.names, batch.arrays, strict=True))
        if not all(np.isfinite(array).all() for array in batch.arrays if array.dtype.kind == "f"):
            pack_columns(self.layout, columns, len(batch), source)
        masks = stacked_masks(given_masks)
        if masks is not None:
            batch = replace(batch, forbidden=self._forbidden(masks))
        self.choices.check(batch, source)
        return columns, masks

    def pack(self, observations: list[Any]) -> Inputs:
        batch = self.layout.pack(observations)
        self.choices.check(batch, str)
        return dict(zip(self.layout.names, batch.arrays, strict=True)), None

    def recall(self, batch: Batch) -> None:
        if self.steps.depth:
            newest = self._observations(batch)
            past, memory = self.steps.recall(newest, *(batch.memory[name] for name in _PAST))
            columns = zip(self.steps.names, [*newest.arrays, *past], strict=False)
            batch.observations = {**batch.observations, **dict(columns)}
            batch.memory |= zip(_PAST, memory, strict=True)

    def _forbidden(self, masks: np.ndarray) -> np.ndarray:
        forbidden = np.zeros((len(masks), len(self.is_choice)), bool)
        forbidden[:, self.is_choice] = masks == 0
        return forbidden

    def _choose(self, logits: np.ndarray, batch: Batch) -> None:
        masks = batch.action_masks
        # Graphs of format 1 leave a branch with nothing allowed undecided.
        if masks is not None or self.choices.limited:
            logits = self.choices.masked(logits, None if masks is None else self._forbidden(masks))
        rng = None if batch.deterministic else batch.rng
        for index, part in enumerate(
            draw_actions(self.action_layout, logits, self.distribution, rng, scored=False)[0]
        ):
            batch.actions[index] = batch.memory[f"prev_action_{index}"] = part

    def parts(self, batch: Batch) -> list[Any]:
        """Of the actions of a batch that has run, as a policy makes them."""
        values = list(batch.actions.values())
        if isinstance(self.choices, StructuredChoices):
            return self.choices.assemble(self._observations(batch), values)
        return values

    def actions(self, batch: Batch) -> list[Any]:
        arrays = self.action_layout.to_env(self.parts(batch), self.normalize, clip=True)
        return self.action_layout.split(arrays)


def _description(session: Any) -> dict[str, Any]:
    metadata = session.get_modelmeta().custom_metadata_map
    if METADATA_KEY not in metadata:
        if any(output.name == "version_number" for output in session.get_outputs()):
            raise FormatError(
                "The ONNX model is in Unity's format, which only a ModelRunner runs here. Export "
                "the policy again without that format."
            )
        raise FormatError("The ONNX model was not written by rllib_ext.export.")
    try:
        description = dict(json.loads(metadata[METADATA_KEY]))
    except (TypeError, ValueError) as error:
        raise FormatError(f"The policy's description is damaged: {error}") from None
    if description.get("format_version") not in range(1, EXPORT_VERSION + 1):
        raise FormatError(
            f"The policy has format version {description.get('format_version')}, and this release "
            f"of rllib_ext reads up to version {EXPORT_VERSION}. Upgrade rllib_ext."
        )
    if description["format_version"] == 1:
        return description | {"mask_order": "sorted", "scales_open_boxes": False}
    return description
