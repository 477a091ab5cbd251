"""Self-play against a pool of frozen snapshots and heuristics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Annotated, Any
from zlib import crc32

from pydantic import Field

from rllib_ext.errors import SettingError
from rllib_ext.rollout.records import Score
from rllib_ext.validation import Positive, validate_section

from .stacks import stack_of

MAIN = "main"
_FIRST_ELO, _ELO_STEP = 1000.0, 4.0
#: The weight of each new game in a win rate.
_RECENCY = 0.005


@dataclass
class Matchmaker:
    """A `policy_mapping_fn`: MAIN takes one side, and one opponent all others."""

    sides: list[str]
    opponents: list[str]

    def __call__(self, agent_id: Any, episode: Any = None, **kwargs: Any) -> str:
        side = next(
            (n for n, pattern in enumerate(self.sides) if fnmatchcase(str(agent_id), pattern)), None
        )
        if side is None:
            raise SettingError(f"No pattern in self_play.sides matches the agent {agent_id!r}.")
        number = crc32(
            str(getattr(episode, "id_", None) or getattr(episode, "episode_id", 0)).encode()
        )
        opponent, own_side = divmod(number, len(self.sides))
        return MAIN if side == own_side else self.opponents[opponent % len(self.opponents)]


@dataclass
class League:
    """Snapshots are untrained policies, which checkpoints hold; `standings` is the rest."""

    sides: Annotated[
        list[Any], Field(min_length=2, description="a list of patterns, one for each side")
    ]
    heuristics: list[str]
    snapshots: Positive = 4
    #: Iterations between snapshots. Each replaces the oldest.
    every: Positive = 5
    standings: dict[str, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any], heuristics: list[str]) -> "League":
        given = {"sides": None, **given}
        validate_section(cls, given, "self_play")
        return cls(**{**given, "sides": list(map(str, given["sides"]))}, heuristics=heuristics)

    @property
    def snapshot_ids(self) -> list[str]:
        return [f"snapshot_{index}" for index in range(self.snapshots)]

    def set_policies(self, config: Any) -> None:
        opponents = [*self.snapshot_ids, *self.heuristics]
        config.multi_agent(
            policies={MAIN, *opponents},
            policy_mapping_fn=Matchmaker(self.sides, opponents),
            policies_to_train=[MAIN],
        )

    def after_iteration(
        self, algo: Any, games: Iterable[Mapping[str, Score]]
    ) -> dict[str, dict[str, float]]:
        """Rate the `games` since the last call, and take a snapshot if one is due."""
        for scores in games:
            for opponent in scores.keys() - {MAIN} if MAIN in scores else ():
                self._rate(opponent, scores[MAIN].mean - scores[opponent].mean)
        if algo.iteration % self.every == 0:
            oldest = self.snapshot_ids[(algo.iteration // self.every - 1) % self.snapshots]
            stack = stack_of(algo.config)
            stack.set_weights(algo, oldest, stack.learned_weights(algo, MAIN))
            self.standings[oldest] = _newcomer(self.standings.get(MAIN, {}).get("elo", _FIRST_ELO))
        return {name: dict(standing) for name, standing in sorted(self.standings.items())}

    def _rate(self, opponent: str, lead: float) -> None:
        main = self.standings.setdefault(MAIN, {"elo": _FIRST_ELO})
        other = self.standings.setdefault(opponent, _newcomer(_FIRST_ELO))
        expected = 1 / (1 + 10 ** ((other["elo"] - main["elo"]) / 400))
        change = _ELO_STEP * ((lead > 0) + (lead == 0) / 2 - expected)
        main["elo"] += change
        other["elo"] -= change
        other["games"] += 1
        for key, happened in (("main_win_rate", lead > 0), ("main_loss_rate", lead < 0)):
            other[key] += max(1 / other["games"], _RECENCY) * (happened - other[key])


def _newcomer(elo: float) -> dict[str, float]:
    return {"elo": elo, "games": 0, "main_win_rate": 0.0, "main_loss_rate": 0.0}
