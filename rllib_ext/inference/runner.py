"""Batched inference on raw observations."""

import os
import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from rllib_ext.actions.choices import NoChoiceError
from rllib_ext.actions.masks import ORDERS
from rllib_ext.deciders import Decider
from rllib_ext.errors import FormatError, InputError, ObservationError, SettingError, suggestion

from .exported import METADATA_KEY, ExportedPolicy
from .model import Inputs, Model, NotFinite
from .runtime import open_session
from .tensors import Apply, Batch, Generate
from .unity import UnityModel


class ModelRunner(Decider):
    """Runs an exported policy or a Unity ML-Agents model for many agents at once.

    Args:
        path: The ONNX file.
        device: "cpu", or "gpu", which needs `onnxruntime-gpu`.
        seed: Of the actions that are sampled.
        deterministic: Whether to always take the likeliest action.
        generators: By input name, functions that add to or replace those that fill the inputs.
        appliers: The same, for the functions that read the outputs.
        branches: The sizes of the discrete branches of an ML-Agents model of version 2.
        threads: How many onnxruntime may use.
        mask_marks: Whether a true value of an `action_mask` is "allowed" or, as in
            `mlagents_envs`, "forbidden".
        mask_order: As the option of `configure`, for masks that come beside observations.

    Example:
        >>> from rllib_ext import default_config, export
        >>> algo = default_config("CartPole-v1").build_algo()
        >>> with ModelRunner(export(algo, "policy.onnx")) as runner:
        ...     runner.act({"ann": [0.0, 0.1, 0.0, -0.1]})["ann"] in (0, 1)
        True
        >>> algo.stop()
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        device: str = "cpu",
        seed: int | None = None,
        deterministic: bool = False,
        *,
        generators: Mapping[str, Generate] | None = None,
        appliers: Mapping[str, Apply] | None = None,
        branches: Sequence[int] | None = None,
        threads: int = 1,
        mask_marks: Literal["allowed", "forbidden"] | None = None,
        mask_order: Literal["declared", "sorted"] | None = None,
    ) -> None:
        super().__init__()
        for name, value, valid in (
            ("mask_marks", mask_marks, ("allowed", "forbidden")),
            ("mask_order", mask_order, ORDERS),
        ):
            if value not in (None, *valid):
                raise SettingError(
                    f"{name} must be {' or '.join(map(repr, valid))}, not {value!r}."
                )
        self.device, self.deterministic = device, deterministic
        self._file = _identity(path)
        model = _model(
            open_session(path, device, threads, seed), deterministic, branches, mask_order
        )
        for given, known in ((generators, model.shapes), (appliers, model.outputs)):
            for name in (given or {}).keys() - set(known):
                raise SettingError(
                    f"The model has no such tensor as {name!r}. {suggestion(name, known)}"
                )
        model.generator |= generators or {}
        model.applier |= appliers or {}
        model.generator.require(model.shapes)
        self._model: Model | None = model
        self._request = model.request  # type: ignore[method-assign]
        if mask_marks == "forbidden":
            self._request = partial(_request_inverted, model)  # type: ignore[method-assign]
        elif isinstance(model, UnityModel):
            model.knows_polarity = mask_marks is not None
        self.generator, self.applier = model.generator, model.applier
        #: Seconds so far in `decide_batch`, by stage: gather, generate, model, apply, distribute.
        self.timings = model.timings
        self._rng = np.random.default_rng(seed)
        self._slots: dict[Hashable, int] = {}
        self._free_slots: list[int] = []
        #: The agents of the last decision and their slots, unless one has since been forgotten.
        self._last_ids: list[Hashable] = []
        self._last_slots = _NO_SLOTS

    def has_model(self, path: str | os.PathLike[str], device: str = "cpu") -> bool:
        """Whether this runner runs the file now at `path`, on `device`."""
        is_same = os.path.exists(path) and _identity(path) == self._file
        return is_same and device == self.device and self._model is not None

    def close(self) -> None:
        self._model = None
        self._requests, self._actions, self._slots, self._free_slots = {}, {}, {}, []
        vars(self).pop("_request", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _request(self, agent_id: Hashable, observation: Any, action_mask: Any) -> Any:
        """While the runner is open, the model's own stands in for this."""
        raise RuntimeError("The ModelRunner is closed.")

    def _forget(self, agent_id: Hashable) -> None:
        if agent_id in self._slots:
            self._free_slots.append(self._slots.pop(agent_id))
            self._last_ids = []

    def act(
        self,
        observations: Mapping[Any, Any],
        done: Collection[Any] = (),
        action_masks: Mapping[Any, Any] | None = None,
    ) -> dict[Any, Any]:
        """Decide for many agents in one run of the model.

        Args:
            observations: By agent, as the environment gives them.
            done: The agents whose episodes have ended, or a mapping from each to whether it has.
                They are forgotten, and get no action.
            action_masks: By agent, a mask that is not in its observation.

        Returns:
            By agent, an action as the environment takes it.

        Raises:
            ObservationError: If an observation is bad. The other agents have then been served.
        """
        if self._model and len(observations) >= _MANY and not action_masks and not self._requests:
            if ended := {a for a in done if not isinstance(done, Mapping) or done[a]}:
                super().act({}, ended)
                observations = {a: own for a, own in observations.items() if a not in ended}
            # Nothing is copied for each agent. If anything is amiss, the other way names it.
            started, agent_ids = time.perf_counter(), list(observations)
            with suppress(ObservationError, NotFinite):
                if agent_ids and (inputs := self._model.pack(list(observations.values()))):
                    return self._serve(self._model, agent_ids, inputs, started)
        return super().act(observations, done, action_masks)

    def _decide(self, requests: dict[Hashable, Any]) -> list[InputError]:
        model, started = self._model, time.perf_counter()
        assert model
        agent_ids, inputs, faults = _gather(model, requests)
        if not agent_ids:
            return faults
        try:
            self._serve(model, agent_ids, inputs, started)
        except NotFinite as error:
            failed = dict.fromkeys(agent_ids[row] for row in error.rows)
            faults += [
                ObservationError(
                    "obs: the model's outputs for it are not finite, so it holds huge numbers or "
                    f"the model has diverged (agent {agent_id!r})"
                )
                for agent_id in failed
            ]
            others = {key: requests[key] for key in agent_ids if key not in failed}
            return faults + (self._decide(others) if others else [])
        return faults

    def _serve(
        self, model: Model, agent_ids: list[Hashable], inputs: Inputs, started: float
    ) -> dict[Hashable, Any]:
        batch = Batch(agent_ids, *inputs, self._rng, self.deterministic)
        slots, fresh = self._slots_for(agent_ids) if model.initial else (_NO_SLOTS, _NO_SLOTS)
        self.timings["gather"] += time.perf_counter() - started
        try:
            model.run(batch, slots, fresh)
        except BaseException:
            for index in np.flatnonzero(fresh):  # Their slots still hold others' memories.
                self._forget(agent_ids[index])
            raise
        started = time.perf_counter()
        actions = dict(zip(agent_ids, model.actions(batch), strict=True))
        self._actions.update(actions)
        self.timings["distribute"] += time.perf_counter() - started
        return actions

    def _slots_for(self, agent_ids: list[Hashable]) -> tuple[np.ndarray, np.ndarray]:
        if agent_ids == self._last_ids:
            return self._last_slots, np.zeros(len(agent_ids), bool)
        known = self._slots
        slots = np.fromiter(map(known.get, agent_ids, repeat(-1)), np.int64, len(agent_ids))
        fresh = slots < 0
        for index in np.flatnonzero(fresh).tolist():
            slot = self._free_slots.pop() if self._free_slots else len(known)
            slots[index] = known[agent_ids[index]] = slot
        self._last_ids, self._last_slots = agent_ids.copy(), slots
        return slots, fresh


