"""Models that Unity ML-Agents exported, of versions 2 and 3."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import MultiDiscrete

from rllib_ext.actions import ActionLayout
from rllib_ext.actions.choices import FORBIDDEN, NoChoiceError
from rllib_ext.actions.kinds import draw_categories
from rllib_ext.actions.masks import MaskReader
from rllib_ext.errors import FormatError, SettingError

from . import tensors
from .model import Inputs, Model, stacked_masks
from .sensors import VECTOR, Sensors
from .tensors import Batch

CONTINUOUS, DISCRETE = "continuous", "discrete"


class UnityModel(Model):
    """`branches` are the sizes of the discrete branches, which a file of version 2 lacks."""

    def __init__(self, session: Any, deterministic: bool, branches: Sequence[int] | None) -> None:
        super().__init__(session)
        trial = self._run_on_zeros()
        self.version = int(trial["version_number"].item())
        if self.version not in (2, 3):
            raise FormatError(
                f"The ML-Agents model has version {self.version}. Versions 2 and 3 run."
            )
        memory = int(trial["memory_size"].item()) if "memory_size" in trial else 0
        if memory and self.version == 2:
            raise FormatError(
                "The ML-Agents model is of version 2 and has memory, which runs for one agent "
                "only. Unity refuses it too: export it again from a later ML-Agents."
            )
        sensors = [
            name for name in self.shapes if name.startswith(("obs_", "visual_observation_", VECTOR))
        ]
        self.sensors = Sensors(
            {name: tuple(self.shapes[name][1:]) for name in sensors}, self.version
        )
        floats, choices = _action_sizes(trial)
        self.branches = self._branch_sizes(choices, branches)
        #: Whether the caller has said that a mask's true values are the allowed ones.
        self.knows_polarity = True
        self._has_floats, self._masks = bool(floats), None
        if self.branches and (self.version == 2 or "action_masks" in self.shapes):
            self._masks = MaskReader(
                ActionLayout(MultiDiscrete(self.branches)), None, "action_mask"
            )
        self.generator |= {name: tensors.observation(name) for name in sensors}
        self.generator |= {
            "batch_size": tensors.batch_size,
            "sequence_length": tensors.sequence_length,
            "action_masks": tensors.action_mask(sum(self.branches)),
            "epsilon": tensors.normal_noise(floats),
        }
        if floats:
            self.applier[self._output(CONTINUOUS, floats, deterministic, trial)] = (
                self._apply_floats
            )
        if self.branches:
            width = sum(self.branches) if self.version == 2 else len(self.branches)
            self.applier[self._output(DISCRETE, width, deterministic, trial)] = self._apply_choices
        if self.version == 2 and branches is None and sum(choices) > 3:  # Fewer make one branch.
            raise SettingError(
                f"An ML-Agents model of version 2 holds only the sum of its branches' sizes, "
                f"{sum(choices)}. Pass them, as branches=[...]."
            )
        for name, shape in (("recurrent_in", (1, memory)), ("prev_action", (len(self.branches),))):
            if name in self.shapes:
                self.initial[name], self.generator[name] = (
                    np.zeros(shape, self.dtypes[name]),
                    tensors.recalled(name),
                )
        if memory:
            self.applier["recurrent_out"] = tensors.remember("recurrent_in")

    def _run_on_zeros(self) -> dict[str, np.ndarray]:
        """A model's constants are among its outputs."""
        feeds = {
            name: np.full(
                [n if isinstance(n, int) else 1 for n in shape],
                name in ("batch_size", "sequence_length"),
                self.dtypes[name],
            )
            for name, shape in self.shapes.items()
        }
        try:
            return dict(zip(self.outputs, self.session.run(None, feeds), strict=True))
        except Exception as error:  # onnxruntime's errors share no base of their own.
            raise FormatError(f"The ML-Agents model does not run: {error}") from None

    def _branch_sizes(self, stored: list[int], given: Sequence[int] | None) -> list[int]:
        if given is not None and (
            sum(given) != sum(stored) if self.version == 2 else list(given) != stored
        ):
            raise SettingError(
                f"branches={list(given)} do not fit the model's discrete size, {stored}."
            )
        return stored if given is None else list(given)

    def _output(
        self, kind: str, width: int, deterministic: bool, trial: dict[str, np.ndarray]
    ) -> str:
        name = f"{kind}_actions" if f"{kind}_actions" in trial else "action"
        if name not in trial or trial[name].size != width:
            raise FormatError(
                f"The ML-Agents model is inconsistent: its output {name} should hold {width} "
                "values "
                f"for each agent, for all its branches, but holds {np.size(trial.get(name, ()))}."
            )
        samples_itself = self.version == 3 if kind == DISCRETE else "epsilon" not in self.shapes
        if not (deterministic and samples_itself):
            return name
        if f"deterministic_{name}" not in trial:
            raise SettingError(
                f"deterministic=True needs the output deterministic_{name}, which the model lacks."
            )
        return f"deterministic_{name}"

    def request(self, agent_id: Hashable, observation: Any, action_mask: Any) -> Any:
        if action_mask is not None:
            if self._masks is None:
                raise SettingError(
                    f"The model takes no action_mask, yet agent {agent_id!r} gave one."
                )
            if not self.knows_polarity and _is_as_in_mlagents_envs(action_mask):
                raise SettingError(
                    f"The action_mask of agent {agent_id!r} is booleans by branch. In "
                    'mlagents_envs those mark what is unavailable: pass mask_marks="forbidden" to '
                    'ModelRunner, or mask_marks="allowed" if they mark what may be taken.'
                )
            action_mask = ~self._masks.forbidden([action_mask], lambda _: f"agent {agent_id!r}")[0]
        return self.sensors.cells(observation, agent_id), action_mask

    def gather(self, agent_ids: Sequence[Hashable], requests: Sequence[Any]) -> Inputs:
        rows, given = zip(*requests, strict=True)
        sensors, masks = self.sensors.gather(agent_ids, rows), stacked_masks(given)
        if masks is not None:
            if not masks.any() and not self._has_floats:
                raise NoChoiceError(
                    "action_mask: allows no choice, and nobody else has one "
                    f"(agent {agent_ids[0]!r})"
                )
            firsts = np.cumsum(self.branches) - self.branches
            masks[:, firsts] += np.add.reduceat(masks, firsts, axis=1) == 0
        return sensors, masks

    def pack(self, observations: list[Any]) -> Inputs | None:
        sensors = self.sensors.stacked(observations)
        return None if sensors is None else (sensors, None)

    def _apply_floats(self, tensor: np.ndarray, batch: Batch) -> None:
        batch.actions[CONTINUOUS] = tensor

    def _apply_choices(self, tensor: np.ndarray, batch: Batch) -> None:
        if self.version == 2:  # Log-probabilities.
            logits = (
                tensor
                if batch.action_masks is None
                else np.where(batch.action_masks, tensor, FORBIDDEN)
            )
            rng = None if batch.deterministic else batch.rng
            branches = np.split(logits, np.cumsum(self.branches)[:-1], axis=1)
            tensor = np.stack(
                [draw_categories(branch, rng, scored=False)[0] for branch in branches], axis=1
            )
        batch.actions[DISCRETE] = batch.memory["prev_action"] = tensor

    def actions(self, batch: Batch) -> list[Any]:
        first, *others = batch.actions.values()
        return list(zip(first, *others, strict=True) if others else first)


def _is_as_in_mlagents_envs(mask: Any) -> bool:
    by_branch = isinstance(mask, list | tuple) or np.ndim(mask) > 1
    return by_branch and all(np.ndim(part) and np.asarray(part).dtype == bool for part in mask)


def _action_sizes(trial: dict[str, np.ndarray]) -> tuple[int, list[int]]:
    """The number of floats, and the sizes of the branches, or in version 2 their sum."""
    floats, choices = (trial.get(f"{kind}_action_output_shape") for kind in (CONTINUOUS, DISCRETE))
    if floats is None and choices is None:
        if "action_output_shape" not in trial or "is_continuous_control" not in trial:
            raise FormatError("The ML-Agents model does not say what its actions are.")
        size = trial["action_output_shape"]
        floats, choices = (size, None) if trial["is_continuous_control"].item() else (None, size)
    return 0 if floats is None else int(floats.item()), [] if choices is None else [
        int(n) for n in choices.ravel() if n
    ]
