"""The graph of a torch model of the user's own, by tracing one call of it."""

import copy
import io
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.models import repeated_values
from ray.rllib.policy.sample_batch import SampleBatch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rllib_ext.actions.choices import FORBIDDEN
from rllib_ext.errors import InputError, SettingError
from rllib_ext.inference.exported import FORBIDDEN_INPUT
from rllib_ext.models.backends.onnx_ops import OPSET
from rllib_ext.models.backends.torch_ops import TorchOps
from rllib_ext.models.backends.traced_ops import DOMAIN, Trace, TracedOps
from rllib_ext.ragged.samples import random_batch
from rllib_ext.rollout.history import History

from ..own_models import feeder_of, network_in
from .layers import UnknownLayer
from .policy import output_shapes, rows_name

#: No list and no layer is likely to have this size too.
_BATCH = 7
_TO_PYTHON = {
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "item",
    "tolist",
    "numpy",
    "__array__",
}
_LIBRARIES = ("torch.", "ray.", "rllib_ext.models.backends.", "rllib_ext.models.encoder.")


class _Workarounds(TorchFunctionMode):
    """For what RLlib's own models do, and torch cannot copy or export."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:  # A ModelV2's last outputs.
            return args[0].detach()
        if function in (torch.nanmean, Tensor.nanmean):  # In dueling DQN.
            is_number, rest = ~args[0].isnan(), args[1:]
            total = torch.where(is_number, args[0], 0.0).sum(*rest, **(kwargs or {}))
            return total / is_number.float().sum(*rest, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


class Step(nn.Module):
    """One decision of a copy of `model`, from and to the tensors of an exported policy."""

    def __init__(self, model: Any, gives_q_values: bool) -> None:
        super().__init__()
        self.gives_q_values = gives_q_values
        with _Workarounds():
            self.model, self.trace = copy.deepcopy(model).cpu().eval(), Trace()
        holder: Any
        for holder in [*self.model.modules(), *filter(None, [feeder_of(self.model)])]:
            for members in (vars(holder), vars(holder).get("_modules", {})):
                for name, ops in members.items():
                    if type(ops) is TorchOps:
                        members[name] = TracedOps(ops.cpu(), self.trace)
        network = network_in(model)
        assert network
        self.layout, self.actions = network.steps.acting, network.actions
        history, slots, rng = History(self.layout), np.arange(_BATCH), np.random.default_rng(0)
        for fresh in (slots >= 0, slots > 1):  # So that some have a past.
            seen = random_batch(network.layout, _BATCH, 5, rng)
            batch = history.observe(seen, slots, fresh, np.zeros(_BATCH))
        batch = network.choices.with_noise(batch, rng)
        self.rows, self.nested_state = batch.to_rows(), self.model.get_initial_state()
        self.initial = [
            torch.as_tensor(own).detach().float() for own in tree.flatten(self.nested_state)
        ]
        self.inputs = dict(zip(self.layout.names, map(torch.from_numpy, batch.arrays), strict=True))
        if self.actions.is_structured and self.actions.has_choices:
            self.inputs[FORBIDDEN_INPUT] = torch.zeros(_BATCH, self.actions.width, dtype=torch.bool)
        for index, state in enumerate(self.initial):
            self.inputs[f"state_in_{index}"] = torch.zeros(_BATCH, *state.shape)
        views = getattr(model, "view_requirements", ())
        for index, part in enumerate(self.actions.parts * (SampleBatch.PREV_ACTIONS in views)):
            self.inputs[f"prev_action_{index}"] = torch.zeros(_BATCH, part.leaf.size)
        if SampleBatch.PREV_REWARDS in views:
            self.inputs["prev_reward"] = torch.zeros(_BATCH)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, tensors, strict=True))
        self.trace.columns = tensors[: len(self.layout.inputs)]
        self.trace.forbidden = given.get(FORBIDDEN_INPUT)
        # A file's memory starts from zeros, so it holds the distance from the model's own start.
        states = [given[f"state_in_{i}"] + start for i, start in enumerate(self.initial)]
        is_modelv2 = hasattr(self.model, "view_requirements")
        logits, states = self._modelv2(given, states) if is_modelv2 else self._module(states)
        moved = (state - start for state, start in zip(states, self.initial, strict=True))
        return *self._results(logits), *moved

    def _results(self, logits: Any) -> Sequence[Tensor]:
        if self.actions.is_structured:
            return tuple(logits)
        return [logits.reshape(-1, self.actions.width).clamp(min=2 * FORBIDDEN)]

    def _modelv2(self, given: dict[str, Tensor], states: list[Tensor]) -> Any:
        inputs: dict[str, Any] = {SampleBatch.OBS: self.rows}
        if "prev_reward" in given:
            inputs[SampleBatch.PREV_REWARDS] = given["prev_reward"]
        if "prev_action_0" in given:
            parts = []
            for index, part in enumerate(self.actions.parts):
                space = part.policy_space()
                last = given[f"prev_action_{index}"].reshape(-1, *space.shape or ())
                parts.append(last if np.dtype(space.dtype).kind == "f" else last.long())
            inputs[SampleBatch.PREV_ACTIONS] = self.actions.nest(parts)
        batch = SampleBatch()
        dict.update(batch, inputs)
        ones = torch.ones(self.trace.columns[0].shape[0], dtype=torch.long)
        return self.model(batch, states, ones if states else None)

    def _module(self, states: list[Tensor]) -> Any:
        batch: dict[str, Any] = {Columns.OBS: self.rows[:, None] if states else self.rows}
        if states:
            batch[Columns.STATE_IN] = tree.unflatten_as(self.nested_state, states)
        if self.gives_q_values:
            outputs, key = self.model.compute_q_values(batch), "qf_preds"
        else:
            outputs, key = self.model.forward_inference(batch), Columns.ACTION_DIST_INPUTS
            if Columns.ACTIONS in outputs or key not in outputs:
                raise UnknownLayer(f"{type(self.model).__name__}, which picks actions itself,")
        return outputs[key], tree.flatten(outputs.get(Columns.STATE_OUT, ()))


class _Watch(TorchFunctionMode):
    """Knows which layer runs, and refuses one that reads values in Python, as a trace cannot."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.running = [type(model).__name__]
        #: Each layer's name, itself and its arguments, with inner layers first.
        self.calls: list[tuple[str, nn.Module, tuple[Any, ...]]] = []
        self.hooks = []
        for name, layer in list(model.named_modules())[1:]:
            before, after = self._hooks(f"The layer {name!r}, a {type(layer).__name__},")
            self.hooks += [
                layer.register_forward_pre_hook(before),
                layer.register_forward_hook(after),
            ]

    def _hooks(self, name: str) -> tuple[Callable[..., None], Callable[..., None]]:
        def after(layer: nn.Module, arguments: tuple[Any, ...], _: Any) -> None:
            self.calls.append((self.running.pop(), layer, arguments))

        return lambda *_: self.running.append(name), after

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _TO_PYTHON:
            caller = sys._getframe(1).f_globals["__name__"]
            if caller == repeated_values.__name__ or not caller.startswith(_LIBRARIES):
                raise SettingError(
                    f"{self.running[-1]} reads a tensor's values in Python, by "
                    f"{function.__name__}, so it cannot be exported. Use tensor operations."
                )
        return function(*args, **(kwargs or {}))


