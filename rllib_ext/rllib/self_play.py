"""Who plays whom in self-play."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from rllib_ext.errors import SettingError

MAIN = "main"


def side_of(agent_id: Any, sides: Sequence[str]) -> int:
    for number, pattern in enumerate(sides):
        if fnmatchcase(str(agent_id), pattern):
            return number
    raise SettingError(f"No pattern of the sides {list(sides)} matches the agent {agent_id!r}.")


@dataclass
class Matchmaker:
    """A `policy_mapping_fn`. In each episode, a learner takes one side and opponents the others."""

    sides: list[str]
    opponents: list[str]
    #: One for each side, whose other policies' names begin with its own. By default, MAIN for all.
    learners: list[str] | None = None
    #: How often each opponent is drawn. One that is not named has 1.
    weights: Mapping[str, float] | None = None

    def __call__(self, agent_id: Any, episode: Any = None, **kwargs: Any) -> str:
        side = side_of(agent_id, self.sides)
        rng = random.Random(getattr(episode, "id_", None) or getattr(episode, "episode_id", 0))
        if side == rng.randrange(len(self.sides)):
            return self.learner(side)
        pool = self.pool(side)
        return rng.choices(pool, [(self.weights or {}).get(name, 1.0) for name in pool])[0]

    def learner(self, side: int) -> str:
        return self.learners[side] if self.learners else MAIN

    def pool(self, side: int) -> list[str]:
        if not self.learners:
            return self.opponents
        own = self.learners[side]
        return [name for name in self.opponents if name == own or name.startswith(f"{own}_")]

    def candidates(self, agent_id: Any) -> list[str]:
        side = side_of(agent_id, self.sides)
        return [self.learner(side), *self.pool(side)]
