"""What the runner needs from each kind of ONNX file."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rllib_ext.errors import ObservationError
from rllib_ext.memory import Memory
from rllib_ext.ragged.node import brief

from .tensors import Batch, TensorApplier, TensorGenerator

_DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64}

Inputs = tuple[dict[str, np.ndarray], np.ndarray | None]


class Model(ABC):
    def __init__(self, session: Any) -> None:
        self.session = session
        self.shapes = {given.name: given.shape for given in session.get_inputs()}
        self.dtypes = {
            given.name: _DTYPES.get(given.type, given.type[7:-1]) for given in session.get_inputs()
        }
        self.outputs = [output.name for output in session.get_outputs()]
        self.generator, self.applier = TensorGenerator(), TensorApplier()
        #: What a new agent remembers, by name.
        self.initial: dict[str, np.ndarray] = {}
        #: Seconds so far, by stage.
        self.timings: dict[str, float] = defaultdict(float)
        self._memory: Memory | None = None

    @abstractmethod
    def request(self, agent_id: Hashable, observation: Any, action_mask: Any) -> Any:
        """A checked copy."""

    @abstractmethod
    def gather(self, agent_ids: Sequence[Hashable], requests: Sequence[Any]) -> Inputs:
        """Observations and masks for a `Batch`.

        Raises `ObservationError` for what is left to check.
        """

    @abstractmethod
    def actions(self, batch: Batch) -> list[Any]:
        """One for each agent, as its environment takes it."""

    def run(self, batch: Batch, slots: np.ndarray, fresh: np.ndarray) -> None:
        """Fill `batch.actions`. Memories change only once all has gone well."""
        started = time.perf_counter()
        if self.initial:
            self._memory = self._memory or Memory(list(self.initial.values()))
            batch.memory = dict(zip(self.initial, self._memory.read(slots, fresh), strict=True))
        feeds = self.generator.generate(self.shapes, batch)
        feeds = {name: np.asarray(tensor, self.dtypes[name]) for name, tensor in feeds.items()}
        generated = time.perf_counter()
        outputs = self.session.run(list(self.applier), feeds)
        ran = time.perf_counter()
        self.applier.apply(outputs, batch)
        if self._memory:
            shaped = self.initial.items()
            self._memory.write(slots, [batch.memory[k].reshape(-1, *v.shape) for k, v in shaped])
        self.timings["generate"] += generated - started
        self.timings["model"] += ran - generated
        self.timings["apply"] += time.perf_counter() - ran


def flat_mask(mask: Any, branches: Sequence[int], agent_id: Hashable) -> np.ndarray:
    """From one value for each choice, flat or by branch. Each branch must allow something."""
    try:
        flat = (
            np.concatenate([np.ravel(part) for part in mask])
            if isinstance(mask, list | tuple)
            else np.ravel(mask)
        )
        allowed = flat.astype(np.float32, casting="same_kind") > 0
    except (TypeError, ValueError):
        allowed = np.zeros(0, bool)
    if len(allowed) != sum(branches) or not len(allowed):
        reason = f"expected {sum(branches)} values, one for each discrete choice, got {brief(mask)}"
        raise ObservationError(f"action_mask: {reason} (agent {agent_id!r})")
    is_open = np.logical_or.reduceat(allowed, np.cumsum(branches) - branches)
    if not is_open.all():
        raise ObservationError(
            f"action_mask: allows no choice in branch {is_open.argmin()} (agent {agent_id!r})"
        )
    return allowed


def stacked_masks(masks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    given = next((mask for mask in masks if mask is not None), None)
    if given is None:
        return None
    everything = np.ones_like(given)
    return np.array([everything if mask is None else mask for mask in masks], np.float32)
