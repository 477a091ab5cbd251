"""The part of the value that comes from what only the critic sees."""

from dataclasses import replace
from typing import Any

from rllib_ext.ragged import Layout
from rllib_ext.ragged.critic_layout import CriticLayout
from rllib_ext.ragged.paths import ROWS, Path
from rllib_ext.ragged.records import Record

from ..options import Options
from .axes import Axis
from .builder import Builder
from .forward_pass import ForwardPass
from .lists import Joined, Ones
from .ops import Tensor
from .weights import LayerNorm, Linear, Weights

_WIDTH = 64


class Critic:
    """Its result is added to the backbone's value, which is the one that has memory.

    No policy's output depends on it. A shared item is encoded once for all who have it.
    """

    def __init__(
        self, layout: CriticLayout, options: Options, features: Axis, weights: Weights
    ) -> None:
        """`features` are the policy's."""
        self.layout, self.users_encoders = layout, list[Any]()
        mask, self.hidden, self.shared = (options.action_mask_key,), None, None
        unseen = [mask, *options.unseen_origins(layout.whole)]
        if layout.hidden:
            # The policy's features stand for the top-level fields that hide nothing.
            root, hiding = layout.whole.root, {own.path[:1] for own in layout.hidden}
            keys = root.children() if isinstance(root, Record) else ()
            skip = [*unseen, *((key,) for key in keys if (key,) not in hiding)]
            self.hidden = self._encoder(layout.whole, options, weights.under("hidden"), skip, "obs")
            features += self.hidden.axis
        if layout.shared:
            skip = [(ROWS, *path) for path in unseen] if layout.is_team else []
            plain = replace(options, relative={}, encoders={})
            own = options if layout.is_team else plain
            name = "team" if layout.is_team else "state"
            self.shared = self._encoder(layout.shared, own, weights.under("shared"), skip, name)
            self.mix = Linear(weights.under("mix"), self.shared.axis, _WIDTH, gain=1.0, added=True)
        self.first = Linear(weights.under("first"), features, _WIDTH, gain=1.0)
        self.norm = LayerNorm(weights.under("norm"), _WIDTH)
        self.second = Linear(weights.under("second"), _WIDTH, _WIDTH)
        self.last = Linear(weights.under("last"), _WIDTH, 1, gain=1e-4, added=True)

    def _encoder(
        self, layout: Layout, options: Options, weights: Weights, skip: list[Path], root: str
    ) -> Joined:
        builder = Builder(layout, options, weights, skip, f"critic.{root}")
        fields = builder.fields(layout.root, ())
        self.users_encoders += [field.encoder for field in builder.users_own]
        return Joined(fields or [Ones(None)])

    def __call__(self, forward: ForwardPass, features: Tensor) -> Tensor:
        """(batch, 1)"""
        ops, layout, count = forward.ops, self.layout, len(self.layout.hidden)
        if self.hidden:
            hidden = dict(zip((own.path for own in layout.hidden), forward.critic, strict=False))
            arrays = [
                hidden[own.path] if own.path in hidden else forward.column(own.path)
                for own in layout.whole.columns
            ]
            features = ops.concat([features, self.hidden(ForwardPass(ops, layout.whole, arrays))])
        x = self.first(ops, features)
        if self.shared and layout.shared:
            owners, *arrays = forward.critic[count:]
            encoded = self.shared(ForwardPass(ops, layout.shared, arrays))
            x = x + ops.gather(self.mix(ops, encoded), owners)
        return self.last(ops, ops.relu(self.second(ops, ops.relu(self.norm(ops, x)))))
