"""Builds the choosers of a structured action, and matches them with an observation's lists."""

from collections import defaultdict
from collections.abc import Sequence

from rllib_ext.errors import SpaceError
from rllib_ext.ragged import Layout
from rllib_ext.ragged.action_nodes import PerRow, Reread
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Leaf
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import ROWS, Path, column_name, subscripts
from rllib_ext.ragged.records import Record

from .choices import Choices
from .choosers import Chooser, Each, Floats, Group, Pick, Point, Single, Target
from .kinds import ActionPart, FloatPart, SelectPart, part_for
from .layout import ActionLayout
from .masks import MaskMatcher


class Tree:
    def __init__(self, choices: Choices, mask_order: str | None) -> None:
        self._choices = choices
        self.layout: Layout = choices.layout
        self.singles: list[Single] = []
        self.eaches: list[Each] = []
        #: The levels at which something is chosen: each `Each`, or None for the observations.
        self.levels: list[Each | None] = []
        #: The rows' fields that are masks.
        self.mask_paths: list[Path] = []
        actions = choices.actions
        self.root = self._chooser(actions.root, (), actions.name, False, ())
        by_list = defaultdict(list)
        for each in self.eaches:
            by_list[each.target].append(each)
        for target, eaches in by_list.items():
            self._match_masks((*target, ROWS, choices.mask_key), eaches, mask_order)

    def _chooser(
        self, node: Node, path: Path, root: str, is_seen: bool, outer: Sequence[Each]
    ) -> Chooser:
        name, array = f"{root}{subscripts(path)}", None
        if isinstance(node, Reread):
            array, node = part_for(path, node.leaf, name), node.reading
        if isinstance(node, Record):
            keys, fields = node.chain or node.names, node.children()
            children = [
                self._chooser(
                    fields[key], (*path, key), root, is_seen or key in node.chain[:-1], outer
                )
                for key in keys
            ]
            return Group(path, is_seen, children, bool(node.chain), array)
        if isinstance(node, PerRow):
            return self._each(node, path, name, is_seen, outer, array)
        assert isinstance(node, Leaf)
        return self._single(part_for(path, node, name), is_seen, outer)

    def _each(
        self,
        node: PerRow,
        path: Path,
        name: str,
        is_seen: bool,
        outer: Sequence[Each],
        array: ActionPart | None,
    ) -> Each:
        target = self._target(node.target, f"The ForEach at {name}")
        if target.within != (outer[-1].target if outer else None):
            raise SpaceError(
                f"{name} is for each of {column_name(target.path)}. A ForEach inside another is "
                "for a list in the other's rows, and any other is for a list that is in no list."
            )
        each = Each(path, is_seen, target.path, ActionLayout(node.row, name=f"{name}[]"), array)
        each.limit = node.limit
        self.eaches.append(each)
        each.children = [self._chooser(node.row, (), f"{name}[]", is_seen, [*outer, each])]
        return each

    def _single(self, part: ActionPart, is_seen: bool, outer: Sequence[Each]) -> Single:
        level = outer[-1] if outer else None
        self.levels += [level] * (level not in self.levels)
        kind = {FloatPart: Floats, SelectPart: Point}.get(type(part), Pick)
        single = kind(part, is_seen, len(self.singles), level.target if level else None)
        self.singles.append(single)
        if isinstance(single, Point) and isinstance(part, SelectPart):
            names = [given] if isinstance(given := part.leaf.target, str) else given
            single.targets = [self._target(own, f"The Select at {part.name}") for own in names]
            for target in single.targets:
                if target.within not in (None, *(each.target for each in outer)):
                    raise SpaceError(
                        f"{part.name} selects from {column_name(target.path)}, inside another "
                        "list. Put it in a ForEach over that one."
                    )
        return single

    def _target(self, name: str, wanted_by: str) -> Target:
        path, node = self._choices.find_list(name, wanted_by)
        within = self.layout.columns[self.layout.index[path]].within
        return Target(path, within, getattr(node, "capacity", None))

    def _match_masks(self, path: Path, eaches: Sequence[Each], order: str | None) -> None:
        if (mask := dict(walk(self.layout.root)).get(path)) is None:
            return
        self.mask_paths.append(path)
        masks = dict.fromkeys(eaches, (path, mask))
        if len(eaches) > 1 and getattr(mask, "size", 0) != 1:
            fields = mask.children()
            by_key = {each.path[-1]: each for each in eaches}
            if not isinstance(mask, Record) or not fields.keys() <= by_key.keys():
                raise SpaceError(
                    f"{column_name(path)} could mask any of {list(by_key)}. Make it a Dict, with "
                    "the key of each ForEach that it is for."
                )
            masks = {by_key[key]: ((*path, key), fields[key]) for key in by_key if key in fields}
        for each, (own, field) in masks.items():
            if getattr(field, "size", 0) == 1:
                each.flag = own
            else:
                each.masks = MaskMatcher(each.actions, order, "obs").match(field, own)
