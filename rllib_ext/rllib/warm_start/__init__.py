"""`init_from`: starts a new run from old weights, which are matched by the names of fields."""

from collections.abc import Mapping
from typing import Any

from rllib_ext.errors import SettingError
from rllib_ext.rollout.return_scale import ReturnScale

from ..stacks import stack_of
from ..trainees import learned_ids
from ..units import standardizes
from .loading import rewritten
from .settings import inherit
from .sources import Origin, contents_of, origins
from .transfer import transfer

__all__ = ["inherit_settings", "start_from"]


def start_from(algo: Any, source: str | Mapping[str, str]) -> list[str]:
    """Load old weights into an algorithm that has just been set up, so that it acts as they did.

    Args:
        algo: Its learners, its target networks and all its workers get the weights.
        source: A run or a checkpoint, or one for each policy. `PATH#ID` names one of its policies.

    Returns:
        The lines that say what was kept, added and dropped.

    Raises:
        SettingError: If a new policy cannot act as the old one. The message names what to change.
    """
    found, scales = origins(algo.config, source), dict[str, ReturnScale]()
    alike: dict[tuple[str, ...], list[str]] = {}
    for policy_id, origin in found.items():
        try:
            scales[policy_id], notes = _return_scale(origin, algo.config)
            with rewritten(algo, policy_id) as policy:
                notes = transfer(origin.contents(), contents_of(policy, algo.config)) + notes
        except SettingError as error:
            raise SettingError(f"init_from cannot start from {origin}. {error}") from None
        alike.setdefault((str(origin), *notes), []).append(policy_id)
    stack_of(algo.config).set_return_scales(algo, scales)
    lines = []
    for (name, *notes), policy_ids in alike.items():
        lines += [f"Started {', '.join(policy_ids)} from {name}.", *(f"  {own}" for own in notes)]
    if fresh := [key for key in learned_ids(algo.config) if key not in found]:
        lines.append(f"Started {', '.join(fresh)} from nothing, as init_from names no source.")
    return lines


def _return_scale(origin: Origin, config: Any) -> tuple[ReturnScale, list[str]]:
    scale = origin.saved.return_scale(origin.policy_id)
    if scale.steps and not standardizes(config):
        raise SettingError("Its values are standardised. Set the option 'standardize' to true.")
    is_raw = standardizes(config) and not scale.adapts
    return scale, ["Its values were not standardised, and stay so."] * is_raw


def inherit_settings(
    config: Any, source: str | Mapping[str, str], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Take the backbone's settings and the options that the user has not set from the old model.

    Args:
        config: For the entity model, with its heuristics among its policies. It is changed in
            place. Where it has chosen settings, those that it takes join them.
        source: As for `start_from`.
        options: Those of the entity model that were given or chosen.

    Returns:
        `options`, with those that it takes.
    """
    found = {str(own): own for own in origins(config, source).values()}
    sources = [own for own in (origin.contents() for origin in found.values()) if own.is_built_in]
    return inherit(config, sources, options) if sources else dict(options)
