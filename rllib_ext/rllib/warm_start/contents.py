"""All that a model holds, by label."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from rllib_ext.models.encoder import EntityNetwork
from rllib_ext.models.encoder.axes import Axis, Label, Segment
from rllib_ext.models.encoder.network import ActingNetwork, EncoderNetwork
from rllib_ext.models.encoder.recording import Recording
from rllib_ext.models.encoder.weights import Role

from ..own_models import Feeder, feeder_of
from .backbones import ATTRIBUTES, read_backbone
from .layers import Handle, Layer, tf_handle, torch_handle


class Contents:
    """Of an RLModule or a ModelV2 that has no target networks within it."""

    def __init__(self, model: Any, normalizes_actions: bool, session: Any = None) -> None:
        """`session` is that of a TensorFlow 1 policy."""
        self.model, self.is_torch = model, isinstance(model, nn.Module)
        self.is_built_in = isinstance(getattr(model, "network", None), EntityNetwork)
        self._handle: Callable[[Any], Handle] = (
            torch_handle if self.is_torch else partial(tf_handle, session=session)
        )
        #: Those of the entity networks, and their tables of statistics.
        self.layers: dict[Label, Layer] = {}
        self.tables: dict[Label, Layer] = {}
        self.backbone = read_backbone(model, self._handle)
        #: By where each is in the model.
        self.networks: dict[str, Any] = {}
        known = set()
        for place, ops in self._all_ops():
            place = "" if self.backbone and ops.network is model.network else place
            self.networks[place] = ops.network
            self._add_network(place, ops)
            known |= set(map(id, self._weights_of(ops).values()))
        for name in ATTRIBUTES if self.backbone else ():
            known |= set(map(id, self._weights_of(getattr(model, name, None)).values()))
        #: The layers that are known only by their names.
        self.others = self._by_name(model, known)
        self.features: dict[str, Axis] = {
            place: own.axis
            for place, own in self.networks.items()
            if isinstance(own, EncoderNetwork)
        }
        heads = [own for own in self.networks.values() if isinstance(own, ActingNetwork)]
        #: What has the actions. A model on RLlib's own sampler may have none.
        self.acting: ActingNetwork | None = heads[0] if heads else feeder_of(model)
        self.outputs: Axis = self.acting.head.axis if self.acting else ()
        self.is_masked = bool(self.acting and self.acting.choices.mask_paths)
        if not normalizes_actions:
            self._change_segments(lambda own: replace(own, units=None))

    def _all_ops(self) -> Iterator[tuple[str, Any]]:
        for name, own in self.model.named_modules() if self.is_torch else vars(self.model).items():
            ops = own if self.is_torch else getattr(own, "ops", own)
            if isinstance(ops, Recording) and not isinstance(ops.network, Feeder):
                yield name.removesuffix(".ops"), ops

    def _add_network(self, place: str, ops: Any) -> None:
        weights, held = ops.network.weights, self._weights_of(ops)

        def layer(role: Role) -> Layer:
            names = role.weight, role.bias
            weight, bias = (None if own is None else self._handle(held[own]) for own in names)
            added_to = role.added_to and (place, *role.added_to)
            return Layer(weight, bias, role.inputs, role.outputs, role.is_added, added_to)

        declared = {name for role in weights.roles.values() for name in (role.weight, role.bias)}
        roles = {weights.labels[own]: Role(own) for own in weights.trainable if own not in declared}
        for label, role in (roles | weights.roles).items():
            self.layers[place, *label] = layer(role)
        for name, columns in weights.columns.items():
            self.tables[place, *weights.labels[name]] = layer(Role(name, outputs=columns))
        for label, encoder in weights.users_own.items():
            for name, own in self._by_name(encoder).items() if self.is_torch else ():
                self.layers[place, *label, name] = own

    def _weights_of(self, holder: Any) -> dict[str, Any]:
        if isinstance(holder, nn.Module):
            return dict(holder.state_dict(keep_vars=True))
        if isinstance(getattr(holder, "weights", None), dict):
            return dict(holder.weights)
        if not callable(getattr(holder, "variables", None)):
            return {}
        # Keras numbers its layers across a process, so only their order tells them apart.
        found, counts = {}, Counter[str]()
        for variable in holder.variables():
            name = ".".join(re.sub(r"(_\d+)?(/|:\d+$)", " ", variable.name).split()[-2:])
            counts[name] += 1
            found[f"{name} {counts[name]}"] = variable
        return found

    def _by_name(self, holder: Any, known: Iterable[int] = ()) -> dict[str, Layer]:
        known = set(known)
        weights = {k: own for k, own in self._weights_of(holder).items() if id(own) not in known}
        layers = {name: Layer(self._handle(own)) for name, own in weights.items()}
        for name in (name for name, own in weights.items() if len(own.shape) == 2):
            weight = self._handle(weights[name])
            bias = re.sub(r"(weight|kernel)(?!.*\.)", "bias", name)
            has_bias = bias != name and bias in layers
            layers[name] = Layer(
                weight.transposed() if self.is_torch else weight,
                layers.pop(bias).weight if has_bias else None,
            )
        return layers

    def _all_layers(self) -> list[Layer]:
        stages = [*self.backbone.policy, *self.backbone.value] if self.backbone else []
        of_backbone = dict.fromkeys(layer for stage in stages for layer in stage.layers)
        return [*self.layers.values(), *of_backbone]

    def _change_segments(self, change: Callable[[Segment], Segment]) -> None:
        for layer in (*self._all_layers(), *self.tables.values()):
            layer.inputs = layer.inputs and tuple(map(change, layer.inputs))
            layer.outputs = layer.outputs and tuple(map(change, layer.outputs))
        self.features = {key: tuple(map(change, own)) for key, own in self.features.items()}
        self.outputs = tuple(map(change, self.outputs))

    def segments(self) -> Iterator[tuple[str, Segment]]:
        """The first of each field and each part of the action, with the place of its network."""
        axes = [*self.features.items(), ("", self.outputs)]
        for (place, *_), own in self.layers.items():
            if own.bias:  # The rows of an embedding say less than the layer that reads it.
                axes += [(place, own.inputs or ()), (place, own.outputs or ())]
        return ((place, own) for place, axis in axes for own in axis if not own.aspect)

    def named(self) -> dict[str, Segment]:
        return {own.name: own for _, own in self.segments()}

    def rename(self, renamed: Callable[[str], str]) -> None:
        def label(own: Label) -> Label:
            return (own[0], *map(renamed, own[1:]))

        def segment(own: Segment) -> Segment:
            table = own.embedding and (tuple(map(renamed, own.embedding[0])), own.embedding[1])
            return replace(own, name=renamed(own.name), kind=renamed(own.kind), embedding=table)

        self._change_segments(segment)
        self.layers = {label(key): own for key, own in self.layers.items()}
        self.tables = {label(key): own for key, own in self.tables.items()}
        for own in self.layers.values():
            own.added_to = own.added_to and label(own.added_to)
