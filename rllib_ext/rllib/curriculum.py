"""Stages of `env_config`, each of which lasts until the results say so."""

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from ray.rllib.utils import metrics as keys

from rllib_ext.errors import SettingError
from rllib_ext.validation import Section, validate

from .environments import first_seed
from .goals import STEPS, TRAINED_RETURN, Goals, require_reportable, trained_return_in

#: The attribute of a config that holds its "stages", and the settings that the last one "hides".
CURRICULUM = "_rllib_ext_curriculum"
#: Each stage's environments get seeds that are so much greater than those of the one before.
_SEEDS_APART = 100_003


class Stage:
    """The keys of one stage.

    Attributes:
        env_config: The environment's settings in this stage, laid over the config's `env_config`.
        until: The results at which the stage ends, written as in `stop`. `curriculum/steps` counts
            the steps of this stage. Every stage needs it but the last, which must not have it.
    """

    env_config: Section
    until: Section


def set_curriculum(config: Any, stages: Any) -> None:
    """The config's own `env_config` becomes that of the last stage, which is the real problem."""
    if not stages:
        return
    if not isinstance(stages, list | tuple) or not all(isinstance(own, dict) for own in stages):
        raise SettingError(
            f"curriculum must be a list of stages, each with env_config and until, not {stages!r}."
        )
    for number, stage in enumerate(stages, 1):
        name = f"curriculum's stage {number}"
        validate(Stage, stage, f"{name} has no key", f"{name}: {{}}".format)
        if bool(_goals(stage, number).goals) == (number == len(stages)):
            raise SettingError(
                f"curriculum's stage {number} of {len(stages)}: each stage but the last needs "
                "'until', and the last has none. Add an empty stage for the plain env_config."
            )
    base, last = _base(config), stages[-1].get("env_config", {})
    hidden = {key: base[key] for key in last if key in base}
    setattr(config, CURRICULUM, deepcopy({"stages": list(stages), "hides": hidden}))
    config.env_config = base | deepcopy(last)


def _goals(stage: Mapping[str, Any], number: int) -> Goals:
    return Goals(stage.get("until", {}), setting=f"curriculum's stage {number}: until")


def _base(config: Any) -> dict[str, Any]:
    """The `env_config` that its user gave."""
    if not (known := getattr(config, CURRICULUM, None)):
        return dict(config.env_config)
    last = known["stages"][-1].get("env_config", {})
    kept = {key: own for key, own in config.env_config.items() if key not in last}
    return kept | dict(known["hides"])


def stage_configs(config: Any) -> list[dict[str, Any]]:
    """The whole `env_config` of each stage."""
    stages = getattr(config, CURRICULUM, {}).get("stages", ())
    return [_base(config) | stage.get("env_config", {}) for stage in stages]


def stage_goals(config: Any) -> list[Goals]:
    stages = getattr(config, CURRICULUM, {}).get("stages", ())
    found = [_goals(stage, number) for number, stage in enumerate(stages, 1)]
    for name in (name for own in found for name in own.goals):
        require_reportable(name, config)
    return found


class Curriculum:
    def __init__(self, algo: Any) -> None:
        self.algo, self.goals = algo, stage_goals(algo.config)
        #: From 0. Then the episodes that have ended in it, and the iteration and step before it.
        self.stage = self.episodes = self.first_iteration = self.first_step = 0
        self._steps = 0

    @property
    def is_settled(self) -> bool:
        """Whether the results' means hold only episodes of this stage, and enough of them."""
        return bool(self.episodes >= self.algo.config.metrics_num_episodes_for_smoothing)

    @property
    def assists(self) -> bool:
        return self.stage < len(self.goals) - 1 or not self.is_settled

    def note(self, result: Mapping[str, Any]) -> None:
        sampled = result.get(keys.ENV_RUNNER_RESULTS, {})
        self.episodes += max(0, sampled.get(keys.NUM_EPISODES, 0))  # NaN counts as none.
        self._steps = int(result.get(STEPS, 0)) - self.first_step

    def figures(self) -> dict[str, Any]:
        return {"stage": self.stage + 1, "stages": len(self.goals), "steps": self._steps}

    def judge(self, result: Mapping[str, Any], counters_only: bool) -> None:
        algo, config = self.algo, self.algo.config
        result, interval = dict(result), config.evaluation_interval
        if interval and algo.iteration // interval == self.first_iteration // interval:
            result.pop(keys.EVALUATION_RESULTS, None)  # They are of an earlier stage.
        if TRAINED_RETURN not in result:
            result[TRAINED_RETURN] = trained_return_in(result, config)
        if self.goals[self.stage].reached(result, counters_only or not self.is_settled):
            self.stage, self.episodes = self.stage + 1, 0
            self.first_iteration, self.first_step = algo.iteration, int(result.get(STEPS, 0))
            self.tell_workers()

    def start(self) -> None:
        """One worker tries all stages, so that a mistake in a late one shows now."""
        group = self.algo.env_runner_group
        first = group.healthy_worker_ids()[:1]
        for stage, env_config in enumerate(stage_configs(self.algo.config)[:-1]):
            group.foreach_env_runner(
                partial(_switch, stage, env_config),
                local_env_runner=not first,
                remote_worker_ids=first,
            )
        self.tell_workers()

    def tell_workers(self) -> None:
        algo = self.algo
        env_config = stage_configs(algo.config)[self.stage]
        algo.env_runner_group.foreach_env_runner(partial(_switch, self.stage, env_config))
        if algo.eval_env_runner_group:
            plain = algo.config.env_config
            own = algo.evaluation_config.env_config
            own = {key: own[key] for key in own if key not in plain or own[key] != plain[key]}
            switch = partial(_switch, self.stage, env_config | own)
            algo.eval_env_runner_group.foreach_env_runner(switch)

    def get_state(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("stage", "first_iteration", "first_step")}

    def set_state(self, state: Mapping[str, int]) -> None:
        vars(self).update(state, episodes=0)
        self.stage = min(self.stage, len(self.goals) - 1)
        self.tell_workers()


def _switch(stage: int, env_config: Mapping[str, Any], worker: Any) -> None:
    if worker.collector and worker.stage != stage:
        worker.switch_envs(env_config)
        worker.stage, seed = stage, first_seed(worker.config, worker.worker_index or 0)
        worker.collector.seed = None if seed is None else seed + stage * _SEEDS_APART
