"""`replay_buffer_config`, also as RLlib's former DQN and SAC had it."""

from typing import Any

from rllib_ext.errors import SettingError, suggestion

KINDS = [
    f"{agents}{kind}EpisodeReplayBuffer"
    for agents in ("", "MultiAgent")
    for kind in ("", "Prioritized")
]
_FORMER_KINDS = [kind.replace("Episode", "") for kind in KINDS]
_KEYS = ("type", "capacity", "alpha", "beta", "metrics_num_episodes_for_smoothing")
_RENAMED = {"prioritized_replay_alpha": "alpha", "prioritized_replay_beta": "beta"}
#: Former keys, with the values that ask for what happens anyway.
_HARMLESS = {
    "prioritized_replay_eps": 1e-6,
    "replay_sequence_length": 1,
    "storage_unit": "timesteps",
    "worker_side_prioritization": False,
}


def replay_settings(config: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    """In today's terms. A buffer class of the user's own keeps whatever it is given."""
    given = config.replay_buffer_config
    kind = given.get("type")
    path = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else str(kind)
    module, _, name = path.rpartition(".")
    if module and not module.startswith("ray.rllib."):
        return dict(given)
    if name not in KINDS + _FORMER_KINDS:
        raise SettingError(
            f"replay_buffer_config cannot have the type {name!r}. {suggestion(name, KINDS)}"
        )
    settings = {
        _RENAMED.get(key, key): given[key]
        for key in sorted(given, key=_RENAMED.__contains__)
        if key not in _HARMLESS or given[key] != _HARMLESS[key]
    }
    needs_episodes = config._learner_connector or config.model_config.get("use_lstm")
    for key in () if needs_episodes else settings.keys() - _KEYS:
        raise SettingError(f"replay_buffer_config cannot have {key!r}. {suggestion(key, _KEYS)}")
    if config.model_config.get("use_lstm") and "Prioritized" in name:
        if any(given.get(key) != defaults[key] for key in ("type", "alpha", "beta")):
            raise SettingError(
                "With use_lstm, RLlib's prioritized buffers fail. In replay_buffer_config, set "
                "the type 'EpisodeReplayBuffer'."
            )
        name, settings = "", {k: v for k, v in settings.items() if k not in ("alpha", "beta")}
    agents, prioritized = (
        "MultiAgent" * config.is_multi_agent,
        "Prioritized" * ("Prioritized" in name),
    )
    return settings | {"type": f"{agents}{prioritized}EpisodeReplayBuffer"}
