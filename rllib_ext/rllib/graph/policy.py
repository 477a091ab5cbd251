"""A whole policy as a graph: from a layout's columns to `logits`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from rllib_ext.inference.exported import FORBIDDEN_INPUT
from rllib_ext.models.backends.onnx_ops import OnnxOps, Read, Value
from rllib_ext.models.encoder import EntityNetwork, ForwardPass
from rllib_ext.models.modelv2 import EntityModelV2
from rllib_ext.models.q_modules import EntityDQNModule, EntitySACModule
from rllib_ext.models.rl_module import EntityRLModule
from rllib_ext.ragged.paths import SHARED

from ..own_models import network_in
from . import backbones
from .layers import Memory, UnknownLayer, torch_weights

#: A subclass may replace these, and still acts as the graph does.
_NOT_FOR_ACTING = """
__init__ setup check_spaces custom_loss metrics get_state set_state get_metadata
get_non_inference_attributes _forward_train compute_values forward_target
"""


@dataclass
class PolicyGraph:
    ops: OnnxOps
    network: EntityNetwork
    state_sizes: list[int]
    #: How `logits` give actions: "plain" distributions, "squashed" Gaussians, or "greedy".
    distribution: str


def policy_graph(
    model: Any, *, for_sampling: bool, session: Any = None, with_forbidden: bool = True
) -> PolicyGraph:
    """From an entity ModelV2 or RLModule. `session` is that of a TensorFlow 1 policy.

    `for_sampling` adds what a learner wants recorded, and needs a runtime of one thread.
    A structured action is drawn in the graph, which so needs masks from infos `with_forbidden`.
    """
    source = BuiltIn(model, session)
    network = source.network
    ops = OnnxOps(source.weights, network.weights.constants, one_thread=for_sampling)
    # Only a ModelV2 gives values as it samples.
    has_values = for_sampling and isinstance(model, EntityModelV2)
    layout, memory = network.steps if has_values else network.steps.acting, Memory(ops)
    columns = [
        ops.input(name, column.dtype, (rows_name(layout, column.within), *column.shape))
        for name, column in zip(layout.names, layout.inputs, strict=True)
    ]
    actions, forbidden = network.actions, None
    if with_forbidden and actions.is_structured and actions.has_choices:
        forbidden = ops.input(FORBIDDEN_INPUT, bool, ("batch", actions.width))
    forward = ForwardPass.of_steps(ops, layout, columns, forbidden)
    features = network.features(forward)
    logits, distribution = source.logits(memory, forward, features, network.head, for_sampling)
    results = logits if isinstance(logits, tuple) else [logits]
    for (name, shape), result in zip(output_shapes(network).items(), results, strict=True):
        ops.output(name, result, shape)
    return PolicyGraph(ops, network, memory.sizes, distribution)


class BuiltIn:
    """An entity ModelV2 or RLModule, as graphs read it. Any other raises `UnknownLayer`."""

    def __init__(self, model: Any, session: Any = None) -> None:
        network = network_in(model)
        if not isinstance(network, EntityNetwork):
            raise UnknownLayer(f"{type(model).__name__}, a model of your own,")
        if changed := _overridden(model):
            raise UnknownLayer(f"{type(model).__name__}.{changed[0]}")
        refuse_torch_encoders(network)
        self.model, self.network, self._session = model, network, session
        self._is_tf = isinstance(model, EntityModelV2) and not isinstance(model, nn.Module)
        #: Those of the `network`, by name.
        self.weights: dict[str, Read] = (
            {name: partial(self._read_variable, own) for name, own in model.ops.weights.items()}
            if self._is_tf
            else torch_weights(_entities(model))
        )

    def _read_variable(self, variable: Any) -> np.ndarray:
        return np.asarray(self._session.run(variable) if self._session else variable.numpy())

    def logits(
        self, memory: Memory, forward: ForwardPass, features: Value, head: Any, for_sampling: bool
    ) -> tuple[Any, str]:
        """What `head` makes of the backbone's outputs, and the name of their distribution."""
        ops, model = memory.ops, self.model
        if not isinstance(model, EntityModelV2):
            return _module_logits(model, memory, features, forward, head, for_sampling)
        if self._is_tf:
            outputs, value = backbones.tf_modelv2(
                memory, model, features, lambda v: ops.parameter(partial(self._read_variable, v))
            )
        else:
            outputs, value = backbones.torch_modelv2(memory, model, features)
        logits = head.logits(forward, outputs)
        if for_sampling:
            hidden = self.network.hidden_value(forward, features)
            total = value() if hidden is None else value() + hidden
            ops.output("value", ops.reshape(total, (-1,)), ("batch",))
        return logits, "plain"


def refuse_torch_encoders(network: Any) -> None:
    for encoder in network.users_encoders:
        if isinstance(encoder, nn.Module):
            raise UnknownLayer(f"The torch module {type(encoder).__name__}")


def output_shapes(network: Any) -> dict[str, tuple[int | str, ...]]:
    """By name, what a head gives when it acts."""
    choices, steps = network.choices, network.steps
    shapes = [(rows_name(steps, own.within), *own.shape) for own in steps.decided]
    return dict(zip(choices.outputs, [("batch", network.actions.outputs), *shapes], strict=True))


def _overridden(model: Any) -> list[str]:
    """The methods of an entity model that a subclass replaces, and that acting may go through."""
    names, classes = list[str](), list(type(model).__mro__)
    while not classes[0].__module__.startswith("rllib_ext."):
        names += vars(classes.pop(0))
    return [
        name
        for name in names
        if name not in _NOT_FOR_ACTING.split() and callable(getattr(classes[0], name, None))
    ]


def rows_name(layout: Any, within: Any) -> str:
    if within == SHARED:
        return "steps"
    return "batch" if within is None else f"rows of {layout.names[layout.index[within]]}"


def _entities(model: Any) -> Any:
    if isinstance(model, EntityModelV2):
        return model.ops
    if isinstance(model, EntityRLModule):
        return model.entities
    return (model.pi_encoder if isinstance(model, EntitySACModule) else model.encoder).entities


def _module_logits(
    module: Any,
    memory: Memory,
    features: Value,
    forward: ForwardPass,
    head: Any,
    for_sampling: bool,
) -> tuple[Value, str]:
    ops = memory.ops
    encode: Callable[[Any], Value] = partial(backbones.module_encoder, memory, features=features)
    if isinstance(module, EntityDQNModule):
        values = backbones.q_values(
            ops, module, encode(module.encoder.inner), partial(head.scores, forward)
        )
        return head.masked(forward, values), "greedy"
    if isinstance(module, EntitySACModule):
        hidden, distribution = encode(module.pi_encoder.inner), "squashed"
    else:
        towers = module.encoder
        hidden, distribution = (
            encode(towers.encoder if towers.config.shared else towers.actor_encoder),
            "plain",
        )
        if for_sampling and memory.sizes and not towers.config.shared:
            encode(towers.critic_encoder)  # For its state.
    outputs = backbones.module_head(ops, module.pi, hidden, sum(head.inputs))
    return head.logits(forward, outputs), distribution
