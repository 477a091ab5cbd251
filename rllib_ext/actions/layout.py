"""Actions as policies make them, and as environments take them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium import spaces

from rllib_ext.errors import SettingError, SpaceError
from rllib_ext.ragged.action_nodes import PerRow, Reread
from rllib_ext.ragged.leaves import Categories, Leaf, Numbers, Selection
from rllib_ext.ragged.node import BadValue, Node, split
from rllib_ext.ragged.paths import Path, subscripts
from rllib_ext.ragged.records import Record
from rllib_ext.ragged.spaces import ACTION_ADVICE, describe

from .kinds import ActionPart, DiscretePart, FloatPart, part_for
from .rereading import joint_shape, reread

#: How errors name such actions.
STRUCTURED = "a ForEach, a Chain, or a Select that has no n or several lists"
#: The step from a chain's path to that of its joint mask.
JOINT = "*"
#: The most combinations in a joint mask that comes beside the observation.
MAX_JOINT_BESIDE = 10_000
#: What a model gives for a structured action: its log-probability, entropy and divergence.
SUMMARY_WIDTH = 3


class ListPart(NamedTuple):
    """A `ForEach`."""

    path: Path
    node: PerRow
    #: Those of one row.
    actions: "ActionLayout"


class RowActions(NamedTuple):
    """The value of a `ListPart` for a batch: the actions of all rows, joined."""

    lengths: np.ndarray
    values: list[Any]


class ActionLayout:
    """Translates between an action space and the plain one that RLlib's distributions handle.

    A batch of actions has an array for each of `parts`, then `RowActions` for each of `lists`.
    """

    def __init__(
        self,
        space: Any,
        options: Mapping[str, Any] | None = None,
        mask: Node | None = None,
        name: str = "action",
    ) -> None:
        """`mask` and `options` are those of `reread`."""
        root = space if isinstance(space, Node) else describe(space, root_name="action")
        self.root, self.name = reread(root, options or {}, mask), name
        self.parts: list[ActionPart] = []
        self.lists: list[ListPart] = []
        #: Whether choosing takes more than one set of logits of a fixed size.
        self.is_structured = False
        #: By path, the shape of the joint mask of each chain that can have one.
        self.joints: dict[Path, tuple[int, ...]] = {}
        self._add(self.root, ())
        #: Those of `parts` and then of `lists`.
        self.paths = [own.path for own in self.parts] + [own.path for own in self.lists]
        if not self.paths:
            raise SpaceError("The action space is empty.")
        #: Those that masks can narrow.
        self.discrete_parts = [part for part in self.parts if isinstance(part, DiscretePart)]
        widths = {part.path: part.width for part in self.parts} | {
            (*path, JOINT): prod(shape)
            for path, shape in self.joints.items()
            if prod(shape) <= MAX_JOINT_BESIDE
        }
        edges = list(accumulate(widths.values(), initial=0))
        #: By path, each part's logits. They are also its place in a batch's `forbidden`, where the
        #: joint masks follow.
        self.spans = dict(zip(widths, map(slice, edges, edges[1:]), strict=True))
        #: How many logits describe the whole action.
        self.width = edges[-1]
        #: False for weights of format 1, under which a Box with any open bound was only clipped.
        self.scales_open_boxes = True

    def _add(self, node: Node, path: Path) -> None:
        name = f"{self.name}{subscripts(path)}"
        if shape := joint_shape(node):
            self.joints[path] = shape
        if isinstance(node, Record):
            self.is_structured |= bool(node.chain)
            for key, field in node.children().items():
                self._add(field, (*path, key))
        elif isinstance(node, PerRow):
            self.is_structured = True
            self.lists.append(ListPart(path, node, ActionLayout(node.row, name=f"{name}[]")))
        elif isinstance(leaf := node.leaf if isinstance(node, Reread) else node, Leaf):
            self.is_structured |= leaf is not node or (
                isinstance(leaf, Selection)
                and not (leaf.is_bounded and isinstance(leaf.target, str))
            )
            self.parts.append(part_for(path, leaf, name))
        else:
            raise SpaceError(f"{name} has no fixed size. {ACTION_ADVICE}")

    @property
    def outputs(self) -> int:
        """The width of what RLlib calls `action_dist_inputs`."""
        return self.in_batches.width

    @cached_property
    def in_batches(self) -> "ActionLayout":
        """That of RLlib's column of actions. A structured one travels with its observation."""
        return ActionLayout(spaces.Discrete(SUMMARY_WIDTH)) if self.is_structured else self

    @property
    def has_choices(self) -> bool:
        return any(part.width for part in self.discrete_parts)

    def scales(self, part: ActionPart) -> bool:
        """Whether normalizing actions changes the numbers of `part`."""
        return self.scales_open_boxes or not part.is_open_ended

    def declared_parts(self) -> list[ActionPart]:
        """In the space's own order, which `gymnasium.spaces.flatten` follows."""
        by_path = {part.path: part for part in self.parts}
        return [by_path[path] for path, _ in declared_leaves(self.root) if path in by_path]

    def policy_space(self, parts: Sequence[spaces.Space[Any]] | None = None) -> spaces.Space[Any]:
        """The space with no `start` and no axis but one, or the same nesting of other `parts`."""
        if self.is_structured:
            return self.in_batches.policy_space(parts)

        def build(plain: Any) -> spaces.Space[Any]:
            if isinstance(plain, dict):
                return spaces.Dict({key: build(item) for key, item in plain.items()})
            return spaces.Tuple(map(build, plain)) if isinstance(plain, tuple) else plain

        return build(self.nest(parts or [part.policy_space() for part in self.parts]))

    def nest(self, leaves: Sequence[Any], for_env: bool = False) -> Any:
        """One value for each part, in the dicts and tuples of the space. RLlib needs plain keys."""
        if isinstance(self.root, Leaf):
            return leaves[0]
        return self._join([[leaf] for leaf in leaves], 1, plain=not for_env)[0]

    def leaves(self, nested: Any) -> list[Any]:
        """The inverse of `nest`."""
        found = []
        for part in self.parts:
            value = nested
            for key in part.path:
                value = value[key]
            found.append(value)
        return found

    def split(self, values: Sequence[Any]) -> list[Any]:
        """One action for each agent, from the result of `to_env`."""
        leaves = [
            array.tolist()
            if isinstance(part.leaf, Categories) and not part.leaf.shape
            else [array[index, ...] for index in range(len(array))]
            for part, array in zip(self.parts, values, strict=False)
        ]
        leaves += self._split_lists(values)
        return self._join(leaves, len(leaves[0]))

    def by_agent(self, values: Sequence[Any]) -> list[np.ndarray]:
        """The result of `to_env`, as arrays with one item for each agent."""
        lists = [np.fromiter(own, object, len(own)) for own in self._split_lists(values)]
        return [*values[: len(self.parts)], *lists]

    def _split_lists(self, values: Sequence[Any]) -> list[list[Any]]:
        found = []
        for (_, node, actions), rows in zip(self.lists, values[len(self.parts) :], strict=True):
            if node.form == "stack":
                stacks = [split(own, rows.lengths) for own in actions.by_agent(rows.values)]
                found.append(actions._join(stacks, len(rows.lengths)))
            else:
                lists = split(actions.split(rows.values), rows.lengths)
                found.append(lists if node.form == "list" else list(map(tuple, lists)))
        return found

    def _join(self, leaves: Sequence[list[Any]], count: int, plain: bool = False) -> list[Any]:
        return _joined(self.root, (), dict(zip(self.paths, leaves, strict=True)), count, plain)

    def stack(self, actions: Sequence[Any]) -> list[Any]:
        """The inverse of `split`. Raises `BadValue` for an action that is not in the space."""
        columns: list[np.ndarray] = []
        self.root.pack(actions, columns)
        return self.from_columns(iter(columns))

    def from_columns(self, columns: Iterator[np.ndarray]) -> list[Any]:
        parts, lists = {own.path: own for own in self.parts}, {own.path: own for own in self.lists}
        found: dict[Path, Any] = {}
        for path, _ in declared_leaves(self.root, in_columns=True):
            column = next(columns)
            try:
                if path in lists:
                    found[path] = RowActions(column, lists[path].actions.from_columns(columns))
                    continue
                array = found[path] = (leaf := parts[path].leaf).widen(column)
                if isinstance(leaf, Numbers):
                    leaf.require(
                        (array >= leaf.low) & (array <= leaf.high) & np.isfinite(array), array
                    )
            except BadValue as fault:
                own = fault.in_lists(column) if path in lists else fault
                raise BadValue(own.index, own.reason, (*path, *own.keys)) from None
        return [found[path] for path in self.paths]

    def to_env(self, actions: Sequence[Any], normalize: bool, clip: bool) -> list[Any]:
        """`ActionPart.to_env` of each part, those in lists included."""
        values: list[Any] = [
            part.to_env(array, scale=normalize and self.scales(part), clip=normalize or clip)
            for part, array in zip(self.parts, actions, strict=False)
        ]
        for own, rows in zip(self.lists, actions[len(self.parts) :], strict=True):
            values.append(
                RowActions(rows.lengths, own.actions.to_env(rows.values, normalize, clip))
            )
        return values

    def unscaled(self, values: Sequence[Any]) -> list[Any]:
        """The result of `to_env`, with its floats as they were before they were normalized."""
        found: list[Any] = [
            part.unscaled(array) if isinstance(part, FloatPart) and self.scales(part) else array
            for part, array in zip(self.parts, values, strict=False)
        ]
        for own, rows in zip(self.lists, values[len(self.parts) :], strict=True):
            found.append(RowActions(rows.lengths, own.actions.unscaled(rows.values)))
        return found


