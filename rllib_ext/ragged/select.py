"""An action that picks an entity."""

from typing import Any

from gymnasium.spaces import Discrete

from .paths import FieldName, field_name


class Select(Discrete):  # type: ignore[type-arg]
    """An action that picks an entity. It is 0 where the list is empty.

    Args:
        path: The list, as dotted keys such as "world.enemies". "" is the whole observation.
        n: How many of the list's first entities can be picked. Weights do not depend on it.
        seed: As for `Discrete`, which it is to other tools.
    """

    def __init__(self, path: FieldName, n: int, seed: Any = None) -> None:
        super().__init__(n, seed=seed)
        self.path = field_name(path)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and getattr(other, "path", self.path) == self.path

    def __repr__(self) -> str:
        return f"Select({self.path!r}, {self.n})"
