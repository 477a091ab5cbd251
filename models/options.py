"""The options of the entity model, and the spaces that it was built for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field

from rllib_ext.actions import ActionLayout, Choices, choices_for
from rllib_ext.actions.choices import mask_in
from rllib_ext.errors import FormatError, SettingError
from rllib_ext.ragged import Layout
from rllib_ext.ragged.critic_layout import CriticLayout
from rllib_ext.ragged.custom import Conversion, conversions
from rllib_ext.ragged.leaves import Numbers
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import Path, field_name
from rllib_ext.ragged.schema import from_schema, to_schema
from rllib_ext.ragged.spaces import describe
from rllib_ext.ragged.steps import MAX_HISTORY
from rllib_ext.validation import Positive, Text, validate

from .surroundings import Surroundings, surroundings_of, with_surroundings

#: Of checkpoints. It covers the options, the names and meaning of weights, and pickled class names.
FORMAT_VERSION = 2
_BY_FIELD = Field(description="a mapping from fields, as docs/models.md shows")


class EncoderOptions(TypedDict, total=False):
    """The options that concern observations. `Options` explains each."""

    width: int
    standardize: bool
    position: bool
    boards: bool
    history: int
    attention_layers: int
    attention_heads: int
    relative: Mapping[str, str | int]
    ignore: Sequence[str]
    tables: Mapping[str, Mapping[str, Any]]
    encoders: Mapping[str, Callable[..., Any]]
    forms: Mapping[str, str | int]
    action_mask_key: str


class HeadOptions(TypedDict, total=False):
    """The options that concern actions. `Options` explains each."""

    select: str | Sequence[str] | Mapping[Any, str | Sequence[str]]
    for_each: str | Mapping[Any, str]
    chain: bool | str | Sequence[Any] | Mapping[Any, bool | Sequence[Any]]
    mask_order: str | None


class TeamOptions(TypedDict, total=False):
    """The options for critics and teams. `Options` explains each."""

    critic_only: Sequence[str]
    critic: Literal["state", "team"] | None
    team_reward: float
    agent_id: bool


class ModelOptions(EncoderOptions, HeadOptions, TeamOptions, total=False):
    """What `configure` takes as keywords."""

    layer_norm: bool


#: The options that say how spaces are read, and so hold for a model of the user's own too.
SPACE_OPTIONS = (
    "ignore",
    "tables",
    "select",
    "for_each",
    "chain",
    "action_mask_key",
    "mask_order",
    "history",
    "standardize",
    "team_reward",
)


@dataclass(frozen=True)
class Options:
    """`ModelOptions`, checked and with their defaults.

    Attributes:
        width: How many features the encoder computes for each entity. The default settings raise
            it to 64 where the observation has lists.
        standardize: Whether numbers are standardised by running statistics, and values are learned
            in units of the returns' spread.
        position: Whether the model may learn from a row's place in its list. The first 8 places
            each have a code, and every row has its share of the length. They start out ignored.
        boards: Whether each image of 5 to 19 cells a side is read as the board of a game. The
            default settings turn it on for self-play on such images.
        history: How many of its latest observations an agent sees, up to 1,000.
        attention_layers: In how many layers the entities of all outermost lists attend to each
            other. Lists within those entities are pooled.
        attention_heads: The number of heads in each layer of attention. It must divide `width`.
        relative: Maps a field to the origin from which it is measured: another field, as in
            `{"others.location": "me"}`, or row 0 of its own list, as in `{"location": 0}`.
        ignore: A list of the fields to leave out, such as `["players.name"]`.
        tables: Padded arrays to read as lists. A 2-D array's name maps to `{"presence_column": 0}`.
            For parallel arrays, a new name maps to `{"fields": ["x", "hp"], "mask": "alive"}`.
        select: Reads a `Discrete` action as a `Select` from the named list or lists. For a nested
            action, it maps each part's dotted name to that value.
        for_each: Reads a `Sequence` or a padded action as a `ForEach` over the named list. For a
            nested action, it maps each part's dotted name to that value.
        chain: Reads a `Dict`, `Tuple` or `MultiDiscrete` action as a `Chain`. True keeps the
            space's own order, and a list of the parts gives another. For a nested action, it maps
            each part's dotted name to that value.
        encoders: Maps a field to the class of an encoder of your own.
        forms: Keeps fields encoded as they were in old weights. `init_from` sets it for you. It
            maps a field, named as `init_from` prints it, to the least width of its embedding, or
            for an inner list of categories to `counted` or `pooled`. If any lists are `attending`,
            the others take no part in attention. Names that the space lacks have no effect.
        action_mask_key: The field of the observation, or the key of the `info`, that masks actions.
        mask_order: The order of a flat mask over a `Dict` action whose keys are not sorted:
            `declared` or `sorted`.
        critic_only: A list of the fields that the critic sees and the policy never does.
        critic: With `state`, the critic also sees the environment's state. With `team`, it also
            sees the latest observation of each living teammate.
        team_reward: The share, from 0 to 1, of each agent's reward that is replaced by the mean
            reward of its team.
        layer_norm: Gives a ModelV2 the layer norms that `fcnet_use_layernorm` gives an RLModule.
            `init_from` sets it for you.
        agent_id: Whether the policy sees which of the `possible_agents` it acts for.
    """

    width: Positive = 32
    standardize: Annotated[bool, Field(description="true or false")] = True
    position: Annotated[bool, Field(description="true or false")] = True
    boards: Annotated[bool, Field(description="true or false")] = False
    history: Annotated[
        int, Field(ge=1, le=MAX_HISTORY, description=f"an integer from 1 to {MAX_HISTORY}")
    ] = 1
    attention_layers: Annotated[int, Field(ge=0, description="an integer from 0")] = 0
    attention_heads: Positive = 2
    relative: Annotated[Mapping[Any, str | int], _BY_FIELD] = field(default_factory=dict)
    ignore: Annotated[list[Any] | tuple[Any, ...], Field(description="a list of fields")] = ()
    tables: Annotated[Mapping[Any, Mapping[str, Any]], _BY_FIELD] = field(default_factory=dict)
    select: Annotated[
        str | list[str] | Mapping[Any, Any],
        Field(description="a list's name, several such, or a mapping to either"),
    ] = field(default_factory=dict)
    for_each: Annotated[
        str | Mapping[Any, Any], Field(description="a list's name, or a mapping to such")
    ] = field(default_factory=dict)
    chain: Annotated[
        bool | str | list[Any] | tuple[Any, ...] | Mapping[Any, Any],
        Field(description="true, a part's name, the parts in order, or a mapping to such"),
    ] = False
    encoders: Annotated[Mapping[Any, Callable[..., Any]], _BY_FIELD] = field(default_factory=dict)
    forms: Annotated[
        Mapping[str, Literal["attending", "counted", "pooled"] | int],
        Field(description="a mapping from fields, as docs/warm-start.md shows"),
    ] = field(default_factory=dict)
    action_mask_key: Text = "action_mask"
    mask_order: Annotated[
        Literal["declared", "sorted"] | None, Field(description="declared or sorted")
    ] = None
    critic_only: Annotated[list[Any] | tuple[Any, ...], Field(description="a list of fields")] = ()
    critic: Annotated[Literal["state", "team"] | None, Field(description="state or team")] = None
    team_reward: Annotated[float, Field(ge=0, le=1, description="a share from 0 to 1")] = 0.0
    layer_norm: Annotated[bool, Field(description="true or false")] = False
    agent_id: Annotated[bool, Field(description="true or false")] = False

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Options":
        validate(cls, options, "The entity model has no option", "The option {!r}".format)
        parsed = cls(**options)
        if parsed.attention_layers and parsed.width % parsed.attention_heads:
            raise SettingError(
                f"The option 'attention_heads' must be a divisor of width={parsed.width}, not "
                f"{parsed.attention_heads}."
            )
        return parsed

    def layout(self, space: Any) -> Layout:
        """Of what the policy sees."""
        if isinstance(space, Node):
            return Layout(space)
        own = self.for_policy()
        return Layout(describe(space, own.unpacked, own.tables, critic_only=self.critic_only))

    def for_policy(self) -> "Options":
        """Without what concerns the fields of `critic_only`."""
        hidden = tuple(f"{field_name(name)}." for name in self.critic_only)

        def is_seen(name: Any) -> bool:
            return not f"{field_name(name)}.".startswith(hidden)

        mappings: dict[str, Any] = {
            option: {name: own for name, own in getattr(self, option).items() if is_seen(name)}
            for option in ("relative", "tables", "encoders")
        }
        return replace(self, ignore=list(filter(is_seen, self.ignore)), **mappings)

    def surroundings(self, space: Any) -> dict[str, Any]:
        """As plain data, what the critic and the agents' ids add to the observations of `space`."""
        known = surroundings_of(space)
        if (self.critic == "state" and not known.state) or (self.agent_id and not known.agents):
            raise SettingError(
                "The options critic='state' and 'agent_id' need rllib_ext.configure, "
                "and must be the same for all policies."
            )
        whole = (
            Layout(space, ignore=self.unpacked, tables=self.tables) if self.critic_only else None
        )
        return {
            "whole": whole and whole.schema(),
            "state": known.state if self.critic == "state" else None,
            "agents": list(known.agents) * self.agent_id,
        }

    def critic_layout(self, layout: Layout, surroundings: Mapping[str, Any]) -> CriticLayout | None:
        if not (self.critic or self.critic_only):
            return None
        whole, state = (surroundings.get(key) for key in ("whole", "state"))
        return CriticLayout(
            layout,
            Layout.from_schema(whole) if whole else layout,
            Layout.from_schema(state) if state else None,
            self.critic == "team",
        )

    @property
    def unpacked(self) -> list[Any]:
        """The ignored fields, but for those that others are measured from."""
        origins = {field_name(own) for own in self.relative.values() if isinstance(own, str)}
        return [name for name in self.ignore if field_name(name) not in origins]

    def unseen_origins(self, layout: Layout) -> list[Path]:
        """The fields that are ignored, and yet packed as the origins of others."""
        names = [name for name in self.ignore if name not in self.unpacked]
        return [layout.find(name, Numbers, "The option 'relative'")[0] for name in names]

    def actions(self, space: Any, layout: Layout) -> ActionLayout:
        rereads = {"for_each": self.for_each, "chain": self.chain, "select": self.select}
        return ActionLayout(space, rereads, mask_in(layout, self.action_mask_key))

    def choices(self, layout: Layout, actions: ActionLayout) -> Choices:
        return choices_for(layout, actions, self.action_mask_key, self.mask_order)


