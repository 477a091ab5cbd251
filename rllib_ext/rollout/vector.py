"""Gymnasium vector environments, with no Python for each copy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from rllib_ext.errors import InputError, ObservationError
from rllib_ext.ragged import Columns, RaggedBatch
from rllib_ext.ragged.columns import pack_columns, pack_stacked

from .groups import EnvSettings, require_step_result
from .records import Arrivals, Orders, PolicyID, objects
from .single_agent import POLICY_ID, SingleAgentGroup

_FINAL_KEYS = ("final_obs", "_final_obs", "final_info", "_final_info")


class VectorGroup(SingleAgentGroup):
    """One `VectorEnv`, under any autoreset mode."""

    def __init__(self, env: Any, settings: EnvSettings) -> None:
        super().__init__([env], settings, env.num_envs)
        self.mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        #: Under NEXT_STEP, the copies whose next step only resets them.
        self._resetting = self._all[:0]
        self._last_actions: list[np.ndarray] = []

    def reset(self, seed: int | None) -> list[Arrivals]:
        self._begin_all(self._all)
        self._resetting = self._all[:0]
        observations, infos = self._reset_one(0, seed)
        return [self._first(self._all, self._pack_all(observations), infos)]

    def step(self, orders: Mapping[PolicyID, Orders]) -> tuple[list[Arrivals], int]:
        stepping = orders[POLICY_ID].waiting.slots if POLICY_ID in orders else self._all[:0]
        actions = self._joined_actions(orders.get(POLICY_ID))
        try:
            result = self.envs[0].step(actions)
        except Exception as error:
            self._replace(0, error)
            self._fail(self._all)
            return self.reset(None), 0
        require_step_result(result)
        observations, *flags, infos = result
        batch, arrivals = self._pack_all(observations), []
        if len(self._resetting):
            self._begin_all(self._resetting)
            arrivals.append(self._first(self._resetting, batch, infos))
            self._resetting = self._all[:0]
        if not len(stepping):
            return arrivals, 0
        flags = [np.asarray(values)[stepping] for values in flags]
        seen, own_infos = self._of(batch, stepping), self._infos(infos, stepping)
        if self.mode == AutoresetMode.SAME_STEP:
            seen = self._with_finals(
                seen, own_infos, np.flatnonzero(np.logical_or(*flags[1:])), infos
            )
        stepped, done = self._step_arrivals(stepping, seen, None, flags, own_infos)
        arrivals.append(stepped)
        if self.mode == AutoresetMode.NEXT_STEP:
            self._resetting = done
        elif len(done):
            self._begin_all(done)
            if self.mode == AutoresetMode.DISABLED:
                options = {"reset_mask": np.isin(self._all, done)}
                observations, infos = self.envs[0].reset(options=options)
                batch = self._pack_all(observations)
            arrivals.append(self._first(done, batch, infos))
        return arrivals, len(stepping)

    def _joined_actions(self, orders: Orders | None) -> Any:
        """A copy that is only resetting repeats its last action, which it ignores."""
        layout = self.lanes[POLICY_ID].actions
        if orders:
            arrays = orders.arrays
            if len(orders.waiting.slots) == self.num_envs:
                self._last_actions = arrays
            else:
                for last, array in zip(self._last_actions, arrays, strict=True):
                    last[orders.waiting.slots] = array
        return layout.nest([array.copy() for array in self._last_actions])

    def _first(self, indices: np.ndarray, batch: RaggedBatch, infos: Any) -> Arrivals:
        return self._first_arrivals(
            indices, self._of(batch, indices), None, self._infos(infos, indices)
        )

    def _of(self, batch: RaggedBatch, indices: np.ndarray) -> RaggedBatch:
        return batch if len(indices) == len(batch) else batch.take(indices)

    def _with_finals(
        self, batch: RaggedBatch, own_infos: np.ndarray, done: np.ndarray, infos: Any
    ) -> RaggedBatch:
        """Under SAME_STEP, a copy that is done has already moved on to its next episode."""
        if not len(done):
            return batch
        if "final_obs" not in infos:
            raise InputError(
                "A vector environment that resets in the same step must give final_obs."
            )
        finals = infos["final_obs"]
        if isinstance(finals, np.ndarray) and finals.dtype == object:
            finals = self._pack(done, finals[done].tolist())
        else:
            finals = self._pack_all(finals).take(done)
        own_infos[done] = self._infos(infos.get("final_info", {}), done)
        order = self._all.copy()
        order[done] = self.num_envs + np.arange(len(done))
        return RaggedBatch.concatenate([batch, finals]).take(order)

    def _pack_all(self, observations: Any) -> RaggedBatch:
        layout = self.lanes[POLICY_ID].layout
        if isinstance(observations, Columns):
            return pack_columns(layout, observations, self.num_envs, "environment {}".format)
        if batch := pack_stacked(layout, observations, self.num_envs):
            return batch
        try:  # One by one, to name the fault.
            each = list(iterate(self.envs[0].observation_space, observations))
        except (TypeError, ValueError, KeyError, IndexError) as error:
            raise ObservationError(
                f"obs: is no batch of the observation space: {error!r}"
            ) from None
        if len(each) != self.num_envs:
            raise ObservationError(
                f"obs: {len(each)} observations from {self.num_envs} environments"
            )
        return self._pack(self._all, each)

    def _infos(self, infos: Mapping[str, Any], indices: np.ndarray) -> np.ndarray:
        if not infos.keys() - _FINAL_KEYS:
            return np.full(len(indices), {}, object)
        return objects([_info_of(infos, index) for index in indices.tolist()])


def _info_of(infos: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One copy's part of a vector environment's info, where `_key` says which copies have `key`."""
    own = {}
    for key, values in infos.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos
        if is_mask or key in _FINAL_KEYS or (f"_{key}" in infos and not infos[f"_{key}"][index]):
            continue
        if isinstance(values, Mapping):
            own[key] = _info_of(values, index)
        else:
            own[key] = values[index] if np.ndim(values) else values
    return own
