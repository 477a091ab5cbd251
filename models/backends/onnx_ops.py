"""Binds `Ops` by building an ONNX graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rllib_ext.actions.choices import FORBIDDEN

from ..encoder import Segments

OPSET, IR_VERSION = 18, 8
_GROUP = 8
#: Lists shorter than this attend in one group, as a turn of the loop costs more than their padding.
_SHORT_LIST = 9

#: Gives a weight's current value.
Read = Callable[[], np.ndarray]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph."""

    graph: "OnnxOps"
    name: str
    dtype: str

    def _with(self, operator: str, other: Any, dtype: str | None = None) -> "Value":
        return self.graph.node(operator, self, self.graph.lift(other, self.dtype), dtype=dtype)

    def __add__(self, other: Any) -> "Value":
        return self._with("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self._with("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self._with("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self._with("Div", other)

    def __rsub__(self, other: Any) -> "Value":
        return self.graph.lift(other, self.dtype) - self

    def __rtruediv__(self, other: Any) -> "Value":
        return self.graph.lift(other, self.dtype) / self

    def __gt__(self, other: Any) -> "Value":
        return self._with("Greater", other, "bool")

    def __lt__(self, other: Any) -> "Value":
        return self._with("Less", other, "bool")


class OnnxOps:
    """`one_thread` allows operators that are quicker, but race when a runtime uses threads."""

    opset = OPSET

    def __init__(
        self,
        weights: Mapping[str, Read],
        constants: Mapping[str, np.ndarray],
        one_thread: bool,
        prefix: str = "",
    ) -> None:
        #: Of the names that it makes, which a subgraph must not share with its parent.
        self.prefix = prefix
        self._weights, self._constants, self.one_thread = weights, constants, one_thread
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        #: The trainable weights that the graph uses, by their names in it.
        self.parameters: dict[str, Read] = {}

    def node(
        self, operator: str, *inputs: Value | None, dtype: str | None = None, **attributes: Any
    ) -> Value:
        assert inputs[0] is not None
        result = Value(self, f"{self.prefix}{operator}_{len(self.nodes)}", dtype or inputs[0].dtype)
        names = ["" if value is None else value.name for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [result.name], **attributes))
        return result

    def lift(self, value: Any, dtype: str = "int64") -> Value:
        if isinstance(value, Value):
            return value
        name = f"{self.prefix}constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.array(value, dtype), name))
        return Value(self, name, dtype)

    def parameter(self, read: Read) -> Value:
        name = f"weight_{len(self.parameters)}"
        self.parameters[name] = read
        return Value(self, name, "float32")

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> Value:
        self.inputs.append(_declared(name, dtype, shape))
        return Value(self, name, np.dtype(dtype).name)

    def output(self, name: str, value: Value, shape: Sequence[int | str]) -> None:
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))
        self.outputs.append(_declared(name, value.dtype, shape))

    def model(self, frozen: bool) -> onnx.ModelProto:
        """With today's weights inside if `frozen`, and otherwise with an input for each."""
        inputs, initializers = list(self.inputs), list(self.initializers)
        for name, read in self.parameters.items():
            if frozen:
                initializers.append(numpy_helper.from_array(read(), name))
            else:
                inputs.append(_declared(name, "float32", read().shape))
        graph = helper.make_graph(self.nodes, "policy", inputs, self.outputs, initializers)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="rllib-ext"
        )

    def append_to(self, model: onnx.ModelProto) -> None:
        """Add this graph, which has no weights, to the one whose tensors it reads by name."""
        model.graph.node.extend(self.nodes)
        model.graph.initializer.extend(self.initializers)
        model.graph.input.extend(self.inputs)
        model.graph.output.extend(self.outputs)

    def use(self, weights: Mapping[str, Read], constants: Mapping[str, np.ndarray]) -> None:
        """From now on, names are those of another part of the model."""
        self._weights, self._constants = weights, constants

    def weight(self, name: str) -> Value:
        if name in self._constants:
            return self.constant(self._constants[name])
        return self.parameter(self._weights[name])

    def constant(self, array: np.ndarray) -> Value:
        return self.lift(array, array.dtype.name)

    def statistics(self, name: str) -> Callable[[int], Value]:
        read = self._weights[name]
        return lambda row: self.parameter(lambda: read()[row])

    def note(self, name: str, x: Value, whole: Any) -> None:
        """A graph only reads statistics."""

    def cast(self, x: Value, dtype: str) -> Value:
        if x.dtype == dtype:
            return x
        return self.node(
            "Cast", x, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        )

    def count(self, x: Value) -> Value:
        return self.node("Gather", self.node("Shape", x, dtype="int64"), self.lift(0))

    def arange(self, count: Any) -> Value:
        return self.node("Range", self.lift(0), self.lift(count), self.lift(1))

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        return self.node("Reshape", x, self._shape(shape), allowzero=int(-1 not in shape))

    def _shape(self, sizes: Sequence[Any]) -> Value:
        if not any(isinstance(size, Value) for size in sizes):
            return self.lift(sizes)
        return self.concat([self.reshape(self.lift(size), (1,)) for size in sizes], axis=0)

    def full(self, sizes: Sequence[Any], value: float) -> Value:
        return self._filled(self._shape(sizes), value)

    def _filled(self, shape: Value, value: float, dtype: str = "float32") -> Value:
        fill = numpy_helper.from_array(np.array([value], dtype))
        return self.node("ConstantOfShape", shape, dtype=dtype, value=fill)

    def _like(self, x: Value) -> Value:
        return self.node("Shape", x, dtype="int64")

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        return self.node("Transpose", x, perm=list(axes))

    def concat(self, parts: Sequence[Value], axis: int = 1) -> Value:
        return self.node("Concat", *parts, axis=axis)

    def columns(self, x: Value, start: int, stop: int) -> Value:
        return self.node("Slice", x, self.lift([start]), self.lift([stop]), self.lift([1]))

    def gather(self, x: Value, index: Value) -> Value:
        return self.node("Gather", x, index)

    def row_sum(self, x: Value) -> Value:
        return self.node("ReduceSum", x, self.lift([1]))

    def clip(self, x: Value, low: float | None, high: float | None) -> Value:
        bounds = [None if bound is None else self.lift(bound, x.dtype) for bound in (low, high)]
        return self.node("Clip", x, *bounds)

    def minimum(self, x: Value, other: Value) -> Value:
        return self.node("Min", x, other)

    def abs(self, x: Value) -> Value:
        return self.node("Abs", x)

    def sign(self, x: Value) -> Value:
        return self.node("Sign", x)

    def where(self, condition: Value, x: Value, otherwise: Any) -> Value:
        return self.node("Where", condition, x, self.lift(otherwise, x.dtype), dtype=x.dtype)

    def relu(self, x: Value) -> Value:
        return self.node("Relu", x)

    def log1p(self, x: Value) -> Value:
        return self.node("Log", x + 1.0)

    def exp(self, x: Value) -> Value:
        return self.node("Exp", x)

    def cumsum(self, x: Value) -> Value:
        return self.node("CumSum", x, self.lift(0))

    def greatest(self, x: Value, index: Value, size: Any) -> Value:
        lowest = self.full([size], 2 * FORBIDDEN)
        return self.node("ScatterElements", lowest, index, x, reduction="max")

    def linear(
        self, x: Value, weight: Value, bias: Value | None = None, transposed: bool = False
    ) -> Value:
        return self.node("Gemm", x, weight, bias, transB=int(transposed))

    def layer_norm(self, x: Value, gain: Value, bias: Value, epsilon: float = 1e-5) -> Value:
        return self.node("LayerNormalization", x, gain, bias, epsilon=epsilon)

    def convolve(self, x: Value, kernel: Value, bias: Value, stride: int) -> Value:
        x, kernel = self.transpose(x, (0, 3, 1, 2)), self.transpose(kernel, (3, 2, 0, 1))
        x = self.node("Conv", x, kernel, bias, strides=[stride] * 2, pads=[1] * 4)
        return self.transpose(x, (0, 2, 3, 1))

    def segments(self, lengths: Value, rows: Any) -> Segments:
        starts = self.node("CumSum", lengths, self.lift(0), exclusive=1)
        rows = self.node("ReduceSum", lengths, keepdims=0) if rows is None else rows
        # Each list that starts at or before a row adds one to that row's owner.
        marks = self.histogram(starts, rows + 1, self._filled(self._like(starts), 1, "int64"))
        owner = self.cumsum(marks) - 1
        owner = self.node("Slice", owner, self.lift([0]), self.lift([-1]))
        return Segments(lengths, starts, owner, self.arange(rows) - self.gather(starts, owner))

    def histogram(self, index: Value, size: Any, values: Value | None = None) -> Value:
        values = values or self._filled(self._like(index), 1.0)
        zeros = self._filled(self._shape([size]), 0, values.dtype)
        # Before opset 16, it is right only where no index repeats, as in a one-hot code.
        adding = {"reduction": "add"} if self.opset >= 16 else {}
        return self.node("ScatterElements", zeros, index, values, dtype=None, **adding)

    def segment_sum(self, x: Value, owner: Value, count: Any) -> Value:
        return self._scatter(x, owner, count, "add")

    def spread(self, x: Value, places: Value, count: Any) -> Value:
        item = self.node("Shape", x, dtype="int64", start=1)
        zeros = self._filled(self.concat([self._shape([count]), item], axis=0), 0, x.dtype)
        return self.node("ScatterND", zeros, self.reshape(places, (-1, 1)), x)

    def pool(self, x: Value, segments: Segments) -> tuple[Value, Value]:
        count = self.count(segments.lengths)
        if self.one_thread:
            return self._scatter(x, segments.owner, count, "max"), self.segment_sum(
                x, segments.owner, count
            )
        # The scatter that is safe under threads is slow, so rows are first pooled in small groups.
        groups = self.segments((segments.lengths + (_GROUP - 1)) / _GROUP, None)
        firsts = self.gather(segments.starts, groups.owner) + groups.position * _GROUP
        ends = self.gather(segments.starts + segments.lengths, groups.owner)
        rows = self.reshape(firsts, (-1, 1)) + self.arange(_GROUP)
        then_zeros = self.node("Pad", x, self.lift([0, 0, 1, 0]))
        grouped = self.gather(then_zeros, self.where(rows < self.reshape(ends, (-1, 1)), rows, -1))
        maxima, sums = (
            self.node(name, grouped, self.lift([1]), keepdims=0)
            for name in ("ReduceMax", "ReduceSum")
        )
        return self._scatter(maxima, groups.owner, count, "max"), self.segment_sum(
            sums, groups.owner, count
        )

    def _scatter(self, x: Value, owner: Value, count: Value, reduction: str) -> Value:
        zeros = self.full([count, self.gather(self._like(x), self.lift(1))], 0.0)
        index = self.reshape(owner, (-1, 1))
        if self.one_thread:
            return self.node("ScatterND", zeros, index, x, reduction=reduction)
        index = self.node("Expand", index, self._like(x))
        return self.node("ScatterElements", zeros, index, x, reduction=reduction)

    def attend(self, qkv: Value, segments: Segments, heads: int, width: int) -> Value:
        """Lists of about one length are padded together, so a long one costs the short nothing."""
        lengths = segments.lengths
        # Each turn of the loop takes the lists that are nearly as long as the longest that is left.
        body = OnnxOps({}, {}, self.one_thread, prefix=f"loop{len(self.nodes)}_")
        body.input(body.prefix + "turn", "int64", ())
        body.input(body.prefix + "goes_on", "bool", ())
        left = body.input(body.prefix + "left", "int64", ("lists",))
        earlier = body.input(body.prefix + "mixed", "float32", ("rows", width))
        mixed, rest = body._attend_longest(qkv, segments.starts, left, earlier, heads, width)
        body.output(body.prefix + "again", body.node("ReduceSum", rest, keepdims=0) > 0, ())
        body.output(body.prefix + "rest", rest, ("lists",))
        body.output(body.prefix + "all_mixed", mixed, ("rows", width))
        graph = helper.make_graph(
            body.nodes, "attention", body.inputs, body.outputs, body.initializers
        )
        has_rows, start = self.count(qkv) > 0, self.columns(qkv, 0, width)
        names = [f"{body.prefix}{name}" for name in ("none_left", "result")]
        self.nodes.append(
            helper.make_node(
                "Loop", ["", has_rows.name, lengths.name, start.name], names, body=graph
            )
        )
        return Value(self, names[1], "float32")

    def _attend_longest(
        self, qkv: Value, starts: Value, lengths: Value, mixed: Value, heads: int, width: int
    ) -> tuple[Value, Value]:
        """`mixed` with the longest lists' rows filled in, and `lengths` with those set to 0."""
        longest = self.node("ReduceMax", lengths, keepdims=0)
        is_taken = self.node("Or", lengths * 4 > longest * 3, lengths * 0 + longest < _SHORT_LIST)
        is_taken = self.node("And", is_taken, lengths > 0)
        lists = self.reshape(self.node("NonZero", is_taken, dtype="int64"), (-1,))
        firsts, counts = (self.reshape(self.gather(x, lists), (-1, 1)) for x in (starts, lengths))
        places = self.arange(longest)
        present = places < counts
        rows = firsts + self.where(present, places, 0)
        padded = self.gather(qkv, self.reshape(rows, (-1,)))
        own = self._attend_padded(padded, present, longest, heads, width)
        filled = self.reshape(
            self.node("NonZero", self.reshape(present, (-1,)), dtype="int64"), (-1,)
        )
        targets = self.gather(self.reshape(rows, (-1, 1)), filled)
        mixed = self.node("ScatterND", mixed, targets, self.gather(own, filled))
        return mixed, lengths - self.where(is_taken, lengths, 0)

    def _attend_padded(
        self, qkv: Value, present: Value, longest: Value, heads: int, width: int
    ) -> Value:
        """As `attend`, with `longest` rows for each list, of which some are `present`."""
        size = width // heads

        def part(index: int, axes: Sequence[int]) -> Value:
            values = self.columns(qkv, index * width, (index + 1) * width)
            return self.transpose(self.reshape(values, (-1, longest, heads, size)), axes)

        scores = self.node("MatMul", part(0, (0, 2, 1, 3)) * size**-0.5, part(1, (0, 2, 3, 1)))
        bias = self.where(present, self.lift(0.0, "float32"), FORBIDDEN)
        chances = self.node("Softmax", scores + self.reshape(bias, (-1, 1, 1, longest)))
        own = self.transpose(self.node("MatMul", chances, part(2, (0, 2, 1, 3))), (0, 2, 1, 3))
        return self.reshape(own, (-1, width))


def _declared(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )
