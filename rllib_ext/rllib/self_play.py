"""Self-play against a pool of frozen snapshots and heuristics."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any
from zlib import crc32

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.rollout.records import Score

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

    sides: list[str]
    heuristics: list[str]
    snapshots: int = 4
    #: Iterations between snapshots. Each replaces the oldest.
    every: int = 5
    standings: dict[str, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def parse(cls, given: Mapping[str, Any], heuristics: list[str]) -> "League":
        known = [own.name for own in fields(cls) if own.name not in ("heuristics", "standings")]
        for key in given.keys() - known:
            raise SettingError(f"self_play has no key {key!r}. {suggestion(key, known)}")
        if not isinstance(given.get("sides"), list) or len(given["sides"]) < 2:
            raise SettingError("self_play.sides must list a pattern of agent ids for each side.")
        league = cls(**{**given, "sides": list(map(str, given["sides"]))}, heuristics=heuristics)
        if not all(type(n) is int and n > 0 for n in (league.snapshots, league.every)):
            raise SettingError("self_play.snapshots and self_play.every must be positive integers.")
        return league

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
            _copy_weights(algo, oldest)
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


def _copy_weights(algo: Any, target: str) -> None:
    if algo.config.enable_env_runner_and_connector_v2:
        weights = algo.learner_group.get_weights([MAIN])[MAIN]
        algo.learner_group.set_weights({target: weights})
    else:
        weights = algo.get_policy(MAIN).get_weights()

    def load(runner: Any) -> None:
        if hasattr(runner, "policy_map"):
            runner.policy_map[target].set_weights(weights)
        else:
            runner.module[target].set_state(weights)

    for group in filter(None, (algo.env_runner_group, algo.eval_env_runner_group)):
        group.foreach_env_runner(load)
