"""Which old policy each new one starts from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rllib_ext.errors import SettingError, suggestion

from ..checkpoints import path_of
from ..refusals import algorithm_name
from ..saved import Saved
from ..self_play import Matchmaker
from ..trainees import learned_ids, trained_ids
from .contents import Contents

#: These have the same networks.
_ON_POLICY = ("PPO", "APPO", "IMPALA")
#: Between a path and the id of one of its policies.
_WHICH = "#"


@dataclass(frozen=True)
class Origin:
    saved: Saved
    policy_id: str

    def __str__(self) -> str:
        return f"{self.saved.folder}{_WHICH}{self.policy_id}"

    def contents(self) -> Contents:
        return contents_of(self.saved.policy(self.policy_id), self.saved.config)


def contents_of(policy: Any, config: Any) -> Contents:
    """Of an RLModule, or of a ModelV2 `Policy`."""
    if config.enable_rl_module_and_learner:
        return Contents(policy, config.normalize_actions)
    return Contents(policy.model, policy.config["normalize_actions"], policy.get_session())


def origins(config: Any, source: Any) -> dict[str, Origin]:
    """By the id of a new policy. One that a mapping leaves out has none."""
    learned = learned_ids(config)
    if not isinstance(source, Mapping):
        opened = _opened(source, config)
        return {key: _origin(*opened, key, _learner_of(config, key)) for key in learned}
    for key in (key for key in source if key not in learned):
        raise SettingError(f"init_from names no learned policy {key!r}. {suggestion(key, learned)}")
    found = {key: _origin(*_opened(own, config), key, key) for key, own in source.items()}
    learners = {key: key if key in found else _learner_of(config, key) for key in learned}
    return {key: found[own] for key, own in learners.items() if own in found}


def _opened(source: Any, config: Any) -> tuple[Saved, str | None]:
    wanted, path = None, path_of(source)
    if path is None:
        raise SettingError(f"init_from must be a run's or a checkpoint's path, not {source!r}.")
    if _WHICH in path.name and not path.exists():
        name, _, wanted = path.name.rpartition(_WHICH)
        path = path.with_name(name)
    saved = Saved(path)
    old, new = algorithm_name(saved.config), algorithm_name(config)
    if old != new and not (old in _ON_POLICY and new in _ON_POLICY):
        raise SettingError(
            f"init_from cannot start {new} from {old}, whose networks are others. Set the "
            f"algorithm to {old}, or export the old policy and imitate it."
        )
    if saved.config.observation_filter != "NoFilter" or saved.config._env_to_module_connector:
        raise SettingError(
            f"init_from cannot carry what the 'observation_filter' or 'env_to_module_connector' of "
            f"{saved.folder} has learned. Use RLlib's algo.restore for that checkpoint."
        )
    return saved, wanted


def _origin(saved: Saved, wanted: str | None, key: str, learner: str) -> Origin:
    known = learned_ids(saved.config)
    wanted = wanted or next((own for own in (key, learner) if own in known), None)
    if wanted is None and len(trained_ids(saved.config)) > 1:
        raise SettingError(
            f"init_from has the policies {sorted(known)}, and none is {key!r}. Give a source for "
            f"each policy, as in {{{key}: PATH{_WHICH}{min(known)}}}."
        )
    return Origin(saved, saved.policy_id(wanted))


def _learner_of(config: Any, key: str) -> str:
    """For a snapshot of self-play, the policy that it is a copy of."""
    mapping = config.policy_mapping_fn
    if isinstance(mapping, Matchmaker) and key not in trained_ids(config):
        for side in range(len(mapping.sides)):
            if key in mapping.pool(side):
                return mapping.learner(side)
    return key
