"""A whole policy as the graph that Unity ML-Agents runs: from sensors to finished actions."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from torch import nn

from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.actions.choices import FORBIDDEN
from rllib_ext.actions.choosers import Deciders, Each, Floats, Group, Pass, Point
from rllib_ext.actions.kinds import DiscretePart, FloatPart
from rllib_ext.errors import SettingError
from rllib_ext.inference.exported import choice_columns
from rllib_ext.inference.sensor_plan import MaxLengths, SensorPlan
from rllib_ext.models.backends.onnx_ops import Value
from rllib_ext.models.encoder.leaves import image_shape
from rllib_ext.ragged.action_nodes import Reread
from rllib_ext.ragged.leaves import Categories, Selection
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import Path, subscripts
from rllib_ext.ragged.records import Record
from rllib_ext.ragged.steps import AGENT, PREV_REWARD

from ..own_models import feeder_of, network_in
from .actions import drawn, finished, masked
from .layers import Memory
from .policy import BuiltIn, policy_graph
from .unity_inputs import SensorPass, UnityOps, encode
from .unity_own import OwnLayers

#: ML-Agents' own number for the form of its files.
VERSION = 3


@dataclass
class UnityGraph:
    #: Its last output is `logits`, which is there to be checked and then removed.
    model: onnx.ModelProto
    plan: SensorPlan
    #: The action with a fixed number of choices in every part.
    actions: ActionLayout
    memory_size: int


def unity_graph(
    model: Any, session: Any, distribution: str, normalize: bool, max_lengths: MaxLengths
) -> UnityGraph:
    """From a ModelV2 or an RLModule. `session` is that of a TensorFlow 1 policy."""
    network: Any = network_in(model)
    _refuse_structure(network)
    own = None
    if feeder_of(model) and isinstance(model, nn.Module):
        own = OwnLayers(model, gives_q_values=distribution == "greedy")
    inputs = (
        own.graph.input
        if own
        else policy_graph(model, for_sampling=False, session=session).ops.inputs
    )
    extras = _extras(network, inputs)
    plan = SensorPlan(network.layout, network.choices.mask_paths, extras, max_lengths, image_shape)
    actions = _fixed_actions(network, plan)
    ops = UnityOps(plan, network.choices, actions)

    def giving_logits(head: Any) -> Any:
        return _SideBySide(head, actions) if network.actions.is_structured else head

    if own:
        logits = own.logits(ops, giving_logits)
    else:
        source = BuiltIn(model, session)
        features, forward = encode(ops, network, source.weights)
        logits, _ = source.logits(
            Memory(ops), forward, features, giving_logits(network.head), False
        )
    if actions.discrete_parts:
        choices = Choices(network.layout, actions, mask_key="")
        logits = masked(ops, choices, logits, _forbidden(ops, actions))
    _add_actions(ops, actions, drawn(ops, actions, logits, distribution), normalize)
    ops.add_memory()
    ops.add_constant("version_number", [VERSION])
    ops.output("logits", logits, ("batch", actions.width))
    return UnityGraph(ops.model(frozen=True), plan, actions, ops.memory_size)


def _refuse_structure(network: Any) -> None:
    for chooser in network.choices.tree.root.walk() if network.actions.is_structured else ():
        name = f"action{subscripts(chooser.path)}"
        if isinstance(chooser, Each):
            raise SettingError(
                f"{name} is a ForEach, which Unity cannot express: a behaviour has a fixed number "
                "of actions. Use the ordinary export."
            )
        if isinstance(chooser, Group) and chooser.in_turn:
            raise SettingError(
                f"{name} is a Chain, which Unity cannot express: its branches are masked and "
                "chosen each by itself. Use the ordinary export."
            )


def _extras(network: Any, inputs: Iterable[onnx.ValueInfoProto]) -> dict[str, int]:
    """By name, the sizes of what the model sees besides observations and memory."""
    names, sizes = {own.name for own in inputs}, {}
    for index, part in enumerate(network.actions.parts):
        if f"prev_action_{index}" in names:
            if isinstance(part, FloatPart):
                raise SettingError(
                    f"Unity cannot express lstm_use_prev_action with {part.name}, a Box: the model "
                    "recalls its numbers from before they were clipped, which Unity never sees."
                )
            sizes[f"prev_action_{index}"] = part.leaf.size
    return sizes | {name: 1 for name in (PREV_REWARD, AGENT) if name in names}


def _fixed_actions(network: Any, plan: SensorPlan) -> ActionLayout:
    """A `Select` with no `n` gets a choice for every row that its sensors have room for."""
    if not network.actions.is_structured:
        return network.actions  # type: ignore[no-any-return]
    targets = {
        own.path: own.targets for own in network.choices.tree.singles if isinstance(own, Point)
    }

    def fixed(node: Node, path: Path) -> Node:
        node = node.reading if isinstance(node, Reread) else node
        if isinstance(node, Record):
            fields = [fixed(own, (*path, key)) for key, own in node.children().items()]
            return replace(node, fields=tuple(fields))
        if not isinstance(node, Selection):
            return node
        room = sum(own.capacity or plan.most[own.path] for own in targets[path])
        return Categories(
            (), node.dtype, node.counts if node.is_bounded else np.array(room), node.starts
        )

    return ActionLayout(fixed(network.actions.root, ()))


@dataclass
class _SideBySide:
    """A structured head whose parts do not depend on each other, as one that gives logits."""

    head: Any
    actions: ActionLayout

    @property
    def inputs(self) -> Any:
        return self.head.inputs

    def logits(self, forward: SensorPass, outputs: Value) -> Value:
        ops, (scorer, state) = forward.ops, self.head.begin(forward, outputs)
        numbers, pieces = ops.arange(ops.agents), []
        run, deciders = (
            Pass(forward, scorer, (), True),
            Deciders(ops.agents, {None: numbers}, numbers),
        )
        for single, part in zip(self.head.choices.tree.singles, self.actions.parts, strict=True):
            if isinstance(single, Floats):
                means, log_deviations = scorer.gaussian(single, state)
                pieces += [means, means * 0.0 + log_deviations]
            elif isinstance(single, Point):
                offer = single.offer(run, deciders, None)
                cells = offer.segments.owner * part.width + offer.values
                cells = ops.where(offer.segments.owner > -1, cells, -1)
                scores, present = (
                    ops.reshape(
                        ops.histogram(cells, ops.agents * part.width, own), (-1, part.width)
                    )
                    for own in (scorer.scores(single, state, offer), None)
                )
                pieces.append(ops.where(present > 0.5, scores, 2 * FORBIDDEN))
            else:
                pieces.append(ops.reshape(scorer.scores(single, state, None), (-1, part.width)))
        return ops.concat(pieces)


def _forbidden(ops: UnityOps, actions: ActionLayout) -> Value:
    """From Unity's masks, which cover only the choices, 1.0 for each logit that is ruled out."""
    is_choice, forbidden = choice_columns(actions), 1.0 - ops.masks
    if is_choice.all():
        return forbidden
    places = ops.lift(np.maximum(is_choice.cumsum() - 1, 0))
    return ops.node("Gather", forbidden, places, axis=1) * is_choice


def _add_actions(
    ops: UnityOps, actions: ActionLayout, by_mode: dict[str, list[Value]], normalize: bool
) -> None:
    branches = [count for part in actions.discrete_parts for count in part.counts.tolist()]
    floats = sum(part.leaf.size for part in actions.parts if isinstance(part, FloatPart))
    for mode, prefix in (("sampled", ""), ("greedy", "deterministic_")):
        pairs = list(zip(actions.parts, by_mode[mode], strict=True))
        if floats:
            parts = [
                finished(ops, part, made, normalize and actions.scales(part))
                for part, made in pairs
                if isinstance(part, FloatPart)
            ]
            ops.output(f"{prefix}continuous_actions", ops.concat(parts), ("batch", floats))
        if branches:
            parts = [made for part, made in pairs if isinstance(part, DiscretePart)]
            ops.output(f"{prefix}discrete_actions", ops.concat(parts), ("batch", len(branches)))
    if floats:
        ops.add_constant("continuous_action_output_shape", [floats])
    if branches:
        ops.add_constant("discrete_action_output_shape", [branches])
