"""A model in training, run by onnxruntime.

For the small batches of sampling, most of a framework's time goes to Python and to dispatch. The
graph takes its weights as inputs, so it is built once and follows every update.
"""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

import numpy as np

from rllib_ext.inference.exported import FORBIDDEN_INPUT
from rllib_ext.inference.runtime import new_session
from rllib_ext.ragged import RaggedBatch

from .layers import UnknownLayer
from .policy import policy_graph


class LiveGraph:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._build(with_forbidden=False)

    def _build(self, with_forbidden: bool) -> None:
        self.graph = policy_graph(self._model, for_sampling=True, with_forbidden=with_forbidden)
        self._takes_forbidden = with_forbidden
        self.session = new_session(
            self.graph.ops.model(frozen=False).SerializeToString(), threads=1
        )
        self.outputs = [output.name for output in self.graph.ops.outputs]
        self._inputs = {own.name for own in self.graph.ops.inputs}
        self.refresh()

    @classmethod
    def of(cls, model: Any) -> "LiveGraph | None":
        """None for a model that may do more than its graph would, such as the user's own."""
        try:
            return cls(model)
        except UnknownLayer:
            return None

    def refresh(self) -> None:
        """Take the model's current weights."""
        self._weights = {name: read() for name, read in self.graph.ops.parameters.items()}

    def run(self, batch: RaggedBatch, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The "logits" of a structured action are a tuple, as its head gives them."""
        network, forbidden = self.graph.network, batch.forbidden
        is_structured = network.actions.is_structured
        if is_structured and forbidden is not None and not self._takes_forbidden:
            self._build(with_forbidden=True)
        columns = zip(network.steps.names, batch.arrays, strict=True)
        feeds = (
            self._weights
            | {name: own for name, own in columns if name in self._inputs}
            | {**inputs}
        )
        if self._takes_forbidden:
            shape = (len(batch), network.actions.width)
            feeds[FORBIDDEN_INPUT] = np.zeros(shape, bool) if forbidden is None else forbidden
        results = dict(zip(self.outputs, self.session.run(self.outputs, feeds), strict=True))
        if is_structured:
            results["logits"] = tuple(results[name] for name in network.choices.outputs)
        elif forbidden is not None:
            results["logits"] = network.choices.masked(results["logits"], forbidden)
        return results


def actor_seed(config: Any, worker_index: int, policy_id: str) -> list[int] | None:
    if config.seed is None:
        return None
    return [config.seed, worker_index, config.in_evaluation, crc32(policy_id.encode())]


def acts_on_gpu(config: Any, worker_index: int) -> bool:
    return bool(worker_index and config.num_gpus_per_env_runner)