def traced_graph(model: Any, gives_q_values: bool) -> onnx.ModelProto:
    return traced(Step(model, gives_q_values), output_shapes(network_in(model)), OPSET)


@torch.no_grad()
def traced(step: Step, shapes: Mapping[str, Sequence[Any]], opset: int) -> onnx.ModelProto:
    """`shapes` are those of the outputs that come before the memory."""
    tensors = tuple(step.inputs.values())
    with _Watch(step.model) as watch:
        step(*tensors)
    for hook in watch.hooks:
        hook.remove()
    outputs = [*shapes, *(f"state_out_{index}" for index in range(len(step.initial)))]
    axes = {name: {0: "batch"} for name in [*step.inputs, *outputs]}
    for name, column in zip(step.layout.names, step.layout.inputs, strict=True):
        axes[name] = {0: rows_name(step.layout, column.within)}
    axes |= {name: {0: str(shape[0])} for name, shape in shapes.items()}
    try:
        names = {"input_names": list(step.inputs), "output_names": outputs, "dynamic_axes": axes}
        graph = _exported(step, tensors, opset, **names)
    except InputError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise SettingError(f"{_culprit(watch, opset)} cannot be exported: {reason}") from error
    return step.trace.splice(graph, opset)


def _exported(
    module: nn.Module, tensors: tuple[Any, ...], opset: int, **names: Any
) -> onnx.ModelProto:
    file = io.BytesIO()
    with warnings.catch_warnings(), _Workarounds():
        warnings.simplefilter("ignore")  # `_Watch` and the check of the file stand in for these.
        options = {
            "dynamo": False,
            "autograd_inlining": False,
            "opset_version": opset,
            "custom_opsets": {DOMAIN: 1},
        }
        torch.onnx.export(module, tensors, file, **options, **names)  # type: ignore[arg-type]
    return onnx.load_from_string(file.getvalue())


def _culprit(watch: _Watch, opset: int) -> str:
    """The innermost layer that fails by itself, or else the model."""
    for name, layer, arguments in watch.calls:
        if all(isinstance(argument, Tensor) for argument in arguments):
            try:
                _exported(layer, arguments, opset)
            except Exception:
                return name
    return watch.running[0]
