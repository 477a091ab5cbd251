"""The settings that were chosen for a config, as opposed to those that its user gave.

A setting is named by the config's attribute, or by that and a key, as in `model.fcnet_hiddens`.
"""

from typing import Any

#: The attribute of a config that holds the "values", and the "probe" that they were chosen for.
CHOSEN = "_rllib_ext_chosen"
MISSING = object()


def choices_of(config: Any) -> dict[str, Any]:
    return getattr(config, CHOSEN, {})


def is_default(config: Any, name: str) -> bool:
    """Whether the setting still has the value that was chosen for it."""
    values = choices_of(config).get("values", {})
    return name in values and bool(values[name] == read(vars(config), name))


def follow_changes(config: Any) -> None:
    """Fit the chosen settings of a config from `default_config` to what its user has changed."""
    if (follow := choices_of(config).get("follow")) and not config._is_frozen:
        follow(config)


def read(attributes: dict[str, Any], name: str) -> Any:
    attribute, _, key = name.partition(".")
    value = attributes.get(attribute, MISSING)
    if not key:
        return value
    return value.get(key, MISSING) if isinstance(value, dict) else getattr(value, key, MISSING)


def write(config: Any, name: str, value: Any) -> None:
    """`MISSING` removes a key."""
    attribute, _, key = name.partition(".")
    if key:
        keys = {**getattr(config, attribute), key: value}
        value = {own: item for own, item in keys.items() if item is not MISSING}
    setattr(config, attribute, value)
