"""The keys of `imitate`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from rllib_ext.errors import SettingError, suggestion
from rllib_ext.validation import Positive, validate_section, whole_path

from ..heuristics import as_script
from ..refusals import algorithm_name
from ..trainees import trains

#: The attribute of a config that holds them, as a mapping.
IMITATE = "_rllib_ext_imitate"
_MINARI = "minari:"
#: The default `steps`, of a teacher and of data.
_TAUGHT_STEPS, _RECORDED_STEPS = 40_000, 800_000


@dataclass
class Imitate:
    """The keys of `imitate`.

    Attributes:
        teacher: A heuristic or the path of an exported policy, or a mapping from policy ids to one.
        data: In place of a teacher, a folder of recorded play or `minari:DATASET_ID`, or a mapping
            from policy ids to one.
        steps: The length of the first phase. With a teacher, it counts the environment's steps and
            is 40,000 unless set. With `data`, it counts recorded steps, repeats included, and is
            800,000 unless set.
        fade: The environment's steps after the hand-over in which the penalty falls to nothing,
            if the return holds up.
        penalty: The weight, at the hand-over, of the penalty for differing from the teacher.
        lr: The learning rate at which copying starts. The algorithm keeps its own.
    """

    teacher: Annotated[Any, Field(description="a heuristic")] = None
    data: Annotated[Any, Field(description="a folder")] = None
    steps: Positive = 0
    fade: Annotated[int, Field(ge=0, description="a number of steps")] = 200_000
    penalty: Annotated[float, Field(ge=0, allow_inf_nan=False, description="a number from 0")] = 1.0
    lr: Annotated[float, Field(gt=0, allow_inf_nan=False, description="a positive number")] = 5e-3

    def __post_init__(self) -> None:
        self.steps = self.steps or (_RECORDED_STEPS if self.teacher is None else _TAUGHT_STEPS)

    def by_policy(self, config: Any) -> dict[str, Any]:
        """The teacher or the data of each policy that has one."""
        key, given = ("data", self.data) if self.teacher is None else ("teacher", self.teacher)
        learners = sorted(filter(trains(config), config.policies))
        if not isinstance(given, dict):
            return dict.fromkeys(learners, given)
        for name in given.keys() - set(learners):
            raise SettingError(
                f"imitate.{key} names {name!r}, which is no policy that is trained. "
                f"{suggestion(name, learners)}"
            )
        return given


def set_imitation(config: Any, given: Any) -> None:
    if given:
        if not isinstance(given, Mapping):
            raise SettingError(f"imitate must be a mapping with teacher or data, not {given!r}.")
        validate_section(Imitate, given, "imitate")
        keys = [key for key in ("teacher", "data") if given.get(key)]
        if len(keys) != 1:
            raise SettingError("imitate needs either a teacher or data, and not both.")
        own, convert = given[keys[0]], as_script if keys == ["teacher"] else data_source
        own = {k: convert(v) for k, v in own.items()} if isinstance(own, Mapping) else convert(own)
        stored = {**given, "teacher": None, "data": None, keys[0]: own}
        # With the defaults, which a later release may change under a run that is resumed.
        setattr(config, IMITATE, vars(Imitate(**stored)))
    if hasattr(config, IMITATE):
        if (name := algorithm_name(config)) not in ("PPO", "APPO", "IMPALA"):
            raise SettingError(f"imitate works with PPO, APPO and IMPALA, not with {name}.")
        settings_of(config).by_policy(config)


def data_source(data: Any) -> str:
    return str(data) if str(data).startswith(_MINARI) else whole_path(data, "imitate.data")


def settings_of(config: Any) -> Imitate:
    return Imitate(**getattr(config, IMITATE))