#: The key of the entity model's options in an RLModule's `model_config`.
OPTIONS_KEY = "entity"
#: The key, beside the options in a model's config, of what rllib_ext keeps there itself.
STORED = "rllib_ext"


def stamp(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checked options, with all that another process or a later release needs to read them."""
    read_options(options)
    stored = {"format_version": FORMAT_VERSION, "conversions": dict(conversions)}
    return {**options, STORED: stored | dict(options.get(STORED, {}))}


def require_format_version(version: int) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise FormatError(
            f"The checkpoint has format version {version}, and this release of rllib_ext reads "
            f"up to version {FORMAT_VERSION}. Upgrade rllib_ext."
        )


def format_version(config: Mapping[str, Any]) -> int:
    """Of the release that first made this model's config. Its weights keep that meaning."""
    return int(config.get(STORED, {}).get("format_version", FORMAT_VERSION))


def read_options(config: Mapping[str, Any]) -> Options:
    """The options in a model's config. Spaces that were registered where it was made come along."""
    require_format_version(format_version(config))
    if format_version(config) == 1:
        config = {"mask_order": "sorted", "standardize": False, **config}
    for name, conversion in config.get(STORED, {}).get("conversions", {}).items():
        conversions.setdefault(name, Conversion(*conversion))
    return Options.parse({name: value for name, value in config.items() if name != STORED})


def with_spaces(config: Mapping[str, Any], observations: Any, actions: Any) -> dict[str, Any]:
    """`config` with schemas of both spaces, which RLlib's own serialisation would damage."""
    config = stamp(config)
    options = read_options(config)
    layout = options.layout(observations)
    config[STORED]["observations"] = layout.schema()
    if options.critic or options.critic_only or options.agent_id:
        if earlier := config[STORED].get("surroundings"):  # The weights were made for those.
            known = Surroundings(earlier["state"], tuple(earlier["agents"]))
            observations = with_surroundings(observations, known)
        config[STORED]["surroundings"] = options.surroundings(observations)
    config[STORED]["actions"] = to_schema(options.actions(actions, layout).root)
    return config


def stored_layouts(config: Mapping[str, Any]) -> tuple[Layout, ActionLayout]:
    stored = config[STORED]
    actions = ActionLayout(from_schema(stored["actions"]))
    actions.scales_open_boxes = format_version(config) > 1
    return Layout.from_schema(stored["observations"]), actions