#: From so many agents on, packing them together is quicker than one by one.
_MANY = 8
_NO_SLOTS = np.zeros(0, np.int64)


def _gather(
    model: Model, requests: dict[Hashable, Any]
) -> tuple[list[Hashable], Inputs, list[InputError]]:
    """The good requests' agents and inputs, and the others' faults."""
    try:
        return list(requests), model.gather(list(requests), list(requests.values())), []
    except ObservationError:
        good, faults = {}, list[InputError]()
    idle = list[InputError]()
    for agent_id, request in requests.items():
        try:
            model.gather([agent_id], [request])
        except NoChoiceError as fault:
            idle.append(fault)
        except ObservationError as fault:
            faults.append(fault)
            continue
        good[agent_id] = request
    if len(idle) == len(good):
        return [], ({}, None), faults + idle
    return list(good), model.gather(list(good), list(good.values())), faults


def _request_inverted(model: Model, agent_id: Hashable, observation: Any, action_mask: Any) -> Any:
    def inverted(mask: Any) -> Any:
        if isinstance(mask, Mapping):
            return {key: inverted(part) for key, part in mask.items()}
        if isinstance(mask, list | tuple):
            return list(map(inverted, mask))
        return mask if mask is None or isinstance(mask, str) else np.equal(mask, 0)

    return model.request(agent_id, observation, inverted(action_mask))


def _model(
    session: Any, deterministic: bool, branches: Sequence[int] | None, mask_order: str | None
) -> Model:
    if METADATA_KEY in session.get_modelmeta().custom_metadata_map:
        if branches is not None:
            raise SettingError(
                "branches is for ML-Agents models. An exported policy knows its own."
            )
        return ExportedPolicy(session, mask_order)
    if "version_number" in [output.name for output in session.get_outputs()]:
        return UnityModel(session, deterministic, branches)
    raise FormatError("The ONNX model is neither from rllib_ext.export nor from Unity ML-Agents.")


def _identity(path: str | os.PathLike[str]) -> tuple[Path, int, int]:
    status = os.stat(path)
    return Path(path).resolve(), status.st_mtime_ns, status.st_size
