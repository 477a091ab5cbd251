"""An action that picks an entity."""

from collections.abc import Sequence
from typing import Any

from gymnasium.spaces import Discrete

from .node import MAX_LIST_LENGTH
from .paths import field_name


class Select(Discrete):  # type: ignore[type-arg]
    """An action that picks an entity, by its index. It is 0 where there is none.

    Args:
        path: The list, as dotted keys such as "world.enemies". "" is the whole observation. With
            several, such as `["foes", "allies"]`, the index counts through one after the other.
        n: How many of the first entities can be picked. By default, all. Masks, DQN and RLlib's
            own sampler need it. Weights do not depend on its value.
        seed: As for `Discrete`, which it is to other tools.

    Example:
        >>> 2 in Select("foes"), 2 in Select("foes", n=2)
        (True, False)
    """

    def __init__(self, path: str | Sequence[str], n: int | None = None, seed: Any = None) -> None:
        super().__init__(MAX_LIST_LENGTH if n is None else n, seed=seed)
        self.path = list_names(path)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and getattr(other, "path", self.path) == self.path

    def __repr__(self) -> str:
        return f"Select({self.path!r}" + f", {self.n}" * int(self.n != MAX_LIST_LENGTH) + ")"


def list_names(path: Any) -> str | tuple[str, ...]:
    """The dotted name of one list, or those of several."""
    names = tuple(map(field_name, path if isinstance(path, list | tuple) else [path]))
    return names if len(names) > 1 else "".join(names)
