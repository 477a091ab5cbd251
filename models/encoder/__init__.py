"""The entity network's structure, written once over `Ops`, which each framework binds."""

from .forward_pass import ForwardPass
from .network import EntityNetwork
from .ops import Ops, Segments, Tensor
from .weights import Linear, Weights

__all__ = ["EntityNetwork", "ForwardPass", "Linear", "Ops", "Segments", "Tensor", "Weights"]
