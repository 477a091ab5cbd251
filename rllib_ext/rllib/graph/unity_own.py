"""A torch model of the user's own, within a graph for Unity.

Only its own layers are traced. Its encoders and its action head read lists, so those are cut out of
the trace and built over the padded sensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import onnx
import torch
from onnx import compose
from torch import Tensor

from rllib_ext.errors import SettingError
from rllib_ext.models.backends.onnx_ops import Value
from rllib_ext.models.encoder.inputs import deferred_in
from rllib_ext.models.encoder.public import Encoded, EncoderBase, HeadBase
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Categories

from ..own_models import feeder_of, members_of
from .layers import UnknownLayer, torch_weights
from .policy import refuse_torch_encoders
from .tracing import Step, traced
from .unity_inputs import SensorPass, UnityOps, encode

#: Of the operators that torch may write, those that Unity's inference engine lacks.
_UNSUPPORTED = ("Det", "EyeLike", "GRU", "If", "Loop", "RNN", "Scan", "Unique")
_PREFIX = "own/"


class _Features(Encoded):
    def rows(self, path: Any = "", padded: bool = False) -> Any:
        raise UnknownLayer(f"A model that reads its encoder's rows({path!r})")


class _CutStep(Step):
    """Takes each encoder's features, and gives what goes into the action head, or else logits."""

    def __init__(self, model: Any, gives_q_values: bool) -> None:
        super().__init__(model, gives_q_values)
        nodes = dict(walk(self.layout.root))
        for name, column in zip(self.layout.names, self.layout.inputs, strict=True):
            is_whole = column.holds_lengths or isinstance(nodes.get(column.path), Categories)
            self.inputs[name] = self.inputs[name].to(torch.int64 if is_whole else torch.float32)
        self.encoders = members_of(self.model, EncoderBase)
        for index, encoder in enumerate(self.encoders):
            self.inputs[f"features_{index}"] = torch.zeros(len(self.rows), encoder.width)
            vars(encoder)["encode"] = partial(self._encode, index, encoder.encode)
        for index, head in enumerate(members_of(self.model, HeadBase)):
            vars(head)["logits"] = partial(self._head, index)
        vars(feeder_of(self.model))["masked"] = lambda _, logits: logits
        #: The numbers of the head that was called and of its encoder.
        self.head: tuple[int, int] | None = None
        self._given: dict[str, Tensor] = {}
        self._into_head: list[Tensor] = []

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        self._given, self._into_head = dict(zip(self.inputs, tensors, strict=True)), []
        return super().forward(*tensors)

    def _encode(self, index: int, otherwise: Callable[[Any], Encoded], inputs: Any) -> Encoded:
        if not (deferred := deferred_in(inputs)) or not deferred.is_unchanged:
            return otherwise(inputs)
        features, leading = self._given[f"features_{index}"], deferred.leading
        features = features[:, None] if len(leading) > 1 else features
        return _Features(features, self.encoders[index].network, deferred.read(), leading)

    def _head(self, index: int, outputs: Tensor, encoded: Encoded) -> Any:
        networks = [own.network for own in self.encoders]
        self.head = index, networks.index(encoded.network)
        self._into_head = [outputs.reshape(-1, outputs.shape[-1])]
        unused = outputs[..., :1].expand(*outputs.shape[:-1], self.actions.outputs)
        return (unused,) if self.actions.is_structured else unused

    def _results(self, logits: Any) -> Sequence[Tensor]:
        return self._into_head or super()._results(logits)


class OwnLayers:
    def __init__(self, model: Any, gives_q_values: bool) -> None:
        self.model, self._step = model, _CutStep(model, gives_q_values)
        self.graph = traced(self._step, {"scores": ("batch",)}, UnityOps.opset).graph
        name, layout = type(model).__name__, self._step.layout
        in_lists = {
            own
            for own, column in zip(layout.names, layout.inputs, strict=True)
            if column.within is not None
        }
        for read in (own.name for own in self.graph.input if own.name in in_lists):
            raise SettingError(
                f"{name} reads {read} itself, so it has no export for Unity. There, a list can "
                "only go through an EntityEncoder that is called on the whole input_dict or batch."
            )
        for kind in (node.op_type for node in self.graph.node):
            if kind in _UNSUPPORTED or "Sequence" in kind:
                raise SettingError(f"{name} needs the ONNX operator {kind}, which Unity lacks.")

    def logits(self, ops: UnityOps, giving_logits: Callable[[Any], Any]) -> Value:
        """`giving_logits` turns a head into one whose result is logits."""
        given, passes, shapes = dict(ops.known), [], [own.shape for own in self._step.initial]
        for index, encoder in enumerate(members_of(self.model, EncoderBase)):
            refuse_torch_encoders(encoder.network)
            features, forward = encode(ops, encoder.network, torch_weights(encoder.ops))
            given[f"features_{index}"] = features
            passes.append(forward)
        for index, shape in enumerate(shapes):
            given[f"state_in_{index}"] = ops.reshape(ops.recall(prod(shape)), (-1, *shape))
        if "prev_reward" in given:
            given["prev_reward"] = ops.reshape(given["prev_reward"], (-1,))
        scores, *states = _added(ops, self.graph, given)
        for state, shape in zip(states, shapes, strict=True):
            ops.remember(ops.reshape(state, (-1, prod(shape))))
        if self._step.head:
            head, forward = (
                members_of(self.model, HeadBase)[self._step.head[0]],
                passes[self._step.head[1]],
            )
            ops.use(torch_weights(head.ops), head.network.weights.constants)
            scores = giving_logits(head.network.head).logits(forward, scores)
        feeder = feeder_of(self.model)
        assert feeder
        if not feeder.actions.is_structured and feeder.takes_masks:
            ops.use({}, feeder.weights.constants)
            scores = feeder.head.masked(SensorPass(ops, feeder), scores)
        return scores


def _added(ops: UnityOps, graph: onnx.GraphProto, given: dict[str, Value]) -> list[Value]:
    """The outputs of `graph`, once its nodes are among those of `ops`."""
    graph = compose.add_prefix_graph(graph, _PREFIX)
    for own in graph.input:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(own.type.tensor_type.elem_type)
        source = ops.cast(given[own.name.removeprefix(_PREFIX)], dtype.name)
        ops.nodes.append(onnx.helper.make_node("Identity", [source.name], [own.name]))
    ops.nodes += graph.node
    ops.initializers += graph.initializer
    return [Value(ops, own.name, "float32") for own in graph.output]
