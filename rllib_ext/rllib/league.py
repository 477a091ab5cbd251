"""Self-play against a pool of frozen snapshots and heuristics."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.rollout.records import Score
from rllib_ext.rollout.wins import leads
from rllib_ext.validation import Positive, Text, validate_section

from .matches import Player, match
from .playing import Lineup
from .self_play import MAIN, Matchmaker
from .stacks import stack_of
from .trained import Trained

_FIRST_ELO, _ELO_STEP = 1000.0, 4.0
#: The weight of each new game in a win rate.
_RECENCY = 0.005
#: Against that of all snapshots together. Both sides of such a game are learned from.
_LATEST_WEIGHT = 7.0
#: An opponent that is always beaten still has this weight, where the hardest has 1.
_LEAST_WEIGHT = 0.02
#: The games against each heuristic that is only evaluated against, and their share of the time.
_TRIAL_GAMES, _TRIAL_SHARE = 200, 0.1

Standings = dict[str, dict[str, float]]


@dataclass
class League:
    """The keys of `self_play`, and the `standings` of the pool.

    Snapshots are policies that are not trained, so checkpoints hold their weights.

    Attributes:
        sides: A list with a pattern of agent ids for each side, such as `[blue_*, red_*]`. If it
            maps names to patterns instead, each side has a learner of that name. It is required.
        snapshots: How many frozen copies of a learner the pool holds.
        every: The iterations between two snapshots. Each replaces the oldest.
        opponents: How opponents are drawn. With `latest`, the learner meets itself seven times as
            often as all snapshots together, or as each heuristic. `even` draws evenly from the
            pool alone, and `hardest` favours the members that the learner beats least. A mapping
            such as `{snapshots: 3, random: 1, main: 2}` gives weights, where `snapshots` stands
            for all of them together and `main` for the learner itself.
        evaluate_only: A list of heuristics that are never trained against. When snapshots are
            taken, the learner plays 200 games against each, for at most a tenth of the time.
        winner: A `module:function` that gets the last infos and the returns, both by agent. It
            gives the agent that has won, a list of agents, their prefix, or None for a draw.
    """

    sides: Annotated[
        list[Any] | dict[str, Any],
        Field(min_length=2, description="a pattern for each side, in a list or by name"),
    ]
    heuristics: list[str]
    snapshots: Positive = 4
    every: Positive = 5
    opponents: Annotated[
        Literal["latest", "even", "hardest"] | dict[str, Annotated[float, Field(ge=0)]],
        Field(description="latest, even, hardest, or a weight for each opponent"),
    ] = "latest"
    evaluate_only: Annotated[list[str], Field(description="a list of heuristics' names")] = field(
        default_factory=list
    )
    winner: Text = ""
    standings: Standings = field(default_factory=dict)
    _next_trial: float = 0.0

    @classmethod
    def parse(cls, given: Mapping[str, Any], heuristics: list[str]) -> "League":
        given = {"sides": None, **given}
        validate_section(cls, given, "self_play")
        league = cls(**given, heuristics=heuristics)
        league._check_names()
        return league

    def _check_names(self) -> None:
        weighed = self.opponents if isinstance(self.opponents, dict) else {}
        known = [*self.learners, "snapshots", *self.heuristics]
        for key, names, valid in (
            ("evaluate_only", self.evaluate_only, self.heuristics),
            ("opponents", weighed, [name for name in known if name not in self.evaluate_only]),
        ):
            for name in set(names) - set(valid):
                raise SettingError(
                    f"self_play.{key} cannot name {name!r}. {suggestion(name, valid)}"
                )
        matchmaker = self.matchmaker()
        pools = list(map(matchmaker.pool, range(len(self.sides))))
        for name in set(self.heuristics).difference(*pools):
            raise SettingError(
                f"The name of the heuristic {name!r} must begin with that of its side, as "
                f"{self.learners[0]}_{name} does."
            )
        if not all(any(self._weights().get(name, 1) for name in pool) for pool in pools):
            raise SettingError("self_play.opponents leaves a side with nobody to draw.")

    @property
    def learners(self) -> list[str]:
        return list(self.sides) if isinstance(self.sides, dict) else [MAIN]

    def snapshots_of(self, learner: str) -> list[str]:
        prefix = f"{learner}_" * isinstance(self.sides, dict)
        return [f"{prefix}snapshot_{index}" for index in range(self.snapshots)]

    def matchmaker(self) -> Matchmaker:
        patterns = self.sides.values() if isinstance(self.sides, dict) else self.sides
        snapshots = [name for learner in self.learners for name in self.snapshots_of(learner)]
        return Matchmaker(
            list(map(str, patterns)),
            [*snapshots, *self.heuristics, *self.learners],
            self.learners if isinstance(self.sides, dict) else None,
            self._weights(),
        )

    def _weights(self) -> dict[str, float]:
        # A learner meets another, but itself only if it is given a weight.
        weights = {} if isinstance(self.sides, dict) else {MAIN: 0.0}
        if self.opponents == "latest":
            weights |= dict.fromkeys(self.learners, _LATEST_WEIGHT * self.snapshots)
            weights |= dict.fromkeys(self.heuristics, float(self.snapshots))
        elif self.opponents == "hardest":
            for name, own in self.standings.items():
                if "games" in own:
                    success = own.get("main_success", 0.5)
                    weights[name] = max((1 - success) ** 2, _LEAST_WEIGHT)
        elif isinstance(self.opponents, dict):
            share = self.opponents.get("snapshots", self.snapshots) / self.snapshots
            weights |= {name: share for own in self.learners for name in self.snapshots_of(own)}
            weights |= self.opponents
        return weights | dict.fromkeys(self.evaluate_only, 0.0)

    def set_policies(self, config: Any) -> None:
        matchmaker = self.matchmaker()
        config.multi_agent(
            policies=set(matchmaker.opponents),
            policy_mapping_fn=matchmaker,
            policies_to_train=self.learners,
        )

    def after_iteration(self, algo: Any, games: Sequence[Mapping[str, Score]]) -> Standings:
        """Rate the `games` since the last call, and take snapshots if they are due."""
        for learner in self.learners:
            self._rate_games(learner, games)
        if algo.iteration % self.every == 0:
            stack, oldest = (
                stack_of(algo.config),
                (algo.iteration // self.every - 1) % self.snapshots,
            )
            for learner in self.learners:
                name, elo = self.snapshots_of(learner)[oldest], self._standing(learner)["elo"]
                stack.set_weights(algo, name, stack.learned_weights(algo, learner))
                self.standings[name] = {"elo": elo}
                self._opposing(name)
            self._try_heuristics(algo)
        if self.opponents == "hardest":
            algo.env_runner_group.foreach_env_runner(partial(_set_weights, self._weights()))
        return {name: dict(standing) for name, standing in sorted(self.standings.items())}

    def _standing(self, name: str) -> dict[str, float]:
        return self.standings.setdefault(name, {"elo": _FIRST_ELO})

    def _opposing(self, name: str) -> dict[str, float]:
        self._standing(name).setdefault("games", 0)
        return self.standings[name]

    def _rate_games(self, learner: str, games: Sequence[Mapping[str, Score]]) -> None:
        met = [
            (game, name) for game in games if learner in game for name in game if name != learner
        ]
        found = leads([(game[learner], game[name]) for game, name in met])
        usual = sum(game[learner].mean for game, _ in met) / max(len(met), 1)
        for index, (game, name) in enumerate(met):
            own, other = self._standing(learner), self._opposing(name)
            other["games"] += 1
            # Where nobody wins, an opponent is hard if the learner earns less than usual.
            lead = game[learner].mean - usual if found is None else found[index]
            figures = {"main_success": (lead > 0) + (lead == 0) / 2}
            if found is not None:
                expected = 1 / (1 + 10 ** ((other["elo"] - own["elo"]) / 400))
                own["elo"] += (change := _ELO_STEP * (figures["main_success"] - expected))
                other["elo"] -= change
                figures |= {"main_win_rate": lead > 0, "main_loss_rate": lead < 0}
            for key, value in figures.items():
                known = other.get(key, float(value))
                other[key] = known + max(1 / other["games"], _RECENCY) * (value - known)

    def _try_heuristics(self, algo: Any) -> None:
        if not self.evaluate_only or (started := time.monotonic()) < self._next_trial:
            return
        trained = Trained(algo)
        lineup = Lineup(algo.config, trained)
        for name in self.evaluate_only:
            players = Player.of_lineup(lineup), Player.of_pool(name, lineup)
            own = match(lineup, *players, _TRIAL_GAMES, algo.iteration)["policies"][players[0].name]
            figures = {f"main_{key}": own[key] for key in ("win_rate", "loss_rate") if key in own}
            self.standings[name] = {"games": own["episodes"], "main_return": own["return_mean"]}
            self.standings[name] |= figures
        self._next_trial = started + (time.monotonic() - started) / _TRIAL_SHARE


def _set_weights(weights: Mapping[str, float], runner: Any) -> None:
    for holder in (runner, runner.config):
        if isinstance(mapping := getattr(holder, "policy_mapping_fn", None), Matchmaker):
            mapping.weights = weights
