"""All of the model but the backbone."""

from collections.abc import Sequence
from functools import cached_property
from zlib import crc32

from rllib_ext.errors import FormatError, SettingError
from rllib_ext.ragged import ActionLayout, Choices, Layout

from ..options import Options
from .attention import Attention
from .builder import Builder
from .head import Head
from .lists import Joined, Ones
from .ops import Ops, Tensor
from .run import Run
from .weights import Weights


class EntityNetwork:
    """`encode` gives the backbone its input, and `head` reads the backbone's output."""

    def __init__(self, layout: Layout, actions: ActionLayout, options: Options) -> None:
        self.layout, self.actions, self.options = layout, actions, options
        self.choices = Choices(layout, actions, options.action_mask_key)
        self.weights = Weights()
        builder = Builder(layout, options, self.weights, skip=self.choices.mask_path)
        self.root = Joined(builder.fields(layout.root, ()) or [Ones(None)])
        self.users_encoders = [field.encoder for field in builder.users_own]
        self.described = builder.described
        self.head = Head(self.choices, options.width)
        self.attention = None
        if options.attention_layers:
            if not builder.outer_lists:
                raise SettingError("The option 'attention_layers' needs a list of entities.")
            self.attention = Attention(
                self.weights.under("attention"),
                builder.outer_lists,
                options.width,
                options.attention_layers,
                options.attention_heads,
            )

    @property
    def width(self) -> int:
        return self.root.width

    @cached_property
    def fingerprints(self) -> tuple[int, int]:
        """Of what the weights take observations and actions to mean.

        The most entities of a list, a mask or a `Select` do not count: weights carry over.
        """
        scaling = sorted((name, value.tolist()) for name, value in self.weights.constants.items())
        shapes = sorted((name, initial.shape) for name, initial in self.weights.trainable.items())
        fields = [(field.path, field.width) for field in self.root.fields if hasattr(field, "path")]
        actions = [
            (limits.part.path, str(limits.part.leaf) if limits.target is None else limits.target)
            for limits in self.choices.limits
        ]
        return crc32(repr((scaling, shapes, fields)).encode()), crc32(repr(actions).encode())

    def require_fingerprints(self, stored: Sequence[int]) -> None:
        for which, theirs, ours in zip(
            ("observations", "actions"), stored, self.fingerprints, strict=True
        ):
            if theirs != ours:
                raise FormatError(
                    f"The checkpoint is for another space of {which}, or other options."
                )

    def encode(self, ops: Ops, arrays: Sequence[Tensor]) -> tuple[Tensor, Run]:
        """(batch, width) features, from a tensor for each of the layout's columns."""
        run = Run(ops, self.layout, arrays)
        if self.attention:
            self.attention(run)
        return self.root(run), run
