"""A model as it learns from lessons, whatever its framework and API stack."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tree
from ray.rllib.policy.sample_batch import SampleBatch

from rllib_ext.actions.kinds import FloatPart
from rllib_ext.ragged import RaggedBatch
from rllib_ext.rollout.lessons import Lessons, Pool

from ..own_models import network_in
from ..sequences import Sequences

#: The keys of a batch of lessons that RLlib has no name for.
WEIGHTS, STATES = "weights", "states"
_POOL, _MINIBATCH = 65_536, 256
#: A minibatch has fewer steps where they would hold more bytes than this.
_MOST_BYTES, _LEAST_MINIBATCH = 1 << 20, 32
#: A student that was as sure as its teacher would never explore. So the teacher's floats get noise
#: of this deviation, and it seems to choose at random in this share of its steps.
_JITTER, _SLIPS = 0.1, 0.01
#: Without the decay, a student learns the few episodes that it has seen by heart.
GRADIENT_LIMIT, WEIGHT_DECAY = 1.0, 0.5


class Student(ABC):
    """Its loss is the negative log-probability of the teacher's actions.

    It `studies` that alone, and adds it as a penalty to the algorithm's own loss.
    """

    #: While it is held, nothing else learns on the model.
    lock: AbstractContextManager[Any]

    def __init__(self, model: Any, longest: int, seed: int | None) -> None:
        network = network_in(model)
        assert network
        self.network, self.longest = network, longest
        # All learners draw the same, so that their weights stay equal.
        self.pool, self.rng = Pool(_POOL), np.random.default_rng(seed or 0)
        #: The weight of the penalty, and whether the algorithm's loss may change the policy.
        self.penalty, self.is_free = 0.0, True

    def lead(self, penalty: float, is_free: bool) -> None:
        with self.lock:
            self.penalty, self.is_free = penalty, is_free
            if is_free and not penalty:
                self.pool = Pool(_POOL)

    def study(self, lessons: Lessons | None, steps: int, lr: float) -> list[float]:
        """Add `lessons` to the pool, and learn from so many of its `steps`. Gives each loss."""
        with self.lock:
            if lessons:
                self.pool.add(lessons)
            losses = []
            while steps > 0 and (drawn := self._drawn(_MINIBATCH)):
                losses.append(self._update(self._arrays(drawn), lr))
                steps -= len(drawn)
            return losses

    def loss_on(self, lessons: Lessons) -> float:
        parts = np.array_split(np.arange(len(lessons.lengths)), -(-len(lessons) // _MINIBATCH))
        taken = [lessons.take(part) for part in parts if len(part)]
        with self.lock:
            losses = [self._measure(self._arrays(own)) for own in taken]
        return float(np.average(losses, weights=list(map(len, taken))))

    def penalty_batch(self) -> dict[str, Any] | None:
        drawn = self._drawn(_MINIBATCH // 2) if self.penalty else None
        return self._arrays(drawn) if drawn else None

    def _drawn(self, steps: int) -> Lessons | None:
        if lessons := self.pool.all():
            fitting = _MOST_BYTES * len(lessons) // max(lessons.observations.nbytes, 1)
            steps = min(steps, max(fitting, _LEAST_MINIBATCH))
        drawn = self.pool.draw(steps, self.rng)
        return self._wavering(drawn) if drawn else None

    def _wavering(self, lessons: Lessons) -> Lessons:
        """With noise on its floats, and a few steps repeated with random choices."""
        choices, rng = self.network.choices, self.rng
        floats = [isinstance(part, FloatPart) for part in choices.leaf_parts]
        place = len(self.network.steps.observed)
        if not all(floats) and len(
            found := np.flatnonzero(rng.random(len(lessons.lengths)) < _SLIPS)
        ):
            slips = lessons.take(found)
            actions, columns = choices.at_random(slips.observations, True, rng)
            triples = zip(floats, slips.labels(place), columns or actions, strict=False)
            labels = [
                own if is_float else drawn.astype(own.dtype) for is_float, own, drawn in triples
            ]
            lessons = Lessons.concatenate([lessons, slips.relabelled(place, labels)])
        labels = [
            own + _JITTER * rng.standard_normal(own.shape, np.float32) if is_float else own
            for is_float, own in zip(floats, lessons.labels(place), strict=False)
        ]
        return lessons.relabelled(place, labels)

    def _arrays(self, lessons: Lessons) -> dict[str, Any]:
        """With states, the arrays that are by step have the shape (sequences, longest, ...)."""
        network, batch, actions = self.network, lessons.observations, lessons.actions
        arrays = {
            **lessons.inputs,
            SampleBatch.ACTIONS: network.actions.in_batches.nest(
                actions or [np.zeros(len(batch), np.int64)]
            ),
            WEIGHTS: np.full(len(batch), 1 / len(batch), np.float32),
        }
        if not lessons.states:
            return arrays | {SampleBatch.OBS: self._observations(batch)}
        sequences = Sequences(lessons.lengths, self.longest)
        return tree.map_structure(sequences.pad, arrays) | {  # type: ignore[no-any-return]
            SampleBatch.OBS: sequences.pad(batch.to_rows(), network.steps.blank_rows(1)),
            SampleBatch.SEQ_LENS: lessons.lengths.astype(np.int32),
            STATES: lessons.states,
        }

    def _observations(self, batch: RaggedBatch) -> Any:
        """As the model takes them, where it has no states."""
        return batch

    @abstractmethod
    def _update(self, arrays: dict[str, Any], lr: float) -> float:
        """One step of an optimizer of its own."""

    @abstractmethod
    def _measure(self, arrays: dict[str, Any]) -> float: ...


def modelv2_logps(model: Any, dist_class: Any, batch: dict[str, Any]) -> Any:
    """From the tensors of `for_modelv2`."""
    states, inputs = batch.get(STATES, []), SampleBatch()
    dict.update(inputs, {key: own for key, own in batch.items() if key != STATES})
    dict.update(inputs, {f"state_in_{index}": own for index, own in enumerate(states)})
    logits, _ = model(inputs, states, batch.get(SampleBatch.SEQ_LENS))
    return dist_class(logits, model).logp(batch[SampleBatch.ACTIONS])


def for_modelv2(arrays: dict[str, Any]) -> dict[str, Any]:
    """A ModelV2 takes its sequences end to end."""
    if STATES not in arrays:
        return arrays
    by_step = {k: v for k, v in arrays.items() if k not in (STATES, SampleBatch.SEQ_LENS)}
    return arrays | tree.map_structure(lambda own: own.reshape(-1, *own.shape[2:]), by_step)  # type: ignore[no-any-return]
