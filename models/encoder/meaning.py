"""What a network's weights take observations and actions to mean.

Weights of the right shapes may still be for other fields or options, so checkpoints store this.
The most entities of a list, a mask and the `n` of a `Select` do not count: weights carry over.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING
from zlib import crc32

import numpy as np

from rllib_ext.actions import StructuredChoices
from rllib_ext.actions.choosers import Point
from rllib_ext.errors import FormatError
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Categories, Leaf, Numbers
from rllib_ext.ragged.lists import Characters, ListNode
from rllib_ext.ragged.paths import column_name

from .weights import Weights

if TYPE_CHECKING:
    from .network import EntityNetwork


def meaning_of(network: "EntityNetwork") -> dict[str, str]:
    """By each option, field and part of the action, what it is."""
    options = network.options
    names = ["width", "position", "attention_layers"] + ["attention_heads"] * bool(
        network.attention
    )
    names += ["history"] * (options.history > 1)
    meaning = {f"the option {name!r}": str(getattr(options, name)) for name in names}
    meaning |= {f"the input {name!r}": "present" for name in network.steps.previous}
    if network.attention and len(network.attention.lists) < len(network.outer_lists):
        names = [column_name(own.path) for own in network.attention.lists]
        meaning["the option 'forms'"] = f"attention among {sorted(names)}"
    if network.steps.agents:
        meaning["the option 'agent_id'"] = _short(np.array(network.steps.agents))
    if critic := network.steps.critic:
        hidden = np.array([column_name(own.path) for own in critic.columns])
        meaning["the options 'critic' and 'critic_only'"] = _short(hidden)
    for path, node in walk(network.layout.root):
        name = column_name(path)
        if network.choices.is_mask(path):
            continue
        if isinstance(node, Characters):
            meaning[name] = f"Text of {_short(np.array(list(node.alphabet)))}"
        elif isinstance(node, ListNode):
            meaning[name] = "a list"
        elif isinstance(node, Leaf):
            encoder = network.described.get(path)
            meaning[name] = _leaf(node) + (f" ({encoder})" if encoder else "")
    for path, origin in network.origins.items():
        meaning[f"the option 'relative' of {column_name(path)}"] = origin
    if isinstance(network.choices, StructuredChoices):
        return meaning | _structure(network.choices)
    for restriction in network.choices.restrictions:
        meaning[restriction.part.name] = (
            _leaf(restriction.part.leaf)
            if restriction.target is None
            else f"a Select from {column_name(restriction.target)}"
        )
    return meaning


def _structure(choices: StructuredChoices) -> dict[str, str]:
    meaning = {}
    for own in choices.tree.singles:
        what = _leaf(own.part.leaf)
        if isinstance(own, Point):
            what = f"a Select from {', '.join(column_name(target.path) for target in own.targets)}"
        whose = "" if own.within is None else f" for each of {column_name(own.within)}"
        seen = ", and seen by later ones" * own.is_seen
        meaning[own.part.name] = f"{what}{whose}, as part {own.number}{seen}"
    return meaning


def _leaf(leaf: Leaf) -> str:
    if isinstance(leaf, Numbers):
        low, high = (_short(bound.astype(np.float32)) for bound in leaf.effective_bounds)
        kind = "floats" if leaf.stored_dtype.kind == "f" else "integers"
        return f"a Box of {kind}, shaped {leaf.shape}, scaled from {low} to {high}"
    if isinstance(leaf, Categories):
        return f"{_short(leaf.counts)} categories from {_short(leaf.starts)}, shaped {leaf.shape}"
    return str(leaf)


def _short(array: np.ndarray) -> str:
    values = array.ravel().tolist()
    if len(set(values)) == 1:
        return str(values[0])
    return str(values) if len(values) <= 8 else f"{values[:4]}... #{crc32(repr(values).encode()):x}"


def require_meaning(stored: Mapping[str, str], own: Mapping[str, str]) -> None:
    changes = [
        f"{name} was {stored.get(name, 'absent')}, and is {own.get(name, 'absent')} here"
        for name in {**stored, **own}
        if stored.get(name) != own.get(name)
    ]
    if changes:
        more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
        what = {"obs": "another space of observations", "act": "another space of actions"}.get(
            changes[0][:3], "other options"
        )
        raise FormatError(f"The checkpoint is for {what}: {'; '.join(changes[:3])}{more}.")


def require_format_1_checksums(stored: list[int], network: "EntityNetwork") -> None:
    """An RLModule's state of format 1 holds only a checksum of each space."""
    weights = network.weights
    constants = {k: v for k, v in weights.constants.items() if k != network.head.floor}
    constants |= _format_1_scaling(network)
    scaling = sorted((name, value.tolist()) for name, value in constants.items())
    shapes = sorted((name, initial.shape) for name, initial in weights.trainable.items())
    fields = [(field.path, field.width) for field in network.root.fields if hasattr(field, "path")]
    actions = [
        (
            restriction.part.path,
            str(restriction.part.leaf) if restriction.target is None else restriction.target,
        )
        for restriction in network.choices.restrictions
    ]
    own = {"observations": (scaling, shapes, fields), "actions": actions}
    for checksum, (which, facts) in zip(stored, own.items(), strict=True):
        if checksum != crc32(repr(facts).encode()):
            raise FormatError(f"The checkpoint is for another space of {which}, or other options.")


def _format_1_scaling(network: "EntityNetwork") -> dict[str, np.ndarray]:
    """The constants by which that format scaled numbers. They are part of its checksum."""
    weights = Weights()
    for path, leaf in network.numbers.items():
        own, bounded = weights.under(column_name(path)), leaf.bounded.ravel()
        low, high = (bound.ravel() for bound in leaf.effective_bounds)
        centre, scale = (low + high) / 2, 2 / np.where(high > low, high - low, 2.0)
        dtype = "float32" if np.can_cast(leaf.stored_dtype, np.float32) else "float64"
        if centre.any():
            own.constant("centre", centre, dtype)
        if (scale != 1).any():
            own.constant("scale", scale, dtype)
        if bounded.any():
            own.constant("bounded", bounded, "bool")
    return weights.constants
