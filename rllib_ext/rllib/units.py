"""Keeps a policy's learning free of its environment's units, on either API stack.

A batch is learned from with the statistics that it was sampled with, and only then do they follow
it. They are weights, so RLlib sends them to workers and stores them in checkpoints.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from rllib_ext.models.encoder.recording import Recording, Samples, follow
from rllib_ext.models.options import read_options
from rllib_ext.rollout.return_scale import ReturnScale

from .heuristics import is_of_format_1
from .own_models import own_options
from .refusals import algorithm_name

#: Algorithms other than PPO make many small updates. After this many, only each such one is noted.
_EVERY = 8


def standardizes(config: Any) -> bool:
    return not is_of_format_1(config) and read_options(own_options(config)).standardize


def is_due(config: Any, updates: int) -> bool:
    """Whether the statistics of observations follow the batch that comes after so many."""
    return algorithm_name(config) == "PPO" or updates < _EVERY or updates % _EVERY == 0


class Units:
    """The statistics of one policy's observations, and the scale of its returns."""

    def __init__(self, model: Any, config: Any) -> None:
        self.returns = ReturnScale(
            # Atoms that the user has placed are in the environment's units.
            adapts=getattr(config, "num_atoms", 1) == 1
            or (config.v_min, config.v_max) == (-10, 10),
            shifts=algorithm_name(config) != "DQN",
        )
        by_origin = defaultdict(list)
        for ops in recordings_in(model):
            by_origin[ops.network.weights.origin].append(ops)
        #: For each encoder, its copies. The first is the one that acts or learns.
        self.encoders: list[list[Any]] = list(by_origin.values())

    def start_recording(self) -> None:
        for first, *_ in self.encoders:
            first.start_recording()

    def take_samples(self, is_padded: bool) -> list[Samples]:
        return [first.take_samples(is_padded) for first, *_ in self.encoders]

    def follow(self, by_learner: Sequence[Sequence[Samples]], observations: int) -> None:
        for index, copies in enumerate(self.encoders):
            follow(copies, [samples[index] for samples in by_learner], observations)


def recordings_in(model: Any) -> list[Any]:
    """The entity networks anywhere in a torch or TensorFlow model that have statistics."""
    members = model.modules() if isinstance(model, nn.Module) else _tensorflow_members(model)
    found = {id(own): own for own in members if isinstance(own, Recording)}
    return [own for own in found.values() if own.network.weights.statistics]


def _tensorflow_members(holder: Any) -> Iterable[Any]:
    """As RLlib finds a TFModelV2's variables."""
    if hasattr(holder, "submodules"):
        yield from (holder, *holder.submodules)
    elif isinstance(holder, dict | list | tuple):
        for member in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensorflow_members(member)
    elif hasattr(holder, "var_list"):
        yield from _tensorflow_members(vars(holder))
