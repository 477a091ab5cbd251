"""`TorchOps` for torch's ONNX exporter, which gets ragged operations wrong or cannot follow them.

Each of those becomes one node of the trace. `splice` then puts what `OnnxOps` builds in its place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx
import torch
from onnx import helper, inliner
from torch import Tensor

from ..encoder import ForwardPass, Segments
from .onnx_ops import OnnxOps, Value
from .torch_ops import TorchOps

DOMAIN = "rllib_ext"


@dataclass
class _Call:
    """`compute(ops, *tensors)` gives a sequence of tensors, with either kind of `ops`."""

    name: str
    compute: Callable[..., Sequence[Any]]
    dtypes: list[str]
    ops: TorchOps
    #: The type and the number of axes of each result, once it has run.
    results: Sequence[tuple[torch.dtype, int]] = ()


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> Any:
        results = tuple(result.clone() for result in call.compute(call.ops, *tensors))
        call.results = [(result.dtype, result.ndim) for result in results]
        return results if len(results) > 1 else results[0]

    @staticmethod
    def symbolic(graph: Any, call: _Call, *values: Any) -> Any:
        results = call.results
        made = graph.op(f"{DOMAIN}::{call.name}", *values, outputs=len(results))
        outputs = made if isinstance(made, tuple) else (made,)
        for output, (dtype, axes) in zip(outputs, results, strict=True):
            output.setType(values[0].type().with_dtype(dtype).with_sizes([None] * axes))
        return made


class Trace:
    """What the `TracedOps` of one model share."""

    def __init__(self) -> None:
        #: A tensor for each column of the observations.
        self.columns: Sequence[Tensor] = ()
        self.forbidden: Tensor | None = None
        self.calls: list[_Call] = []

    def splice(self, model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
        model.functions.extend(_function(call, opset) for call in self.calls)
        model = inliner.inline_local_functions(model)
        del model.opset_import[:]
        model.opset_import.append(helper.make_opsetid("", opset))
        return model


def _function(call: _Call, opset: int) -> onnx.FunctionProto:
    ops = OnnxOps({}, {}, one_thread=False, prefix=f"{call.name}_")
    ops.opset = opset
    inputs = [Value(ops, f"given_{index}", dtype) for index, dtype in enumerate(call.dtypes)]
    outputs = [ops.node("Identity", result) for result in call.compute(ops, *inputs)]
    constants = [
        helper.make_node("Constant", [], [own.name], value=own) for own in ops.initializers
    ]
    return helper.make_function(
        DOMAIN,
        call.name,
        [value.name for value in inputs],
        [value.name for value in outputs],
        constants + ops.nodes,
        [helper.make_opsetid("", opset)],
    )


class TracedOps(TorchOps):
    """Holds the very weights of `plain`."""

    def __init__(self, plain: TorchOps, trace: Trace) -> None:
        vars(self).update(vars(plain), plain=plain, trace=trace)

    def _opaque(self, compute: Callable[..., Sequence[Any]], *given: Any) -> Any:
        tensors = [own if isinstance(own, Tensor) else torch.tensor(own) for own in given]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        trace: Trace = vars(self)["trace"]
        trace.calls.append(_Call(f"call{len(trace.calls)}", compute, dtypes, vars(self)["plain"]))
        return _Opaque.apply(trace.calls[-1], *tensors)

    def read(self, observations: Any) -> ForwardPass:
        trace: Trace = vars(self)["trace"]
        return ForwardPass.of_steps(self, self.network.steps.acting, trace.columns, trace.forbidden)

    def longest(self, lengths: Tensor) -> Tensor:
        return torch.cat([lengths, lengths.new_ones(1)]).amax(0)

    def segments(self, lengths: Tensor, rows: Any) -> Segments:
        def compute(ops: Any, lengths: Any) -> Any:
            return _parts(ops.segments(lengths, None))[1:]

        return Segments(lengths, *self._opaque(compute, lengths))

    def histogram(self, index: Tensor, size: Any, values: Tensor | None = None) -> Any:
        given = (index, size) if values is None else (index, size, values)
        return self._opaque(lambda ops, *own: [ops.histogram(*own)], *given)

    def segment_sum(self, x: Tensor, owner: Tensor, count: Any) -> Any:
        return self._opaque(lambda ops, *own: [ops.segment_sum(*own)], x, owner, count)

    def greatest(self, x: Tensor, index: Tensor, size: Any) -> Any:
        return self._opaque(lambda ops, *own: [ops.greatest(*own)], x, index, size)

    def spread(self, x: Tensor, places: Tensor, count: Any) -> Any:
        return self._opaque(lambda ops, *own: [ops.spread(*own)], x, places, count)

    def pool(self, x: Tensor, segments: Segments) -> Any:
        # A node for each, since the exporter fails on one with several results that are all unused.
        def compute(index: int, ops: Any, x: Any, *own: Any) -> Any:
            return [ops.pool(x, Segments(*own))[index]]

        return tuple(self._opaque(partial(compute, i), x, *_parts(segments)) for i in (0, 1))

    def attend(self, qkv: Tensor, segments: Segments, heads: int, width: int) -> Any:
        def compute(ops: Any, qkv: Any, *own: Any) -> Any:
            return [ops.attend(qkv, Segments(*own), heads, width)]

        return self._opaque(compute, qkv, *_parts(segments))


def _parts(segments: Segments) -> tuple[Any, ...]:
    return segments.lengths, segments.starts, segments.owner, segments.position
