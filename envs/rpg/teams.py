"""The RPG for two teams, in which every player is an agent."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from . import senses
from .picture import draw
from .rules import MAX_PLAYERS, MAX_TURNS, Games
from .single import METADATA, checked_moves, render_mode_of

TEAMS = ("blue", "red")
AGENTS = [f"{TEAMS[player % 2]}_{player // 2}" for player in range(MAX_PLAYERS)]
WINNING_BONUS = 5.0
#: How much of its own earnings a player keeps. The rest of its reward is its team's result.
_OWN_SHARE = 0.25


class TeamRPG(MultiAgentEnv):
    """The team with more health left wins, when the other has fallen or time is up.

    A player that falls stops acting, and learns the result at the end with the others. Each last
    info has the `outcome` for its agent: 1, 0.5 or 0.
    """

    metadata = METADATA

    def __init__(
        self, config: Mapping[str, Any] | None = None, render_mode: str | None = None
    ) -> None:
        self.render_mode = render_mode_of(config, render_mode)
        self.possible_agents, self.agents = list(AGENTS), list(AGENTS)
        self.observation_spaces = dict.fromkeys(AGENTS, senses.observation_space())
        self.action_spaces = dict.fromkeys(AGENTS, senses.action_space())
        super().__init__()
        self.games = Games(1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self.games.deal_battles(np.zeros(1, np.int64), self.np_random)
        self._dealt = np.flatnonzero(self.games.health[0])
        self.agents = [AGENTS[player] for player in self._dealt]
        return self._observe(self._dealt), {}

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        games, before = self.games, self._lead()
        earned = games.play(checked_moves([[actions.get(agent, 0) for agent in AGENTS]]))[0]
        lead, sides = self._lead(), 1 - 2 * games.team[0]
        rewards = _OWN_SHARE * earned + sides * (lead - before)
        over = games.turn[0] >= MAX_TURNS or not (games.team_health(0) * games.team_health(1)).any()
        infos = {}
        if over:
            results = sides * np.sign(round(lead, 9))
            rewards += WINNING_BONUS * results
            infos = {AGENTS[p]: {"outcome": float(results[p] + 1) / 2} for p in self._dealt}
        observations = self._observe(self._dealt if over else np.flatnonzero(games.health[0]))
        paid = dict(zip(self.agents, rewards[self._dealt].tolist(), strict=True))
        return observations, paid, {"__all__": bool(over)}, {"__all__": False}, infos

    def render(self) -> Any:
        return draw(self.games, 0) if self.render_mode else None

    def _lead(self) -> float:
        """Blue's health, less red's."""
        return float((self.games.health[0] * (1 - 2 * self.games.team[0])).sum())

    def _observe(self, players: np.ndarray) -> dict[str, Any]:
        seen = senses.as_lists(senses.look(self.games, np.zeros_like(players), players))
        return {AGENTS[player]: own for player, own in zip(players.tolist(), seen, strict=True)}


def team_of(agent_id: str, *args: Any, **kwargs: Any) -> str:
    """A `policy_mapping_fn` that gives "blue" or "red"."""
    return agent_id.partition("_")[0]
