"""A teacher that says what it would do in each state of a policy, and sometimes does it."""

from dataclasses import replace
from typing import Any

import numpy as np

from rllib_ext.actions.layout import mixed

from .actors import Decision, ModelActor, Recalled
from .heuristics import blaming
from .lessons import Lessons, Notebook
from .records import StepResults, Waiting
from .samplers import ModelSampler, PolicySampler

#: Floats agree if they are this near, where normalized ones range from -1 to 1.
_NEAR = 0.25


class Teacher:
    """Stands between a `student` and its actor. `own` decides for the teacher.

    The student's buffer keeps its own decisions, whoever's the environment gets. So only its critic
    may learn from them while the teacher has a `share`.
    """

    def __init__(
        self,
        name: str,
        own: PolicySampler,
        student: ModelSampler,
        actor: ModelActor,
        notebook: Notebook,
        seed: Any,
    ) -> None:
        self.name, self.own, self.student, self.actor = name, own, student, actor
        self.notebook, self.rng = notebook, np.random.default_rng(seed)
        #: The chance that it takes a step itself.
        self.share = 0.0
        self._reads_alike = own.layout.schema() == student.layout.schema()
        self._recalled = Recalled([], {})
        self._agreed = self._compared = 0

    def clear(self) -> None:
        self.own.clear()

    def receive(self, results: StepResults) -> None:
        batch = results.observations
        if batch is not None and not self._reads_alike:
            raw = self.student.layout.unpack(batch) if results.raw is None else results.raw
            batch = self.own.layout.pack(raw, lambda index: str(results.agent_episodes[index]))
        self.own.receive(replace(results, observations=batch))

    def decide(self, waiting: Waiting) -> Decision:
        """The student's decision."""
        self._recalled = self.actor.recall(waiting)
        return self.student.actor.decide(waiting)

    def steer(self, waiting: Waiting, decision: Decision, arrays: list[Any]) -> list[Any]:
        """From the student's actions as environments take them, those that they are to get."""
        found, student, batch = self.own.decide(False), self.student, waiting.observations
        assert found
        taught = found.arrays
        if not self._reads_alike or isinstance(self.own, ModelSampler):  # Its masks may differ.
            with blaming(self.name, waiting.agent_episodes):
                student.choices.require_allowed(batch, taught)
        labels = self.notebook.as_made(batch, taught)
        self.notebook.note(waiting, self._recalled, labels)
        for label, own in zip(labels, decision.columns or decision.actions, strict=False):
            self._agreed += int(np.count_nonzero(np.abs(label.ravel() - own.ravel()) < _NEAR))
            self._compared += label.size
        if not self.share:
            return arrays
        chosen = self.rng.random(len(batch)) < self.share
        if not decision.columns:
            taken = mixed(chosen, labels, decision.actions)
            self.actor.overrule(waiting.slots, taken)
            if student.history:
                student.history.act(waiting.slots, taken)
        return mixed(chosen, taught, arrays)

    def take(self) -> tuple[Lessons | None, int, int]:
        """Since the last call: the lessons, and in how many choices of how many both agreed."""
        counts, self._agreed, self._compared = (self._agreed, self._compared), 0, 0
        return self.notebook.take(), *counts
