"""A policy's place in the collector."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat

import numpy as np

from rllib_ext.ragged import ActionLayout, Choices, Layout, RaggedBatch

from .actors import Actor
from .log import Log
from .records import Arrivals, Life, Orders, Waiting, objects


@dataclass
class Lane:
    """Gathers a policy's waiting agents from all environments, and decides for them at once."""

    choices: Choices
    _arrived: list[Waiting] = field(default_factory=list, init=False)

    @property
    def layout(self) -> Layout:
        return self.choices.layout

    @property
    def actions(self) -> ActionLayout:
        return self.choices.actions

    @property
    def has_idle(self) -> bool:
        """Whether some waiting agent has nothing to choose."""
        return any(waiting.idle is not None for waiting in self._arrived)

    def waiting(self) -> Iterator[tuple[Life, bool]]:
        """Each agent that wants a decision, and whether it has nothing to choose."""
        for own in self._arrived:
            yield from zip(
                own.lives, repeat(False) if own.idle is None else own.idle.tolist(), strict=False
            )

    def clear(self) -> None:
        self._arrived = []

    def receive(self, arrivals: Arrivals) -> None:
        if arrivals.observations is None:
            return
        a = arrivals
        if a.infos is not None:
            arrivals.observations = self.choices.with_info_masks(
                arrivals.observations, a.infos.tolist(), lambda index: str(a.lives[index])
            )
        waiting = Waiting(a.lives, a.slots, arrivals.observations, a.raw, a.steps == 0, a.rewards)
        done = a.terminated | a.truncated
        if np.count_nonzero(done):
            waiting = _take(waiting, (~done).nonzero()[0])
        if len(waiting.slots):
            waiting.idle = self.choices.idle(waiting.observations)
            self._arrived.append(waiting)

    def decide(self, record: bool) -> Orders | None:
        """`record` asks for each agent's decision to be left on its `Life`."""
        if not self._arrived:
            return None
        orders = self._decide(_merge(self._arrived), record)
        self._arrived = []
        return orders

    def _decide(self, waiting: Waiting, record: bool) -> Orders:
        raise NotImplementedError


@dataclass
class ModelLane(Lane):
    """For a policy that reads packed observations. Without a `log`, its steps are not kept."""

    actor: Actor
    normalize_actions: bool
    clip_actions: bool
    log: Log | None = None

    def clear(self) -> None:
        super().clear()
        if self.log:
            self.log.clear()

    def receive(self, arrivals: Arrivals) -> None:
        arrivals.raw = None  # The log must not keep environments' objects alive.
        super().receive(arrivals)
        if self.log:
            self.log.observe(arrivals)

    def _decide(self, waiting: Waiting, record: bool) -> Orders:
        actions, extras = self.actor.decide(waiting)
        if self.log:
            # An action's parts are logged under their numbers.
            self.log.decide(waiting.slots, {**dict(enumerate(actions)), **extras})
        if record:
            for index, life in enumerate(waiting.lives):
                action = self.actions.nest([part[index] for part in actions])
                life.decision = action, {key: values[index] for key, values in extras.items()}
        return Orders(
            waiting, self.actions.to_env(actions, self.normalize_actions, self.clip_actions)
        )


def _take(waiting: Waiting, chosen: np.ndarray) -> Waiting:
    return Waiting(
        waiting.lives[chosen],
        waiting.slots[chosen],
        waiting.observations.take(chosen),
        None if waiting.raw is None else objects(waiting.raw)[chosen].tolist(),
        waiting.fresh[chosen],
        waiting.rewards[chosen],
    )


def _merge(parts: Sequence[Waiting]) -> Waiting:
    if len(parts) == 1:
        return parts[0]
    raws = [part.raw for part in parts if part.raw is not None]
    merged = Waiting(
        np.concatenate([part.lives for part in parts]),
        np.concatenate([part.slots for part in parts]),
        RaggedBatch.concatenate([part.observations for part in parts]),
        list(chain.from_iterable(raws)) if len(raws) == len(parts) else None,
        np.concatenate([part.fresh for part in parts]),
        np.concatenate([part.rewards for part in parts]),
    )
    return _take(merged, np.argsort(merged.slots))
