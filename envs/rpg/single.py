"""The RPG for one hero."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rllib_ext.errors import SettingError

from . import senses
from .picture import draw
from .rules import MOVES, Games

METADATA = {"render_modes": ["rgb_array"], "render_fps": 8}
_FIRST = np.zeros(1, np.int64)


def render_mode_of(config: Mapping[str, Any] | None, render_mode: str | None, *others: str) -> Any:
    """`config` is RLlib's `env_config`, in which the RPG knows only these keys."""
    for key in (config or {}).keys() - {"render_mode", *others}:
        raise SettingError(f"The RPG has no setting {key!r}.")
    return (config or {}).get("render_mode", render_mode)


def checked_moves(actions: Any) -> np.ndarray:
    moves = np.asarray(actions)
    if moves.dtype.kind not in "iu" or moves.min() < 0 or moves.max() >= len(MOVES):
        raise ValueError(f"An action of the RPG is an integer below {len(MOVES)}, not {actions}.")
    return moves


class RPG(gym.Env[Any, Any]):
    """Hunt the monsters that are worth it, and keep clear of the rest."""

    metadata = METADATA

    def __init__(
        self, config: Mapping[str, Any] | None = None, render_mode: str | None = None
    ) -> None:
        self.render_mode = render_mode_of(config, render_mode)
        self.observation_space, self.action_space = (
            senses.observation_space(),
            senses.action_space(),
        )
        self.games = Games(1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.games.deal_quests(_FIRST, self.np_random)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rewards, terminated, truncated = self.games.play_quests(checked_moves(action))
        return self._observe(), rewards.item(), terminated.item(), truncated.item(), {}

    def render(self) -> Any:
        return draw(self.games, 0, hero=0) if self.render_mode else None

    def _observe(self) -> Any:
        return senses.as_lists(senses.look(self.games, _FIRST, _FIRST))[0]
