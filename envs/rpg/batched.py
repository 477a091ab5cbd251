"""Many copies of the one-hero RPG, stepped at once."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rllib_ext.ragged import Columns

from . import senses
from .picture import draw
from .rules import Games
from .single import METADATA, checked_moves, render_mode_of


class BatchedRPG(VectorEnv[Any, Any, Any]):
    """Its observations are `Columns`."""

    metadata = {**METADATA, "autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    _hero: int | None = 0

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        num_envs: int = 1,
        render_mode: str | None = None,
    ) -> None:
        self.render_mode = render_mode_of(config, render_mode, "num_envs")
        self.num_envs = (config or {}).get("num_envs", num_envs)
        self.single_observation_space, self.single_action_space = self._spaces()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.games = Games(self.num_envs)
        self._all = np.arange(self.num_envs)
        self._over = np.zeros(self.num_envs, bool)

    def _spaces(self) -> tuple[Any, Any]:
        return senses.observation_space(), senses.action_space()

    def _deal(self, games: np.ndarray) -> None:
        self.games.deal_quests(games, self.np_random)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Columns, dict[str, Any]]:
        super().reset(seed=seed)
        self._deal(self._all)
        self._over[:] = False
        return self._observe(), {}

    def step(self, actions: Any) -> tuple[Columns, Any, Any, Any, dict[str, Any]]:
        rewards, terminated, truncated = self.games.play_quests(checked_moves(actions))
        if (over := self._over).any():
            self._deal(np.flatnonzero(over))
            rewards[over], terminated[over], truncated[over] = 0.0, False, False
        self._over = terminated | truncated
        return self._observe(), rewards, terminated, truncated, {}

    def render(self) -> Any:
        pictures = (draw(self.games, game, self._hero) for game in self._all)
        return tuple(pictures) if self.render_mode else None

    def _observe(self) -> Columns:
        return senses.look(self.games, self._all, np.zeros_like(self._all))
