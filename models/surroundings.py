"""What a model must know of its environment beyond its own spaces.

RLlib hands a model only those, so the rest travels on a copy of the observation space.
"""

from copy import copy
from typing import Any, NamedTuple

_ATTRIBUTE = "_rllib_ext_context"


class Surroundings(NamedTuple):
    #: The schema of the environment's state, where a critic reads it.
    state: dict[str, Any] | None = None
    #: The ids of all possible agents, as text, where a policy sees its own.
    agents: tuple[str, ...] = ()


def with_surroundings(space: Any, known: Surroundings) -> Any:
    if any(known):
        space = copy(space)
        setattr(space, _ATTRIBUTE, tuple(known))
    return space


def surroundings_of(space: Any) -> Surroundings:
    return Surroundings(*getattr(space, _ATTRIBUTE, ()))
