"""What the runner needs from each kind of ONNX file."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rllib_ext.memory import Memory

from .tensors import Apply, Batch, TensorApplier, TensorGenerator

_DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64}

Inputs = tuple[dict[str, np.ndarray], np.ndarray | None]


class NotFinite(Exception):
    """The model's outputs for the agents at `rows` of a batch are not finite."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows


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
        #: The slots and the memories of the last decision, which `_memory` does not yet hold.
        self._newest: tuple[np.ndarray, list[np.ndarray]] | None = None

    @abstractmethod
    def request(self, agent_id: Hashable, observation: Any, action_mask: Any) -> Any:
        """A checked copy."""

    @abstractmethod
    def gather(self, agent_ids: Sequence[Hashable], requests: Sequence[Any]) -> Inputs:
        """Observations and masks for a `Batch`.

        Raises `ObservationError` for what is left to check, or `NoChoiceError` if nobody has one.
        """

    @abstractmethod
    def pack(self, observations: list[Any]) -> Inputs | None:
        """`request` and `gather` at once, without masks. None leaves them to those two."""

    @abstractmethod
    def actions(self, batch: Batch) -> list[Any]:
        """One for each agent, as its environment takes it."""

    def recall(self, batch: Batch) -> None:  # noqa: B027
        """Add to the observations from `batch.memory`, which has just been read."""

    def watch(self, *names: str) -> dict[str, np.ndarray]:
        """A dict in which every later run leaves these outputs."""
        seen: dict[str, np.ndarray] = {}

        def note(name: str, then: Apply | None, tensor: np.ndarray, batch: Batch) -> None:
            seen[name] = tensor
            if then:
                then(tensor, batch)

        self.applier |= {name: partial(note, name, self.applier.get(name)) for name in names}
        return seen

    def run(self, batch: Batch, slots: np.ndarray, fresh: np.ndarray) -> None:
        """Fill `batch.actions`. Memories change only once all has gone well."""
        started = time.perf_counter()
        if self.initial:
            batch.memory = dict(zip(self.initial, self._recalled(slots, fresh), strict=True))
            self.recall(batch)
        feeds = self.generator.generate(self.shapes, batch)
        feeds = {name: np.asarray(tensor, self.dtypes[name]) for name, tensor in feeds.items()}
        generated = time.perf_counter()
        outputs = self.session.run(list(self.applier), feeds)
        ran = time.perf_counter()
        for output in outputs:
            if output.dtype.kind == "f" and not np.isfinite(output).all():
                by_agent = output.reshape(
                    batch.size if output.shape[:1] == (batch.size,) else 1, -1
                )
                is_bad = np.broadcast_to(~np.isfinite(by_agent).all(axis=1), batch.size)
                raise NotFinite(np.flatnonzero(is_bad))
        self.applier.apply(outputs, batch)
        if self.initial:
            self._newest = (
                slots.copy(),
                [
                    np.asarray(batch.memory[name], own.dtype).reshape(-1, *own.shape)
                    for name, own in self.initial.items()
                ],
            )
        self.timings["generate"] += generated - started
        self.timings["model"] += ran - generated
        self.timings["apply"] += time.perf_counter() - ran

    def _recalled(self, slots: np.ndarray, fresh: np.ndarray) -> list[np.ndarray]:
        """While the same agents decide again and again, their memories stay out of the table."""
        self._memory = self._memory or Memory(list(self.initial.values()))
        if self._newest:
            if slots.tobytes() == self._newest[0].tobytes() and not fresh.any():
                return self._newest[1]
            self._memory.write(*self._newest)
            self._newest = None
        return self._memory.read(slots, fresh)


def stacked_masks(masks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """From each agent's allowed choices, or None for all."""
    if not (given := [mask for mask in masks if mask is not None]):
        return None
    everything = np.ones_like(given[0])
    return np.array([everything if mask is None else mask for mask in masks], np.float32)
