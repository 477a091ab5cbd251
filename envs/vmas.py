"""The scenarios of VMAS, which simulates all copies in torch."""

import warnings
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
import torch
import tree

from rllib_ext.errors import SettingError, suggestion

from .agents_vector import AgentsVectorEnv, Turn
from .foreign_spaces import gymnasium_space

#: Its scenarios have no time limit of their own. This is that of its authors' benchmarks.
_MAX_STEPS = 100


class VmasEnv(AgentsVectorEnv):
    def __init__(self, scenario: str, config: Mapping[str, Any], num_envs: int) -> None:
        """`config` holds keywords of `vmas.make_env`, and the scenario's own."""
        vmas = import_module("vmas")
        known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
        if scenario not in known:
            raise SettingError(f"vmas has no scenario {scenario!r}. {suggestion(scenario, known)}")
        settings = {"max_steps": _MAX_STEPS, "clamp_actions": True, **config}
        self.render_mode = settings.pop("render_mode", None)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings(
                    "error", "Scenario kwargs"
                )  # It only warns of unknown keys.
                env = vmas.make_env(scenario, num_envs, terminated_truncated=True, **settings)
        except (UserWarning, TypeError) as error:
            raise SettingError(f"env_config does not fit vmas:{scenario}: {error}") from error
        self.env = env
        names = [agent.name for agent in env.agents]
        observations, actions = (
            dict(zip(names, map(gymnasium_space, own), strict=True))
            for own in (env.observation_space, env.action_space)
        )
        super().__init__(observations, actions, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Turn, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")
        if mask is None or mask.all():
            return self._turn(self.env.reset(seed=seed)), {}
        *others, last = mask.nonzero()[0].tolist()
        for index in others:  # It can reset only all copies, or one.
            self.env.reset_at(index, return_observations=False)
        return self._turn(self.env.reset_at(last)), {}

    def step(self, actions: list[Any]) -> tuple[Turn, np.ndarray, np.ndarray, np.ndarray, Any]:
        given = [torch.from_numpy(own.reshape(self.num_envs, -1)) for own in actions]
        observations, rewards, terminated, truncated, _ = self.env.step(given)
        paid, terminated, truncated = (
            own.numpy(force=True) for own in (torch.stack(rewards, 1), terminated, truncated)
        )
        return self._turn(observations), paid, terminated, truncated, {}

    def render(self) -> Any:
        return self.env.render(mode="rgb_array")

    def _turn(self, observations: list[Any]) -> Turn:
        arrays = tree.map_structure(lambda own: own.numpy(force=True), observations)
        return Turn(arrays, np.ones((self.num_envs, len(arrays)), bool))


def make(name: str, config: Mapping[str, Any], num_envs: int) -> VmasEnv:
    return VmasEnv(name.removeprefix("vmas:"), config, num_envs)
