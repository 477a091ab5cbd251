"""Where learning starts, and how it is led on: `init_from`, `imitate` and `curriculum`."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from rllib_ext.errors import SettingError
from rllib_ext.validation import whole_path

from .curriculum import CURRICULUM, Curriculum, set_curriculum
from .imitation.phases import Imitation
from .imitation.settings import IMITATE, set_imitation, settings_of
from .warm_start import start_from
from .warm_start.sources import origins

Source = str | os.PathLike[str]
#: The attribute of a config that names the weights to start from, until they are loaded.
INIT_FROM = "_rllib_ext_init_from"
#: The key of a result that says whether a teacher or an earlier stage had a part in its returns.
IS_ASSISTED = "is_assisted"


def set_guidance(config: Any, imitate: Any, init_from: Any, curriculum: Any) -> None:
    """What is not given stays as the config has it."""
    set_imitation(config, imitate)
    set_curriculum(config, curriculum)
    if isinstance(init_from, Mapping) and init_from:
        setattr(
            config, INIT_FROM, {key: whole_path(own, "init_from") for key, own in init_from.items()}
        )
    elif init_from:
        setattr(config, INIT_FROM, whole_path(init_from, "init_from"))


def require_fast_sampler(config: Any, obstacle: str) -> None:
    for name, attribute in (("imitate", IMITATE), ("curriculum", CURRICULUM)):
        if hasattr(config, attribute):
            raise SettingError(f"{name} needs the fast sampler, which {obstacle} rules out.")


def require_sources(config: Any) -> None:
    """So that a wrong path shows before a cluster starts."""
    if hasattr(config, INIT_FROM):
        origins(config, getattr(config, INIT_FROM))
    if hasattr(config, IMITATE) and (settings := settings_of(config)).data:
        for source in settings.by_policy(config).values():
            if os.path.isabs(source) and not os.path.exists(source):
                raise SettingError(f"imitate.data: {source} does not exist.")


class Guidance:
    """That of one algorithm, whose `Supervisor` calls it."""

    def __init__(self, algo: Any) -> None:
        self.algo = algo
        self.guides: dict[str, Imitation | Curriculum] = {}
        #: False where a caller adds to each result first, and then calls `judge` itself.
        self.judges_results = True
        #: What `init_from` kept, added and dropped, as lines.
        self.started_from: list[str] = []
        self._restarts: int | None = None

    def start(self) -> None:
        algo, config = self.algo, self.algo.config
        # A checkpoint holds the config, and must open when those weights are gone.
        if source := vars(config).pop(INIT_FROM, None):
            self.started_from = start_from(algo, source)
            print(*self.started_from, sep="\n", file=sys.stderr)  # A trial's is muted.
        if hasattr(config, IMITATE):
            self.guides["imitation"] = Imitation(algo)
        if hasattr(config, CURRICULUM):
            self.guides["curriculum"] = curriculum = Curriculum(algo)
            curriculum.start()

    def training_step(self, own: Callable[[], Any]) -> Any:
        curriculum, imitation = map(self.guides.get, ("curriculum", "imitation"))
        if isinstance(curriculum, Curriculum):
            groups = filter(None, (self.algo.env_runner_group, self.algo.eval_env_runner_group))
            restarts = sum(group.num_remote_worker_restarts() for group in groups)
            if restarts != self._restarts:  # A new worker knows only its config.
                self._restarts = restarts
                curriculum.tell_workers()
        return imitation.training_step(own) if isinstance(imitation, Imitation) else own()

    def after_iteration(self, result: dict[str, Any]) -> None:
        for name, guide in self.guides.items():
            guide.note(result)
            result[name] = guide.figures()
        if self.guides:
            result[IS_ASSISTED] = any(guide.assists for guide in self.guides.values())
        if self.judges_results:
            self.judge(result)

    def judge(self, result: dict[str, Any]) -> None:
        curriculum, imitation = map(self.guides.get, ("curriculum", "imitation"))
        if isinstance(curriculum, Curriculum):
            curriculum.judge(result, counters_only=bool(imitation and imitation.assists))

    def get_state(self) -> dict[str, Any]:
        return {name: guide.get_state() for name, guide in self.guides.items()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        for name in self.guides.keys() & state.keys():
            self.guides[name].set_state(state[name])
