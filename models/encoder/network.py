"""The structure of a model around its backbone."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from rllib_ext.actions import ActionLayout, Choices, StructuredChoices
from rllib_ext.actions.layout import refuse_with_structured
from rllib_ext.errors import SettingError
from rllib_ext.ragged import Layout
from rllib_ext.ragged.paths import Path
from rllib_ext.ragged.steps import AGENT, PREV_REWARD, StepLayout

from ..options import Options
from .attention import Attention
from .axes import Axis, Segment, as_aspect, coded_actions, joined, unnamed
from .boards import MAX_SIDE, plain_choices
from .builder import Builder
from .critic import Critic
from .forward_pass import ForwardPass
from .head import Head
from .last_action import coded_action, coded_width
from .leaves import signed_log
from .lists import Joined, Ones, Pooled, one_hot
from .meaning import meaning_of
from .ops import Tensor
from .structured_head import StructuredHead
from .weights import Weights


class Network:
    """Reads the columns of `layout`, and declares the weights that a backend is to hold for it."""

    users_encoders: Sequence[Any] = ()

    def __init__(self, layout: Layout, options: Options) -> None:
        self.layout, self.options, self.weights = layout, options, Weights()
        #: What is stored for each step, and so what packed rows hold.
        self.steps = StepLayout(layout, options.history)
        #: That of padded tensors, in which tables are still arrays.
        self.padded = layout


class ActingNetwork(Network):
    """One whose outputs become actions."""

    actions: ActionLayout
    choices: Choices
    head: Any

    def add_choices(
        self, choices: Choices, sees_action: bool = False, sees_reward: bool = False, **more: Any
    ) -> None:
        """`more` is for the `StepLayout`."""
        self.choices, self.actions = choices, choices.actions
        sizes = [part.leaf.size for part in self.actions.parts] * sees_action
        decided = choices.action_columns, choices.logp_columns
        history = self.options.history
        self.steps = StepLayout(self.layout, history, sizes, sees_reward, *decided, **more)

    def add_head(self, encoder: "EncoderNetwork | None") -> None:
        """Only a structured action needs the `encoder`."""
        weights = self.weights.under("head")
        if isinstance(self.choices, StructuredChoices):
            self.head = StructuredHead(self.choices, encoder, weights)
        else:
            self.head = Head(self.choices, self.options.width, weights)


class EncoderNetwork(Network):
    """From observations to `width` features each. An action mask is no feature."""

    def __init__(
        self, layout: Layout, options: Options, masks: Sequence[Path] = (), choices: int = 0
    ) -> None:
        super().__init__(layout, options)
        key, root = options.action_mask_key, layout.root
        skip = [(key,), *masks, *options.unseen_origins(layout)]
        builder = Builder(layout, options, self.weights, skip, choices=choices)
        self.numbers, self.unseen = builder.numbers, skip
        self.root = Joined(builder.fields(root, ()) or [Ones(None)])
        self.users_encoders = [field.encoder for field in builder.users_own]
        self.described, self.origins, self.bags = builder.described, builder.origins, builder.bags
        plain = [own.axis for own in self.root.fields if not isinstance(own, Pooled)]
        self.outer_lists = builder.outer_lists
        #: Those of `ForwardPass.fields`.
        self.field_axes = builder.row_axes | {None: joined(plain)}
        if options.boards and not builder.boards:
            raise SettingError(
                f"The option 'boards' needs an image of 5 to {MAX_SIDE} cells a side, in no list."
            )
        self.scores_places = any(board.score for board in builder.boards)
        self.attention = None
        if options.attention_layers:
            if not builder.outer_lists:
                raise SettingError("The option 'attention_layers' needs a list of entities.")
            lists = self.outer_lists
            attending = [own for own in lists if options.forms.get(own.axis[0].name) == "attending"]
            self.attention = Attention(
                self.weights.under("attention"),
                attending or lists,
                options.width,
                options.attention_layers,
                options.attention_heads,
            )

    @property
    def width(self) -> int:
        return self.root.width * self.options.history

    @property
    def axis(self) -> Axis:
        """What the features stand for."""
        newest, ages = self.root.axis, range(1, self.options.history)
        return newest + joined(as_aspect(newest, f"{age} steps ago") for age in ages)

    def features(self, forward: ForwardPass) -> Tensor:
        """(batch, width). It leaves each list's encoded rows in `forward`."""
        features = self._encode(forward)
        if not self.steps.depth:
            return features
        if forward.past is None:
            raise SettingError("The option 'history' needs the sampler of rllib_ext.configure.")
        ops: Any = forward.ops
        (counts, past), depth = forward.past, self.steps.depth
        # Before an episode's start there is nothing to encode, and the features are zeros.
        segments = ops.segments(ops.cast(counts, "int64"), past.count(None))
        places = segments.owner * depth + segments.position
        earlier = ops.spread(self._encode(past), places, ops.count(counts) * depth)
        return ops.concat([features, ops.reshape(earlier, (-1, depth * self.root.width))])

    def _encode(self, forward: ForwardPass) -> Tensor:
        if self.attention:
            self.attention(forward)
        parts = self.root.parts(forward)
        pairs = zip(self.root.fields, parts, strict=True)
        forward.fields[None] = [part for own, part in pairs if not isinstance(own, Pooled)]
        return self.root.join(forward, parts)


