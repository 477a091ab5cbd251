"""Actions as policies make them, and as environments take them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_ext.errors import SpaceError
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Categories, Leaf, Numbers, Selection
from rllib_ext.ragged.node import BadValue, Node
from rllib_ext.ragged.paths import FieldName, Path, field_name, subscripts
from rllib_ext.ragged.records import Record
from rllib_ext.ragged.spaces import ACTION_ADVICE, describe

from .kinds import ActionPart, DiscretePart, part_for


class ActionLayout:
    """Translates between an action space and the plain one that RLlib's distributions handle."""

    def __init__(self, space: Any, select: Mapping[str, FieldName] | None = None) -> None:
        """`select` makes Discrete parts, by name, pick from lists as a `Select` would."""
        self.root = space if isinstance(space, Node) else describe(space, root_name="action")
        for name, target in (select or {}).items():
            self.root = _selecting(self.root, name.split(".") if name else [], field_name(target))
        self.parts: list[ActionPart] = []
        for path, node in walk(self.root):
            if isinstance(node, Leaf):
                self.parts.append(part_for(path, node))
            elif not isinstance(node, Record):
                raise SpaceError(f"action{subscripts(path)} has no fixed size. {ACTION_ADVICE}")
        if not self.parts:
            raise SpaceError("The action space is empty.")
        #: Those that masks can narrow.
        self.discrete_parts = [part for part in self.parts if isinstance(part, DiscretePart)]
        #: Where each part's logits start, and the last one's end.
        self.edges = list(accumulate((part.width for part in self.parts), initial=0))
        #: False for weights of format 1, under which a Box with any open bound was only clipped.
        self.scales_open_boxes = True

    @property
    def width(self) -> int:
        """How many logits describe the whole action."""
        return self.edges[-1]

    @property
    def has_choices(self) -> bool:
        return bool(self.discrete_parts)

    def scales(self, part: ActionPart) -> bool:
        """Whether normalizing actions changes the numbers of `part`."""
        return self.scales_open_boxes or not part.is_open_ended

    def declared_parts(self) -> list[ActionPart]:
        """In the space's own order, which `gymnasium.spaces.flatten` follows."""
        by_path = {part.path: part for part in self.parts}
        return [by_path[path] for path, _ in declared_leaves(self.root)]

    def policy_space(self, parts: Sequence[spaces.Space[Any]] | None = None) -> spaces.Space[Any]:
        """The space with no `start` and no axis but one, or the same nesting of other `parts`."""

        def build(plain: Any) -> spaces.Space[Any]:
            if isinstance(plain, dict):
                return spaces.Dict({key: build(item) for key, item in plain.items()})
            return spaces.Tuple(map(build, plain)) if isinstance(plain, tuple) else plain

        return build(self.nest(parts or [part.policy_space() for part in self.parts]))

    def nest(self, leaves: Sequence[Any], for_env: bool = False) -> Any:
        """One value for each part, in the dicts and tuples of the space. RLlib needs plain keys."""
        if isinstance(self.root, Leaf):
            return leaves[0]
        return _join(self.root, iter([[leaf] for leaf in leaves]), 1, plain=not for_env)[0]

    def leaves(self, nested: Any) -> list[Any]:
        """The inverse of `nest`."""
        found = []
        for part in self.parts:
            value = nested
            for key in part.path:
                value = value[key]
            found.append(value)
        return found

    def split(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        """One action for each agent, from `ActionPart.to_env` of each part."""
        leaves = [
            array.tolist()
            if isinstance(part.leaf, Categories) and not part.leaf.shape
            else [array[index, ...] for index in range(len(array))]
            for part, array in zip(self.parts, arrays, strict=True)
        ]
        return _join(self.root, iter(leaves), len(arrays[0]))

    def stack(self, actions: Sequence[Any]) -> list[np.ndarray]:
        """The inverse of `split`. Raises `BadValue` for an action that is not in the space."""
        columns: list[np.ndarray] = []
        self.root.pack(actions, columns)
        arrays = [part.leaf.widen(c) for part, c in zip(self.parts, columns, strict=True)]
        for part, array in zip(self.parts, arrays, strict=True):
            if isinstance(leaf := part.leaf, Numbers):
                try:
                    leaf.require(
                        (array >= leaf.low) & (array <= leaf.high) & np.isfinite(array), array
                    )
                except BadValue as fault:
                    raise BadValue(fault.index, fault.reason, (*part.path, *fault.keys)) from None
        return arrays

    def to_env(
        self, actions: Sequence[np.ndarray], normalize: bool, clip: bool
    ) -> list[np.ndarray]:
        """`ActionPart.to_env` of each part."""
        return [
            part.to_env(array, scale=normalize and self.scales(part), clip=normalize or clip)
            for part, array in zip(self.parts, actions, strict=True)
        ]


def declared_leaves(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """What is no `Record` under `node`, in the order in which its space has it."""
    if not isinstance(node, Record):
        yield path, node
        return
    fields = node.children()
    for key in node.declared or fields:
        if key in fields:
            yield from declared_leaves(fields[key], (*path, key))


def _selecting(node: Node, keys: list[str], target: str) -> Node:
    if not keys and isinstance(node, Categories) and not node.shape and not node.starts:
        return Selection((), node.dtype, node.counts, node.starts, target)
    if not keys or not isinstance(node, Record) or keys[0] not in map(str, node.names):
        raise SpaceError(
            "The option 'select' must name a part of the action that is a Discrete from 0."
        )
    fields = [
        _selecting(field, keys[1:], target) if str(name) == keys[0] else field
        for name, field in node.children().items()
    ]
    return replace(node, fields=tuple(fields))


def _join(node: Node, leaves: Iterator[list[Any]], count: int, plain: bool = False) -> list[Any]:
    if isinstance(node, Record):
        parts = [_join(field, leaves, count, plain) for field in node.fields]
        return node.join(parts, count, plain)
    return next(leaves)
