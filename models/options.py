"""The options of the entity model, and the spaces that it was built for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from rllib_ext.errors import FormatError, SettingError, suggestion
from rllib_ext.ragged import ActionLayout, Choices, Layout
from rllib_ext.ragged.custom import Conversion, conversions
from rllib_ext.ragged.masks import ORDERS
from rllib_ext.ragged.schema import from_schema, to_schema

#: Of checkpoints. It covers the options, the names and meaning of weights, and pickled class names.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Options:
    """What `configure` takes as keywords. `docs/models.md` explains each."""

    width: int = 32
    position: bool = True
    attention_layers: int = 0
    attention_heads: int = 2
    relative: Mapping[str, str | int] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    select: str | Mapping[str, str] = field(default_factory=dict)
    encoders: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    action_mask_key: str = "action_mask"
    mask_order: str | None = None

    def __post_init__(self) -> None:
        for name, least in (("width", 1), ("attention_layers", 0), ("attention_heads", 1)):
            value = getattr(self, name)
            self._require(name, type(value) is int and value >= least, f"an integer from {least}")
        self._require("position", isinstance(self.position, bool), "true or false")
        self._require("mask_order", self.mask_order in (None, *ORDERS), " or ".join(ORDERS))
        self._require("ignore", isinstance(self.ignore, list | tuple), "a list of fields")
        for name, kind in (("relative", str | int), ("tables", Mapping), ("encoders", Callable)):
            value = getattr(self, name)
            fits = isinstance(value, Mapping) and all(isinstance(v, kind) for v in value.values())  # type: ignore[arg-type]
            self._require(name, fits, "a mapping from fields, as docs/models.md shows")
        self._require(
            "select", isinstance(self.select, str | Mapping), "a list's name, or a mapping to such"
        )
        if self.attention_layers:
            divides = self.width % self.attention_heads == 0
            self._require("attention_heads", divides, f"a divisor of width={self.width}")

    def _require(self, name: str, fits: bool, wanted: str) -> None:
        if not fits:
            raise SettingError(
                f"The option {name!r} must be {wanted}, not {getattr(self, name)!r}."
            )

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Options":
        known = [option.name for option in fields(cls)]
        for name in options.keys() - known:
            raise SettingError(
                f"The entity model has no option {name!r}. {suggestion(name, known)}"
            )
        return cls(**options)

    def layout(self, space: Any) -> Layout:
        return Layout(space, ignore=self.ignore, tables=self.tables)

    def actions(self, space: Any) -> ActionLayout:
        return ActionLayout(
            space, {"": self.select} if isinstance(self.select, str) else self.select
        )

    def choices(self, layout: Layout, actions: ActionLayout) -> Choices:
        return Choices(layout, actions, self.action_mask_key, self.mask_order)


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
        config = {"mask_order": "sorted", **config}
    for name, conversion in config.get(STORED, {}).get("conversions", {}).items():
        conversions.setdefault(name, Conversion(*conversion))
    return Options.parse({name: value for name, value in config.items() if name != STORED})


def with_spaces(config: Mapping[str, Any], observations: Any, actions: Any) -> dict[str, Any]:
    """`config` with schemas of both spaces, which RLlib's own serialisation would damage."""
    config = stamp(config)
    config[STORED]["observations"] = read_options(config).layout(observations).schema()
    config[STORED]["actions"] = to_schema(read_options(config).actions(actions).root)
    return config


def stored_layouts(config: Mapping[str, Any]) -> tuple[Layout, ActionLayout]:
    stored = config[STORED]
    actions = ActionLayout(from_schema(stored["actions"]))
    actions.scales_open_boxes = format_version(config) > 1
    return Layout.from_schema(stored["observations"]), actions