class EntityNetwork(EncoderNetwork, ActingNetwork):
    """All of the built-in model but the backbone."""

    def __init__(
        self,
        layout: Layout,
        actions: ActionLayout,
        options: Options,
        sees_action: bool = False,
        sees_reward: bool = False,
        surroundings: Mapping[str, Any] | None = None,
    ) -> None:
        """It `sees` the previous action and reward among the features, if it is told to.

        `surroundings` are those of `Options.surroundings`.
        """
        choices = options.choices(layout, actions)
        if sees_action and actions.is_structured:
            refuse_with_structured("lstm_use_prev_action")
        super().__init__(layout, options.for_policy(), choices.mask_paths, plain_choices(actions))
        hidden = options.critic_layout(layout, surroundings or {})
        agents = (surroundings or {}).get("agents", ())
        self.add_choices(choices, sees_action, sees_reward, critic=hidden, agents=agents)
        self.add_head(self)
        self.sees_action, self.sees_reward = sees_action, sees_reward
        self.critic = hidden and Critic(hidden, options, self.axis, self.weights.under("critic"))
        if self.critic:
            self.users_encoders = [*self.users_encoders, *self.critic.users_encoders]

    @property
    def width(self) -> int:
        last = coded_width(self.actions) * self.sees_action + self.sees_reward
        return super().width + last + len(self.steps.agents)

    @property
    def axis(self) -> Axis:
        axis = super().axis + (coded_actions(self.actions) if self.sees_action else ())
        axis += unnamed("last reward", 1) * self.sees_reward
        return axis + tuple(Segment(f"the id of {agent}", "flags") for agent in self.steps.agents)

    def features(self, forward: ForwardPass) -> Tensor:
        ops, parts = forward.ops, [super().features(forward)]
        previous = dict(zip(self.steps.previous, forward.previous, strict=False))
        if self.sees_action:
            last = forward.previous[: len(self.actions.parts)]
            parts.append(coded_action(ops, self.actions, last))
        if self.sees_reward:
            parts.append(signed_log(ops, ops.reshape(previous[PREV_REWARD], (-1, 1))))
        if self.steps.agents:
            parts.append(one_hot(ops, previous[AGENT], len(self.steps.agents)))
        return ops.concat(parts) if len(parts) > 1 else parts[0]

    def hidden_value(self, forward: ForwardPass, features: Tensor) -> Tensor | None:
        """(batch, 1): what the critic's own inputs add to the value. None without any."""
        return self.critic(forward, features) if self.critic and forward.critic else None

    @cached_property
    def meaning(self) -> dict[str, str]:
        return meaning_of(self)
