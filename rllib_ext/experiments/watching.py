"""Follows a trial's learning and its workers' environments, for advice and for the report."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from rllib_ext.rllib.api_stack import has_fast_sampler
from rllib_ext.rllib.heuristics import shared_options
from rllib_ext.rllib.imitation.phases import DONE
from rllib_ext.rollout.info_numbers import InfoNumbers, Sums, means

from . import advice
from .advice import Advice
from .history import phase_of

#: In seconds, the time between two readings of the workers' infos, and of their surveys.
_INFO_GAP, _SURVEY_GAP = 0.5, 10
#: A worker's policy makes so many steps before what never varied is named.
_LEAST_STEPS = 1000


class Watcher:
    def __init__(self, algo: Any) -> None:
        self.algo = algo
        #: What learning has shown stays, while an environment may yet prove its advice wrong.
        self.on_learning, self.on_environments = Advice(), Advice()
        self._floats: dict[str, int] = {}
        self._read_at = self._surveyed_at = -math.inf
        self._from_workers(_take_infos)

    @property
    def advice(self) -> Advice:
        return self.on_environments | self.on_learning

    def info_means(self, at_once: bool) -> dict[str, dict[str, float]]:
        """Since the last that were given. It gives none while those are recent."""
        if time.monotonic() - self._read_at < _INFO_GAP and not at_once:
            return {}
        self._read_at = time.monotonic()
        return means(sums for own in self._from_workers(_take_infos) for sums in own)

    def update(self, history: Sequence[Mapping[str, Any]], at_once: bool) -> None:
        is_early = history[-1]["iteration"] in (1, 2, 4, 8, 16)
        if at_once or is_early or time.monotonic() - self._surveyed_at >= _SURVEY_GAP:
            self._surveyed_at = time.monotonic()
            self._survey()
        if history[-1].get("imitation", {}).get("phase", DONE) != DONE:
            return  # A teacher's pull looks like a collapse of entropy, or like too large steps.
        # Nor can returns be compared across phases.
        history = [own for own in history if phase_of(own) == phase_of(history[-1])]
        for policy in history[-1]["learning"]:
            found = advice.on_learning(history, policy, self._floats.get(policy))
            self.on_learning = self._of(policy, found) | self.on_learning

    def _survey(self) -> None:
        by_worker = []
        for own in self._from_workers(_surveyed):
            self._floats |= {policy: floats for policy, (_, floats) in own.items()}
            parts = (self._of(policy, found) for policy, (found, _) in own.items())
            by_worker.append({key: text for part in parts for key, text in part.items()})
        self.on_environments = {
            key: text
            for found in by_worker
            for key, text in found.items()
            if "select " in key or all(key in other for other in by_worker)
        }

    def _of(self, policy: str, found: Advice) -> Advice:
        prefix = f"Policy {policy}: " * self.algo.config.is_multi_agent
        return {prefix + key: prefix + text for key, text in found.items()}

    def _from_workers(self, function: Any) -> list[Any]:
        if not has_fast_sampler(self.algo.config):
            return []
        group = self.algo.env_runner_group
        is_local = not group.num_remote_workers()
        return list(group.foreach_env_runner(function, local_env_runner=is_local))


def _take_infos(worker: Any) -> list[Sums]:
    """It also starts the watching, in a worker that is new."""
    if not (collector := worker.collector):
        return []
    collector.start_surveys()
    collector.info_numbers = numbers = collector.info_numbers or InfoNumbers(exact=False)
    return list(numbers.take())


def _surveyed(worker: Any) -> dict[str, tuple[Advice, int]]:
    options, trained = shared_options(worker.config), worker.config.policies_to_train
    return {
        policy: (advice.on_environment(own, options, _LEAST_STEPS), advice.continuous_actions(own))
        for policy, own in (worker.collector.surveys if worker.collector else {}).items()
        if trained is None or callable(trained) or policy in trained
    }