def mixed(chosen: np.ndarray, first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """A batch of actions: those of `first` for the agents that are `chosen`, else of `second`."""
    return [
        RowActions(b.lengths, mixed(chosen.repeat(b.lengths), a.values, b.values))
        if isinstance(b, RowActions)
        else np.where(chosen.reshape(-1, *[1] * (b.ndim - 1)), a, b).astype(b.dtype)
        for a, b in zip(first, second, strict=True)
    ]


def refuse_with_structured(what: str) -> NoReturn:
    raise SettingError(f"{what} cannot be combined with {STRUCTURED}.")


def declared_leaves(
    node: Node, path: Path = (), in_columns: bool = False
) -> Iterator[tuple[Path, Node]]:
    """What is no `Record` under `node`, in the order of its space, or else of its columns."""
    if not isinstance(node, Record):
        yield path, node
        return
    fields = node.children()
    for key in fields if in_columns else node.declared or fields:
        if key in fields:
            yield from declared_leaves(fields[key], (*path, key), in_columns)


def _joined(
    node: Node, path: Path, leaves: Mapping[Path, list[Any]], count: int, plain: bool
) -> list[Any]:
    if not isinstance(node, Record):
        return leaves[path]
    fields = [
        _joined(own, (*path, key), leaves, count, plain) for key, own in node.children().items()
    ]
    return node.join(fields, count, plain)
