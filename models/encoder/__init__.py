"""The entity network's structure, written once over `Ops`, which each framework binds."""

from .network import EntityNetwork
from .ops import Ops, Segments, Tensor
from .run import Run
from .weights import Linear, Weights

__all__ = ["EntityNetwork", "Linear", "Ops", "Run", "Segments", "Tensor", "Weights"]
