"""The course of imitation: the student copies, is held near its teacher, and is let go."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from operator import methodcaller
from statistics import fmean
from typing import Any

import numpy as np

from ..goals import trained_return_in
from ..stacks import stack_of
from .fading import Fade
from .recorded import RecordedLessons
from .settings import settings_of
from .students import on_student, publish
from .teachers import set_share, take_lessons

IMITATING, FADING, DONE = "imitating", "fading", "done"
#: The share of the first phase after which the teacher takes no more steps.
_STEERED = 0.25
#: How often each of a teacher's labels is learned from, by how far the student agrees already.
_AGREEMENTS, _REPLAYS = (0.6, 0.95), (24, 3)
#: APPO's and IMPALA's training steps are tiny. Lessons are gathered after so many steps.
_LEAST_ROUND = 512
#: Recorded steps are learned from in so many rounds, and sent to the learners so many at once.
_ROUNDS, _PIECE = 20, 8192
#: A run can report, save and stop only between rounds, so very many steps take more of those.
_LONGEST_ROUND = 16 * _PIECE
#: Rounds in which the held-out loss of data that was seen before may fail to fall.
_PATIENCE = 3


class Imitation:
    """Leads one algorithm's training steps."""

    def __init__(self, algo: Any) -> None:
        self.algo, self.settings = algo, settings_of(algo.config)
        self.sources = self.settings.by_policy(algo.config)
        #: How far the first phase has come, in the units of `imitate.steps`.
        self.taught = 0
        self.is_handed_over, self.fade = False, Fade()
        self.has_teacher = self.settings.teacher is not None
        self._recordings: dict[str, RecordedLessons] = {}
        #: What workers and learners were last told, with the number of workers' restarts then.
        self._told: Any = None
        #: The environment's steps that wait for a round, and those of this iteration's rounds.
        self._pending = self._iteration_steps = 0
        self._was_steered = False
        #: By name and then by policy, the latest.
        self._figures: dict[str, dict[str, float]] = {}
        self._held_out_losses: list[float] = []

    @property
    def phase(self) -> str:
        if not self.is_handed_over:
            return IMITATING
        return FADING if self.fade.steps < self.settings.fade else DONE

    @property
    def share(self) -> float:
        """Of the steps, those that the teacher takes."""
        if not self.has_teacher or self.phase != IMITATING:
            return 0.0
        return max(1 - self.taught / (_STEERED * self.settings.steps), 0.0)

    @property
    def penalty(self) -> float:
        left = 1 - self.fade.steps / max(self.settings.fade, 1)
        return 0.0 if self.phase == DONE else self.settings.penalty * left**2

    @property
    def assists(self) -> bool:
        """Whether the teacher has a part in the latest returns, as far as can be told."""
        is_early = self.taught < 2 * _STEERED * self.settings.steps
        return self.has_teacher and (is_early or self._was_steered)

    def training_step(self, own: Callable[[], Any]) -> Any:
        algo, stack = self.algo, stack_of(self.algo.config)
        self._tell()
        if self.phase == DONE:
            return own()
        self._was_steered = self.share > 0
        before, result = stack.steps_sampled(algo), own()
        self._pending += stack.steps_sampled(algo) - before
        if self._pending >= _LEAST_ROUND or (self._pending and not hasattr(algo.config, "vtrace")):
            steps, self._pending = self._pending, 0
            self._iteration_steps += steps
            if self.phase == FADING:
                self.fade.advance(steps)
            (self._learn_from_teachers if self.has_teacher else self._learn_from_data)(steps)
            self.is_handed_over |= self.taught >= self.settings.steps
        return result

    def _tell(self) -> None:
        algo, is_done = self.algo, self.phase == DONE
        workers = (
            None if is_done else self.share,
            algo.env_runner_group.num_remote_worker_restarts(),
        )
        learners = self.penalty, self.phase != IMITATING
        if self.has_teacher and (not self._told or workers != self._told[0]):
            set_share(algo, workers[0])
        if not self._told or learners != self._told[1]:
            for policy_id in self.sources:
                on_student(algo, policy_id, methodcaller("lead", *learners))
        self._told = workers, learners

    def _study(self, policy_id: str, lessons: Any, steps: int) -> None:
        is_copying, settings = self.phase == IMITATING, self.settings
        # The rate falls, so that the student has settled by the hand-over.
        lr = settings.lr * max(1 - self.taught / settings.steps, 0.1)
        study = methodcaller("study", lessons, steps * is_copying, lr)
        if losses := on_student(self.algo, policy_id, study):
            self._figures.setdefault("loss", {})[policy_id] = fmean(losses[len(losses) // 2 :])

    def _learn_from_teachers(self, steps: int) -> None:
        for policy_id in self.sources:
            lessons, agreement = take_lessons(self.algo, policy_id)
            if agreement is not None:
                self._figures.setdefault("agreement", {})[policy_id] = agreement
            if lessons:
                replays = np.interp(agreement or 0.0, _AGREEMENTS, _REPLAYS)
                self._study(policy_id, lessons, int(replays * len(lessons)))
                if self.phase == IMITATING:
                    publish(self.algo, policy_id)
        self.taught += steps * (self.phase == IMITATING)

    def _learn_from_data(self, steps: int) -> None:
        algo, settings = self.algo, self.settings
        if is_copying := self.phase == IMITATING:
            steps = min(-(-settings.steps // _ROUNDS), _LONGEST_ROUND, settings.steps - self.taught)
        for policy_id, source in self.sources.items():
            if policy_id not in self._recordings:
                self._recordings[policy_id] = RecordedLessons(algo, policy_id, source)
            recording = self._recordings[policy_id]
            for done in range(0, steps, _PIECE):
                count = min(steps - done, _PIECE)
                self._study(policy_id, recording.take(count), count)
            if is_copying:
                publish(algo, policy_id)
                if held := recording.held_out.all():
                    loss = on_student(algo, policy_id, methodcaller("loss_on", held))
                    self._figures.setdefault("held_out_loss", {})[policy_id] = loss
        self.taught += steps * is_copying
        if is_copying and self._overfits():
            self.is_handed_over = True

    def _overfits(self) -> bool:
        latest, losses = self._figures.get("held_out_loss"), self._held_out_losses
        if latest and all(own.passes for own in self._recordings.values()):
            losses.append(fmean(latest.values()))
        return len(losses) > _PATIENCE and min(losses) < min(losses[-_PATIENCE:])

    def note(self, result: Mapping[str, Any]) -> None:
        """An iteration has ended, whose return the fade follows."""
        steps, self._iteration_steps = self._iteration_steps, 0
        if self.phase == FADING and self.fade.steps:
            self.fade.note(trained_return_in(result, self.algo.config), steps, self.settings.fade)

    def figures(self) -> dict[str, Any]:
        """For a result. With several students, their mean, and each under "policies"."""
        found: dict[str, Any] = {"phase": self.phase, "penalty": self.penalty}
        found |= (
            {"teacher_share": self._told[0][0] or 0.0} if self._told and self.has_teacher else {}
        )
        for name, by_policy in self._figures.items() if self.phase != DONE else ():
            found[name] = fmean(by_policy.values())
            for policy_id, value in by_policy.items() if len(self.sources) > 1 else ():
                found.setdefault("policies", {}).setdefault(policy_id, {})[name] = value
        return found

    def get_state(self) -> dict[str, Any]:
        return {
            "taught": self.taught,
            "is_handed_over": self.is_handed_over,
            "fade": asdict(self.fade),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.taught, self.fade = state["taught"], Fade(**state["fade"])
        # Some checkpoints have the step of the hand-over in place of the flag.
        self.is_handed_over = state.get("is_handed_over", state.get("handed_over_at") is not None)
        self._told, self._iteration_steps = None, 0
