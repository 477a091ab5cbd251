"""An action for each entity, and actions whose parts depend on each other."""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Dict, Sequence

from .node import is_list
from .paths import FieldName, field_name


class ForEach(Sequence):
    """A list with one action for each row of a list in the observation.

    Args:
        path: That list, as dotted keys such as "world.units". "" is the whole observation.
        space: The action of one row. A row's own field `action_mask` masks it.
        seed: As for `Sequence`, which it is to other tools.

    Example:
        >>> from gymnasium.spaces import Discrete
        >>> [0, 4, 2] in ForEach("units", Discrete(5))
        True
    """

    def __init__(self, path: FieldName, space: Space[Any], seed: Any = None) -> None:
        super().__init__(space, seed=seed)
        self.path = field_name(path)

    def contains(self, x: Any) -> bool:
        return is_list(x) and all(map(self.feature_space.contains, x))

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and getattr(other, "path", self.path) == self.path

    def __repr__(self) -> str:
        return f"ForEach({self.path!r}, {self.feature_space})"


class Chain(Dict):
    """A `Dict` action whose parts are chosen in the order written, each seeing the earlier ones.

    Args:
        parts: The parts as a mapping, for keys that cannot be keywords.
        **more: The parts by name.

    Example:
        >>> from rllib_ext import Select
        >>> list(Chain(job=Select("jobs"), host=Select("machines")))
        ['job', 'host']
    """

    def __init__(self, parts: Mapping[Any, Space[Any]] | None = None, /, **more: Space[Any]):
        super().__init__([*(parts or {}).items(), *more.items()])

    def __repr__(self) -> str:
        return f"Chain({', '.join(f'{key}={space}' for key, space in self.spaces.items())})"
