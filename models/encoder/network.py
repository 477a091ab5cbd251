"""All of the model but the backbone."""

from collections.abc import Sequence
from functools import cached_property

from rllib_ext.errors import SettingError
from rllib_ext.ragged import ActionLayout, Layout

from ..options import Options
from .attention import Attention
from .builder import Builder
from .head import Head
from .lists import Joined, Ones
from .meaning import meaning_of
from .ops import Ops, Tensor
from .run import Run
from .weights import Weights


class EntityNetwork:
    """`encode` gives the backbone its input, and `head` reads the backbone's output."""

    def __init__(self, layout: Layout, actions: ActionLayout, options: Options) -> None:
        self.layout, self.actions, self.options = layout, actions, options
        self.choices = options.choices(layout, actions)
        self.weights = Weights()
        builder = Builder(layout, options, self.weights, skip=self.choices.mask_path)
        self.root = Joined(builder.fields(layout.root, ()) or [Ones(None)])
        self.users_encoders = [field.encoder for field in builder.users_own]
        self.described = builder.described
        self.origins = builder.origins
        self.head = Head(self.choices, options.width, self.weights.under("head"))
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
    def meaning(self) -> dict[str, str]:
        return meaning_of(self)

    def encode(
        self, ops: Ops, arrays: Sequence[Tensor], forbidden: Tensor | None = None
    ) -> tuple[Tensor, Run]:
        """(batch, width) features, from a tensor for each of the layout's columns."""
        run = Run(ops, self.layout, arrays, forbidden)
        if self.attention:
            self.attention(run)
        return self.root(run), run
