"""Gymnasium vector environments, with no Python for each copy."""

from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

from rllib_ext.errors import InputError, ObservationError
from rllib_ext.ragged import Columns, RaggedBatch
from rllib_ext.ragged.columns import pack_columns, pack_stacked

from .groups import EnvSettings, require_step_result
from .infos import copied
from .records import EnvActions, PolicyID, StepResults, objects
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

    def reset(self, seed: int | None) -> list[StepResults]:
        self._begin_all(self._all)
        self._resetting = self._all[:0]
        observations, infos = self._reset_one(0, seed)
        return [self._first(self._all, self._pack_all(observations), infos)]

    def step(self, env_actions: Mapping[PolicyID, EnvActions]) -> tuple[list[StepResults], int]:
        actions = self._joined_actions(env_actions.get(POLICY_ID))
        self.calls += 1
        try:
            result = self.envs[0].step(actions)
        except Exception as error:
            self._replace(0, error)
            self._fail(self._all)
            return self.reset(None), 0
        require_step_result(result)
        observations, *flags, infos = result
        batch, outcomes = self._pack_all(observations), list(map(self._by_copy, flags))
        results, begun = [], self._resetting
        steps = self.num_envs - len(begun)
        if self.mode == AutoresetMode.SAME_STEP:
            begun = np.flatnonzero(np.logical_or(*outcomes[1:]))
            results += [self._finals(begun, outcomes, infos)] if len(begun) else []
        if len(begun):
            self._begin_all(begun)
            for values in outcomes:
                values[begun] = 0
        own_infos = self._infos(infos, self._all)
        stepped, done = self._step_results(self._all, batch, None, outcomes, own_infos, begun)
        results.append(stepped)
        if self.mode == AutoresetMode.NEXT_STEP:
            self._resetting = done
        elif len(done):
            self._begin_all(done)
            options = {"reset_mask": np.isin(self._all, done)}
            observations, infos = self.envs[0].reset(options=options)
            results.append(self._first(done, self._pack_all(observations).take(done), infos))
        return results, steps

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(self._sub_environments().call(name, *args, **kwargs))

    def set_attr(self, name: str, values: Any) -> None:
        self._sub_environments().set_attr(name, values)

    def _sub_environments(self) -> Any:
        env = self.envs[0].unwrapped
        if not hasattr(env, "set_attr"):
            raise InputError(f"A {type(env).__name__} has no separate copies. Use `env.envs[0]`.")
        return env

    def _by_copy(self, values: Any) -> np.ndarray:
        array = np.array(values)
        if array.shape[:1] != (self.num_envs,) or array.size != self.num_envs:
            raise InputError(
                f"step() must give a reward and two flags for each of its {self.num_envs} "
                f"environments, not an array of shape {array.shape}."
            )
        return array

    def _joined_actions(self, env_actions: EnvActions | None) -> Any:
        """A copy that is only resetting repeats its last action, which it ignores."""
        layout = self.samplers[POLICY_ID].actions
        if env_actions:
            arrays = layout.by_agent(env_actions.arrays)
            if len(env_actions.waiting.slots) == self.num_envs:
                self._last_actions = arrays
            else:
                for last, array in zip(self._last_actions, arrays, strict=True):
                    last[env_actions.waiting.slots] = array
        return layout.nest([array.copy() for array in self._last_actions], for_env=True)

    def _first(self, indices: np.ndarray, batch: RaggedBatch, infos: Any) -> StepResults:
        return self._reset_results(indices, batch, None, self._infos(infos, indices))

    def _finals(self, done: np.ndarray, outcomes: list[np.ndarray], infos: Any) -> StepResults:
        """Under SAME_STEP, a copy that is done has already moved on to its next episode."""
        if "final_obs" not in infos:
            raise InputError(
                "A vector environment that resets in the same step must give final_obs."
            )
        finals = infos["final_obs"]
        if isinstance(finals, np.ndarray) and finals.dtype == object:
            finals = self._pack(done, finals[done].tolist())
        else:
            finals = self._pack_all(finals).take(done)
        own_infos = self._infos(infos.get("final_info", {}), done)
        return self._step_results(done, finals, None, [r[done] for r in outcomes], own_infos)[0]

    def _pack_all(self, observations: Any) -> RaggedBatch:
        layout = self.samplers[POLICY_ID].layout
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

    def _infos(self, infos: Mapping[str, Any], indices: np.ndarray) -> np.ndarray | None:
        if not (infos.keys() - _FINAL_KEYS or self.observer.watches_steps):  # It may write to them.
            return None
        return objects(_split_infos(infos, indices))


def _split_infos(infos: Mapping[str, Any], indices: np.ndarray) -> list[dict[str, Any]]:
    """These copies' parts of a vector environment's info, where `_key` says which have `key`."""
    split: list[dict[str, Any]] = [{} for _ in range(len(indices))]
    for key, values in infos.items():
        if key in _FINAL_KEYS or (isinstance(key, str) and key[:1] == "_" and key[1:] in infos):
            continue
        owners, chosen = split, indices
        if f"_{key}" in infos:
            has_key = np.asarray(infos[f"_{key}"], bool)[indices]
            owners, chosen = list(compress(split, has_key.tolist())), indices[has_key]
        parts: Iterable[Any]
        if isinstance(values, Mapping):
            parts = _split_infos(values, chosen)
        elif isinstance(values, list | tuple):
            parts = map(copied, objects(values)[chosen])
        elif isinstance(values, np.ndarray) and values.dtype == object and values.ndim:
            parts = map(copied, values[chosen])
        else:
            parts = np.asarray(values)[chosen] if np.ndim(values) else [values] * len(chosen)
        for info, part in zip(owners, parts, strict=True):
            info[key] = part
    return split
