"""The one way from whatever a model is given to the columns that it computes on.

Inside the package a batch is a `RaggedBatch` on the host, `Rows` while RLlib carries it, and a
`ForwardPass` in a model. Users may also give raw observations, or RLlib's padded tensors.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_ext.errors import ObservationError
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.records import Record

from .forward_pass import ForwardPass
from .network import Network
from .ops import TensorOps
from .unpadding import as_layout, unpad


def read_observations(
    ops: TensorOps, network: Network, given: Any
) -> tuple[ForwardPass, tuple[Any, ...]]:
    """The pass, and the axes before each observation."""
    if isinstance(given, ForwardPass):
        return given.anew(ops), (given.count(None),)
    if ops.are_rows(given):
        return ops.read(given), tuple(given.shape[:-1])
    if not isinstance(given, RaggedBatch):
        root = network.layout.root
        if not _is_raw(given, ops, isinstance(root, Record) and root.form == "tuple"):
            forward, leading = unpad(ops, network.padded, given)
            return as_layout(forward, network.layout, ops), leading
        given = network.steps.pack(given)
    steps = network.steps
    if given.columns not in (steps.seen, steps.observed, steps.inputs, steps.columns):
        raise ObservationError("The batch was packed for another space, or with other options.")
    return ops.read(given), (len(given),)


def _is_raw(inputs: Any, ops: TensorOps, is_tuple_space: bool) -> bool:
    """Whether `inputs` is a list of observations, and not the tensors of a batch."""
    if not isinstance(inputs, list | tuple | np.ndarray):
        return False
    first = inputs[0] if is_tuple_space and len(inputs) else None
    while isinstance(first, list | tuple | Mapping) and first:
        first = next(iter(first.values() if isinstance(first, Mapping) else first))
    return not (ops.is_tensor(first) or hasattr(first, "lengths"))
