"""Minibatches of one fixed size, whose whole update a GPU replays as one CUDA graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from torch import Tensor

from rllib_ext.models.backends.torch_graph import Replayed
from rllib_ext.models.backends.torch_resident import Resident
from rllib_ext.models.encoder import ForwardPass
from rllib_ext.ragged.paths import Path
from rllib_ext.ragged.rows import read_numbered

from .loss import COLUMNS

if TYPE_CHECKING:
    from .update import Step

#: Room for rows is made with this much to spare, and kept until less than half of it is needed.
_SPARE, _LEAST_ROOM = 1.125, 256


def obstacle_to_static_shapes(step: "Step", ops: Any, rows: np.ndarray) -> str | None:
    if ops is None or ops.network.users_encoders:
        return "code of your own may do something else at each call"
    network = ops.network
    obstacles = {
        "a teacher's lessons have no fixed shapes": step.is_taught,
        "attention has shapes that follow the longest list": network.attention,
        "the option 'history' has no fixed shapes": network.steps.depth,
        "a structured action has no fixed shapes": network.actions.is_structured,
        "agents that share a state or a team have no fixed shapes": not isinstance(
            rows.flat[0], Resident
        ),
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


class StaticSteps:
    """One more observation ends each minibatch. It holds the spare rows, and no loss counts it."""

    def __init__(self, step: "Step", ops: Any) -> None:
        self.step, self.ops, self.signature = step, ops, _signature(step, ops)
        self.room: dict[Path, int] = {}
        self.replayed = Replayed(self.update)

    def makes(self, step: "Step") -> bool:
        """False once a setting has changed, or a restored checkpoint has brought new tensors."""
        return _signature(step, self.ops) == self.signature

    def update(self, observations: list[Tensor], columns: dict[str, Any], rates: Tensor) -> Tensor:
        layout = self.ops.network.steps
        count = len(layout.columns)
        forward = ForwardPass.of_steps(
            self.ops, layout, observations[:count], *observations[count:]
        )
        return self.step(columns | {Columns.OBS: forward}, rates, reports=True, fillers=1)

    def learn(
        self, batch: dict[str, Any], minibatches: Sequence[np.ndarray], rates: Tensor
    ) -> list[Tensor]:
        resident, numbers = read_numbered(batch[Columns.OBS])
        places = np.stack(minibatches)
        for path, counts in resident.counts.items():
            needed = int(counts[numbers[places]].sum(axis=1).max()) + 1
            if not needed <= self.room.get(path, 0) <= max(2 * needed, _LEAST_ROOM):
                self.room[path] = -(-int(needed * _SPARE) // _LEAST_ROOM) * _LEAST_ROOM
        filled = np.pad(numbers[places], [(0, 0), (0, 1)], constant_values=resident.blank)
        uploaded = (torch.from_numpy(own).to(rates.device) for own in (places, filled))
        columns, results = {name: batch[name] for name in COLUMNS}, []
        with self.ops.not_recording(), _with_new_leaves(self.step):
            for rows, chosen in zip(*uploaded, strict=True):
                own = tree.map_structure(lambda column: column.index_select(0, rows), columns)  # noqa: B023
                results.append(self.replayed(resident.cut_to_fit(chosen, self.room), own, rates))
        return results


def _signature(step: "Step", ops: Any) -> tuple[Any, ...]:
    return step.loss, step.descent.signature, [buffer.data_ptr() for buffer in ops.buffers()]


@contextmanager
def _with_new_leaves(step: "Step") -> Iterator[None]:
    """Stands in new weights, on the same memory.

    Autograd ties a weight to a stream for as long as any result of it lives, and models keep their
    last results. A capture fails on touching that stream.
    """
    weights = step.descent.weights
    new = {id(weight): torch.nn.Parameter(weight.detach()) for weight in weights}
    before = [(layer._parameters, dict(layer._parameters)) for layer in step.model.modules()]
    for held, own in before:
        held.update({name: new.get(id(weight), weight) for name, weight in own.items()})
    step.descent.weights = list(new.values())
    try:
        yield
    finally:
        step.descent.weights = weights
        for held, own in before:
            held.update(own)
