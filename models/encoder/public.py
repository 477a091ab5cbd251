"""What the torch and TensorFlow forms of the public encoder and head share."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.ragged import Layout
from rllib_ext.ragged.lists import ListNode
from rllib_ext.ragged.paths import ROWS, FieldName
from rllib_ext.ragged.records import Record

from ..options import HeadOptions, Options, TeamOptions
from .forward_pass import ForwardPass
from .inputs import deferred_in
from .lists import rows_of
from .network import ActingNetwork, EncoderNetwork
from .observations import read_observations
from .ops import Tensor
from .padding import Places
from .recording import follow
from .unpadding import as_layout


class EncodedRows(NamedTuple):
    """The encoded entities of one list.

    Attributes:
        values: (entities, width), with all lists joined. If padded, (batch, longest, width).
        lengths: The number of entities in each list.
        owners: For each entity, the number of its list. None if padded.
        mask: (batch, longest), true for entities and false for padding. None unless padded.
    """

    values: Tensor
    lengths: Tensor
    owners: Tensor | None
    mask: Tensor | None


@dataclass(frozen=True)
class Encoded:
    """What an encoder made of a batch of observations.

    Attributes:
        features: (batch, `encoder.width`), with a time axis between them in a recurrent RLModule.
    """

    features: Tensor
    network: EncoderNetwork
    forward: ForwardPass
    leading: tuple[Any, ...]

    def rows(self, path: FieldName = "", padded: bool = False) -> EncodedRows:
        """Each entity of a list, encoded.

        Args:
            path: The list, such as "players" or "players.items". "" is the whole observation.
            padded: Whether to pad each list with zeros to the longest of the batch. A list within
                another then has an axis for each.

        Returns:
            Rows as wide as the option `width`. An inner list of up to 16 categories is only
            counted by the encoder, so its rows are one-hot.
        """
        forward = self.forward
        ops: Any = forward.ops
        own, _ = forward.layout.find(path, ListNode, "rows")
        values, segments = rows_of(forward, own, self.network.bags), forward.segments(own)
        if not padded:
            return EncodedRows(values, segments.lengths, segments.owner, None)
        places = outer = Places(None, forward.count(None), self.leading)
        for within in [*(own[:depth] for depth, key in enumerate(own) if key == ROWS), own]:
            longest = ops.longest(forward.segments(within).lengths)
            outer, places = places, places.of_rows(forward, within, longest)
        return EncodedRows(
            places.pad(ops, values, (values.shape[1],)),
            outer.pad(ops, segments.lengths, ()),
            None,
            places.pad(ops, segments.owner * 0 + 1, ()) > 0,
        )


class EncoderBase:
    """A framework's class completes it, and sets `ops`."""

    ops: Any

    def describe(self, space: Any, options: Mapping[str, Any]) -> EncoderNetwork:
        parsed, space = Options.parse(options), getattr(space, "original_space", space)
        for name in options.keys() & HeadOptions.__annotations__:
            raise SettingError(f"The option {name!r} is for the action head, not the encoder.")
        for name in options.keys() & {*TeamOptions.__annotations__, "layer_norm"}:
            raise SettingError(f"The option {name!r} is for configure, not the encoder.")
        self.network = EncoderNetwork(parsed.layout(space), parsed)
        if parsed.tables:
            self.network.padded = Layout(space, ignore=parsed.unpacked)
        #: The number of features for each observation.
        self.width = self.network.width
        return self.network

    def encode(self, inputs: Any) -> Encoded:
        forward, leading = self._columns(inputs)
        features = self.network.features(forward)
        if len(leading) == 1:
            leading = (forward.count(None),)
        else:
            features = self.ops.reshape(features, (*leading, self.width))
        encoded = Encoded(features, self.network, forward, leading)
        if deferred := deferred_in(inputs):
            deferred.encoded[id(self)] = encoded
        return encoded

    def update_statistics(self, inputs: Any) -> None:
        """Have the statistics that standardise numbers follow a batch.

        Under `configure`, training does this by itself.

        Args:
            inputs: As for a call of the encoder.
        """
        self.ops.start_recording()
        try:
            count = prod(self.encode(inputs).features.shape[:-1])
        finally:
            samples = self.ops.take_samples()
        follow([self.ops], [samples], count)

    def _columns(self, inputs: Any) -> tuple[ForwardPass, tuple[Any, ...]]:
        if (deferred := deferred_in(inputs)) and deferred.is_unchanged:
            return as_layout(deferred.read(), self.network.layout, self.ops), deferred.leading
        root = self.network.padded.root
        fields = set(root.own_keys.values()) if isinstance(root, Record) else None
        if isinstance(inputs, Mapping) and "obs" in inputs and set(inputs) != fields:
            inputs = inputs["obs"]
        return read_observations(self.ops, self.network, inputs)


class HeadBase:
    """A framework's class completes it, and sets `ops`."""

    ops: Any

    def describe(
        self, encoder: EncoderBase, action_space: Any, given: Mapping[str, Any]
    ) -> ActingNetwork:
        for name in given.keys() - HeadOptions.__annotations__:
            hint = suggestion(name, HeadOptions.__annotations__)
            raise SettingError(f"The action head has no option {name!r}. {hint}")
        given = {name: value for name, value in given.items() if value is not None}
        layout, options = (
            encoder.network.layout,
            Options.parse(vars(encoder.network.options) | given),
        )
        self.network = ActingNetwork(layout, options)
        self.network.add_choices(options.choices(layout, options.actions(action_space, layout)))
        self.network.add_head(encoder.network)
        #: How many numbers the head takes for each observation.
        self.inputs = sum(self.network.head.inputs)
        return self.network

    def logits(self, outputs: Tensor, encoded: Encoded) -> Tensor:
        if outputs.shape[-1] != self.inputs:
            raise SettingError(
                f"The head takes head.inputs={self.inputs} numbers for each observation, not "
                f"{outputs.shape[-1]}."
            )
        ops, network = self.ops, self.network
        flat = ops.reshape(outputs, (-1, self.inputs))
        logits = network.head.logits(encoded.forward.with_ops(ops), flat)
        if isinstance(logits, tuple):  # It has drawn a structured action.
            return logits
        return ops.reshape(logits, (*encoded.leading, network.actions.outputs))
