"""Actions as policies make them, and as environments take them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_ext.errors import SpaceError

from .layout import walk
from .leaves import Categories, Flags, Leaf, Numbers, Selection
from .node import BadValue, Node
from .paths import FieldName, Path, field_name, subscripts
from .records import Record
from .spaces import describe

#: The most choices in one discrete action.
MAX_CHOICES = 1_000_000


class ActionPart:
    """One leaf of an action space: discrete branches that count from 0, or a vector of floats."""

    def __init__(self, path: Path, leaf: Leaf) -> None:
        self.path, self.leaf = path, leaf
        self.name = f"action{subscripts(path)}"
        #: The choices of each branch; None for floats.
        self.counts: np.ndarray | None = None
        self.starts = np.zeros(leaf.size, np.int64)
        self.dtype = np.dtype(getattr(leaf, "dtype", leaf.stored_dtype))
        if isinstance(leaf, Categories):
            self.counts, self.starts = leaf.counts.ravel(), leaf.starts.ravel()
        elif isinstance(leaf, Flags):
            self.counts = np.full(leaf.size, 2)
        elif isinstance(leaf, Numbers) and self.dtype.kind != "f":
            self.starts = leaf.low.ravel().astype(np.int64)
            self.counts = (
                (leaf.high.ravel().astype(float) - self.starts + 1).clip(max=2**40).astype(int)
            )
        self._is_shifted = bool(self.starts.any())
        if self.counts is not None and self.counts.sum() > MAX_CHOICES:
            raise SpaceError(f"{self.name} is {leaf}, which has over {MAX_CHOICES} choices.")

    @property
    def width(self) -> int:
        """How many numbers describe its distribution: logits, or means and log deviations."""
        return 2 * self.leaf.size if self.counts is None else int(self.counts.sum())

    def policy_space(self) -> spaces.Space[Any]:
        leaf = self.leaf
        if self.counts is None:
            assert isinstance(leaf, Numbers)
            return spaces.Box(leaf.low.ravel(), leaf.high.ravel(), dtype=self.dtype.type)
        return spaces.MultiDiscrete(self.counts) if leaf.shape else spaces.Discrete(self.counts[0])

    def to_env(self, actions: np.ndarray, normalize: bool, clip: bool) -> np.ndarray:
        """A new array of shape (n, *shape), which an environment is free to change."""
        leaf = self.leaf
        if self._is_shifted:
            actions = actions.reshape(-1, leaf.size) + self.starts
        actions = actions.reshape(-1, *leaf.shape)
        if self.counts is None and (normalize or clip):
            assert isinstance(leaf, Numbers)
            if normalize and leaf.bounded.all():
                actions = leaf.low + (actions + 1.0) * (leaf.high - leaf.low) / 2.0
            actions = np.clip(actions, leaf.low, leaf.high)
        return actions.astype(self.dtype)


class ActionLayout:
    """Translates between an action space and the plain one that RLlib's distributions handle."""

    def __init__(self, space: Any, select: Mapping[str, FieldName] | None = None) -> None:
        """`select` makes Discrete parts, by name, pick from lists as a `Select` would."""
        self.root = space if isinstance(space, Node) else describe(space)
        for name, target in (select or {}).items():
            self.root = _selecting(self.root, name.split(".") if name else [], field_name(target))
        self.parts: list[ActionPart] = []
        for path, node in walk(self.root):
            if isinstance(node, Leaf):
                self.parts.append(ActionPart(path, node))
            elif not isinstance(node, Record):
                raise SpaceError(
                    f"action{subscripts(path)} has no fixed size. Build actions from Discrete, "
                    "MultiDiscrete, MultiBinary, Box, Select, Dict and Tuple."
                )
        if not self.parts:
            raise SpaceError("The action space is empty.")

    def policy_space(self, parts: Sequence[spaces.Space[Any]] | None = None) -> spaces.Space[Any]:
        """The space with no `start` and no axis but one, or the same nesting of other `parts`."""

        def build(plain: Any) -> spaces.Space[Any]:
            if isinstance(plain, dict):
                return spaces.Dict({key: build(item) for key, item in plain.items()})
            return spaces.Tuple(map(build, plain)) if isinstance(plain, tuple) else plain

        return build(self.nest(parts or [part.policy_space() for part in self.parts]))

    def nest(self, leaves: Sequence[Any]) -> Any:
        """One value for each part, in the dicts and tuples of the space."""
        if isinstance(self.root, Leaf):
            return leaves[0]
        return _join(self.root, iter([[leaf] for leaf in leaves]), 1)[0]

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
        pairs = zip(self.parts, actions, strict=True)
        return [part.to_env(array, normalize, clip) for part, array in pairs]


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


def _join(node: Node, leaves: Iterator[list[Any]], count: int) -> list[Any]:
    if isinstance(node, Record):
        return node.join([_join(field, leaves, count) for field in node.fields], count)
    return next(leaves)
