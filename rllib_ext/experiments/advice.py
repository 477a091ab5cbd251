"""Says why a policy learns poorly, and what to do about it.

Each function gives sentences under keys, by which the same finding is known again.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from statistics import fmean, median
from typing import Any

import numpy as np

from rllib_ext.actions.kinds import FloatPart
from rllib_ext.models.options import Options
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Numbers
from rllib_ext.ragged.paths import Path, column_name, field_name
from rllib_ext.ragged.tables import SLOTS
from rllib_ext.rollout.survey import Survey

Advice = dict[str, str]

#: How many times smaller than a field's spread its differences must be, to be lost in it.
_LOST = 20
#: Only so many fields are compared with each other, and only those of at most so many numbers.
_MOST_FIELDS, _MOST_NUMBERS = 48, 4
#: Learning is judged by so many iterations.
_RECENT = 10


def on_environment(survey: Survey, options: Options, least_steps: int) -> Advice:
    """What never varied is named only after `least_steps`."""
    found = dict(_unreachable_rows(survey))
    if survey.steps >= least_steps:
        found |= dict(_constant_rewards(survey)) | dict(_constant_fields(survey, options))
        found |= dict(_wanting_relative(survey, options))
    return found


def _unreachable_rows(survey: Survey) -> Iterator[tuple[str, str]]:
    for name, target, n in survey.choices.reaches:
        if (longest := survey.longest[target]) > n:
            yield (
                f"select {name}",
                (
                    f"{column_name(target)} has had {longest} rows, but {name} can pick only from "
                    f"the first {n}. Raise the n of its Select, or leave it out."
                ),
            )


def _constant_rewards(survey: Survey) -> Iterator[tuple[str, str]]:
    # A constant reward still teaches where episodes differ in length.
    if len(survey.rewards) == 1 and (0 in survey.rewards or len(survey.lengths) < 2):
        yield (
            "rewards",
            (
                f"Every reward in {survey.steps:,} steps was {min(survey.rewards):g}, so no "
                "action looks better than another. Reward progress towards the goal, or start "
                "nearer to it."
            ),
        )


def _constant_fields(survey: Survey, options: Options) -> Iterator[tuple[str, str]]:
    paths = [
        survey.layout.columns[index].path
        for index, own in survey.unchanged.items()
        if own is not None
    ]
    names = [column_name(path) for path in paths if _is_read(path, survey, options)]
    if names:
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        yield (
            "constant fields",
            (
                f"Nothing changed in {', '.join(names[:8])}{more} in {survey.steps:,} steps. "
                "See that the environment updates what should change, and put the rest in the "
                "option 'ignore'."
            ),
        )


def _is_read(path: Path, survey: Survey, options: Options) -> bool:
    is_mask = survey.choices.is_mask(path)
    is_ignored = field_name(path) in map(field_name, options.ignore)
    return not (is_mask or is_ignored or path[-1:] == (SLOTS,))


def _wanting_relative(survey: Survey, options: Options) -> Iterator[tuple[str, str]]:
    """Fields that move far as a whole, while they stay near another field or their first row."""
    if (sample := survey.sample()) is None:
        return
    paths = (
        path
        for path, leaf in walk(survey.layout.root)
        if isinstance(leaf, Numbers) and 0 < leaf.size <= _MOST_NUMBERS
    )
    fields = {
        path: _rows(sample, survey.layout.index[path]) for path in islice(paths, _MOST_FIELDS)
    }
    origins = [path for path in fields if not sample.columns[survey.layout.index[path]].within]
    measured, wanted = set(map(field_name, options.relative)), dict[str, str]()
    for path, (values, owners) in fields.items():
        name = field_name(path)
        if len(values) < 16 or name in measured or not _is_read(path, survey, options):
            continue
        # Of two fields that are in no list, the earlier is the origin.
        earlier = origins[: origins.index(path)] if path in origins else origins
        candidates = {field_name(own): fields[own][0][owners] for own in earlier}
        candidates["0"] = values[np.searchsorted(owners, owners)]
        for origin, others in candidates.items():
            if others.shape == values.shape and _is_lost(values, values - others):
                wanted[name] = origin
                break
    if wanted:
        option = ", ".join(f"{name or repr(name)}: {origin}" for name, origin in wanted.items())
        yield (
            "relative",
            (
                "Some fields, such as timestamps or coordinates, range so widely that their "
                f"differences are lost. Set the option relative: {{{option}}}."
            ),
        )


def _rows(sample: RaggedBatch, index: int) -> tuple[np.ndarray, np.ndarray]:
    """A column's finite values, and the observation that each belongs to."""
    column, bounds = sample.columns[index], sample.bounds()
    values = sample.arrays[index].reshape(-1, column.size).astype(np.float64).clip(-1e38, 1e38)
    return values, np.repeat(np.arange(len(sample)), np.diff(bounds[column.within]))


def _is_lost(values: np.ndarray, differences: np.ndarray) -> bool:
    differences = differences[differences.any(axis=1)]
    if len(differences) < 8:
        return False
    wide, narrow = (
        np.ptp(np.quantile(x, (0.1, 0.9), axis=0), axis=0).sum() for x in (values, differences)
    )
    return bool(0 < narrow * _LOST < wide)


def continuous_actions(survey: Survey) -> int:
    parts = survey.choices.leaf_parts
    return sum(part.leaf.size for part in parts if isinstance(part, FloatPart))


def on_learning(history: Sequence[Mapping[str, Any]], policy: str, floats: int | None) -> Advice:
    """`floats` is the number of the policy's continuous actions, where that is known."""
    records = [own for own in history if policy in own.get("learning", {})]
    recent = [own["learning"][policy] for own in records[-_RECENT:]]
    kl, entropy, explained, loss = (
        [own[name] for own in recent if name in own]
        for name in ("kl", "entropy", "explained_variance", "value_loss")
    )
    known = (own["returns"].get(policy, own["returns"].get("")) for own in records)
    returns, found = [value for value in known if value is not None], {}
    # A policy that has found a good way is right to have moved there, and to be sure of it.
    has_gained = len(returns) > 3 and min(returns[3:][-_RECENT:]) > max(returns[:3])
    large = [value for value in kl if value > 0.2 * max(floats or 0, 1)]
    is_lost = len(returns) >= 5 and not has_gained and max(large, default=0) > max(floats or 0, 1)
    if len(large) > _RECENT // 2 or is_lost:
        found["kl"] = (
            f"The policy jumps: one update moved it by a KL divergence of {max(large):.1f}. "
            "Lower lr or num_epochs, or raise train_batch_size."
        )
    is_judged = floats is not None and len(entropy) >= 5 and not has_gained
    if is_judged and max(entropy[-3:]) < 0.02 - 2.5 * (floats or 0):
        found["entropy"] = (
            f"The entropy has collapsed to {entropy[-1]:.2g}, so the policy no longer explores. "
            "Raise entropy_coeff, or lower lr."
        )
    before, now = returns[-2 * _RECENT : -_RECENT], returns[-_RECENT:]
    is_rising = bool(before) and fmean(now) > max(before)
    # Returns that no longer vary leave nothing to explain.
    is_poor = len(explained) == _RECENT and median(explained) < 0.05 and median(loss or [1]) > 0.1
    if len(records) >= 2 * _RECENT and is_poor and not is_rising:
        found["critic"] = (
            f"The critic explains nothing: {median(explained):.0%} of the returns' variance. Raise "
            "vf_clip_param or vf_loss_coeff if you set them. Otherwise the observation may lack "
            "what the return depends on, such as the time left."
        )
    return found
