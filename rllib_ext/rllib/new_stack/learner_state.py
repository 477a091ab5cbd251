"""What RLlib's learners learn or count, but leave out of their checkpoints."""

from typing import Any

import torch

#: By a learner's attribute, the setting that gives its first value for each module.
_COEFFICIENTS = {"curr_kl_coeffs_per_module": "kl_coeff", "curr_log_alpha": "initial_alpha"}
#: When each module's target network was last updated.
_COUNTERS = ("last_update_ts_by_mid", "_last_update_ts_by_mid")


def learner_state(learner: Any) -> dict[str, Any]:
    state: dict[str, Any] = {name: dict(getattr(learner, name, {})) for name in _COUNTERS}
    for name, setting in _COEFFICIENTS.items():
        state[name] = {
            module_id: (_setting(learner, module_id, setting), value.item())
            for module_id, value in getattr(learner, name, {}).items()
        }
    return state


@torch.no_grad()
def set_learner_state(learner: Any, state: dict[str, Any], steps: int) -> None:
    """A coefficient whose setting has changed, as under PBT, starts from the new value."""
    for name in _COUNTERS:
        getattr(learner, name, {}).update(state[name])
    for name, setting in _COEFFICIENTS.items():
        for module_id, (first, value) in state[name].items() if hasattr(learner, name) else ():
            if module_id in learner.module and first == _setting(learner, module_id, setting):
                getattr(learner, name)[module_id].fill_(value)
    if (schedulers := getattr(learner, "entropy_coeff_schedulers_per_module", None)) is not None:
        for module_id in learner.module.keys():  # noqa: SIM118 (it cannot be iterated)
            schedulers[module_id].update(timestep=steps)


def _setting(learner: Any, module_id: str, name: str) -> Any:
    return getattr(learner.config.get_config_for_module(module_id), name)
