"""Which values of an action mask belong to which choices, in each form that a mask may have."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from rllib_ext.errors import ObservationError, SpaceError
from rllib_ext.ragged.keys import key_name
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Categories, Flags, Leaf, Numbers
from rllib_ext.ragged.node import Node, brief
from rllib_ext.ragged.paths import Key, Path, subscripts
from rllib_ext.ragged.records import Record

from .kinds import ActionPart, DiscretePart
from .layout import JOINT, MAX_JOINT_BESIDE, ActionLayout, declared_leaves

#: The values of the option `mask_order`.
ORDERS = ("declared", "sorted")
#: In Gymnasium's mask of a `MultiBinary`, 0 and 1 fix a flag, and this frees it.
_FREE = 2


@dataclass(frozen=True)
class MaskSlice:
    """Values `start` to `stop` of the flattened field at `path`."""

    path: Path
    start: int
    stop: int
    #: Whether each value is 0, 1 or 2 for one flag, and so speaks for two choices.
    by_flag: bool = False

    def later(self, offset: int) -> "MaskSlice":
        return replace(self, start=self.start + offset, stop=self.stop + offset)

    def allowed(self, field: np.ndarray) -> np.ndarray:
        """(batch, choices), from the whole field of each."""
        values = field.reshape(len(field), -1)[:, self.start : self.stop]
        if self.by_flag:
            return np.stack([values != 1, values != 0], axis=2).reshape(len(field), -1)
        return values > 0


#: By the path of a part of the action, the slices that cover its choices in turn.
Slices = dict[Path, list[MaskSlice]]


class MaskMatcher:
    """Shares out a mask's values. `order` settles what could be read in two orders."""

    def __init__(self, actions: ActionLayout, order: str | None, root_name: str) -> None:
        self.actions, self.order, self.root_name = actions, order, root_name

    def match(self, mask: Node, path: Path, frames: int | None = None) -> Slices:
        """If the observation may be a stack of `frames`, the mask may be too. The last counts."""
        if frames:
            with suppress(SpaceError):
                sizes = {own: getattr(node, "size", 0) for own, node in walk(mask, path)}
                slices = self._match(_one_frame(mask), path, self.actions.root, ())
                return {
                    part: [one.later(sizes[one.path] // frames * (frames - 1)) for one in own]
                    for part, own in slices.items()
                }
        return self._match(mask, path, self.actions.root, ())

    def _match(self, mask: Node, path: Path, action: Node, at: Path) -> Slices:
        if isinstance(mask, Leaf) and self._is_joint(mask, at):
            return {(*at, JOINT): [MaskSlice(path, 0, mask.size)]}
        if isinstance(mask, Record) and isinstance(action, Record) and mask.form == action.form:
            inner = action.children()
            if mask.children().keys() <= inner.keys():
                return {
                    part: slices
                    for key, field in mask.children().items()
                    for part, slices in self._match(
                        field, (*path, key), inner[key], (*at, key)
                    ).items()
                }
            if mask.form == "dict":
                raise self._misfit(path, at)
        return self._flat(mask, path, at)

    def _is_joint(self, mask: Leaf, at: Path) -> bool:
        shape = self.actions.joints.get(at, ())
        is_flat = mask.shape == (prod(shape),) and mask.size != sum(shape)
        return bool(shape) and (mask.shape == shape or is_flat)

    def _flat(self, mask: Node, path: Path, at: Path) -> Slices:
        """The mask's arrays, end to end, over the discrete parts under `at`, end to end."""
        fields = [(own, node) for own, node in walk(mask, path) if not isinstance(node, Record)]
        parts = _discrete(self.actions.parts, at)
        leaves = {own: node for own, node in fields if isinstance(node, Leaf)}
        total = sum(leaf.size for leaf in leaves.values())
        by_flag = total != sum(part.width for part in parts)
        if len(leaves) < len(fields) or total != sum(part.mask_size(by_flag) for part in parts):
            raise self._misfit(path, at)
        declared_parts = _discrete(self.actions.declared_parts(), at)
        declared_paths = [own for own, _ in declared_leaves(mask, path)]
        if self.order == "declared":
            parts, leaves = declared_parts, {own: leaves[own] for own in declared_paths}
        elif self.order is None and declared_parts != parts:
            raise self._ambiguous(path, *([p.name for p in own] for own in (declared_parts, parts)))
        elif self.order is None and declared_paths != list(leaves):
            raise self._ambiguous(
                path, *(list(map(self._name, own)) for own in (declared_paths, leaves))
            )
        self._require_whole_branches(path, at, parts, list(leaves.values()), by_flag)
        slices: Slices = defaultdict(list)
        pending, start = list(leaves.items()), 0
        for part in parts:
            needed, is_by_flag = part.mask_size(by_flag), by_flag and isinstance(part.leaf, Flags)
            while needed:
                own, leaf = pending[0]
                if is_by_flag and not _can_free(leaf):
                    raise SpaceError(
                        f"{self._name(own)} has one value for each flag of {part.name}, but cannot "
                        "hold 2. As in Gymnasium, 0 and 1 fix a flag, and 2 frees it."
                    )
                stop = min(leaf.size, start + needed)
                slices[part.path].append(MaskSlice(own, start, stop, is_by_flag))
                needed, start = needed - (stop - start), stop
                if stop == leaf.size:
                    pending, start = pending[1:], 0
        return dict(slices)

    def _require_whole_branches(
        self, path: Path, at: Path, parts: list[DiscretePart], leaves: list[Leaf], by_flag: bool
    ) -> None:
        """A row that ends inside a branch means that the mask is laid out some other way."""
        sizes = [
            size
            for part in parts
            for size in part.counts // (part.width // part.mask_size(by_flag))
        ]
        if len(sizes) < 2:
            return
        ends, start = set(np.cumsum(sizes).tolist()), 0
        for leaf in filter(lambda leaf: leaf.size, leaves):
            row = next((size for size in reversed(leaf.shape) if size > 1), 1)
            row = leaf.size if leaf.size in sizes and start + leaf.size in ends else row
            if not ends.issuperset(range(start + row, start + leaf.size + 1, row)):
                raise self._misfit(path, at, "Each of its rows must hold whole branches. ")
            start += leaf.size

    def _name(self, path: Path) -> str:
        return f"{self.root_name}{subscripts(path)}"

    def _misfit(self, path: Path, at: Path, why: str = "") -> SpaceError:
        parts = _discrete(self.actions.parts, at)
        wanted = ", ".join(f"{part.width} for {part.name}" for part in parts) or "none"
        if shape := self.actions.joints.get(at):
            why += f"A joint mask has the shape {shape}. "
        elif any(not own.width for own in self.actions.discrete_parts):
            why += "To mask a Select, give it an n. "
        elif any(own.path[: len(at)] == at for own in self.actions.lists):
            why += "A ForEach is masked by a field of each row. "
        elif sum(own.leaf.size for own in parts) > 1:
            why += "A mask over combinations of choices needs a Chain, or the option 'chain'. "
        return SpaceError(
            f"{self._name(path)} does not match the action space. A mask needs one value for each "
            f"discrete choice ({wanted}). {why}If it is no mask, set action_mask_key to another "
            "name."
        )

    def _ambiguous(self, path: Path, declared: list[str], by_name: list[str]) -> SpaceError:
        return SpaceError(
            f"{self._name(path)} can be read in two orders: as declared, {', '.join(declared)}; or "
            f"sorted, {', '.join(by_name)}. Nest the mask as the action is, such as "
            f"{_nested_form(self.actions.root)}, or set the option mask_order to 'declared' or "
            "'sorted'."
        )


def stacked_frames(root: Node) -> int | None:
    """The number of frames, if `root` has the form that `FrameStackObservation` gives a Dict."""

    def lengths(node: Node) -> set[int]:
        if isinstance(node, Leaf):
            return {node.shape[0] if node.shape else 0}
        if not isinstance(node, Record):
            return {0}
        inner = set[int]().union(*map(lengths, node.fields))
        # What cannot be stacked in an array, such as a list, comes as a tuple of its frames.
        return {len(node.fields)} if node.form == "tuple" and 0 in inner else inner

    frames, *others = lengths(root) or {0}
    return frames if frames > 1 and not others else None


def _one_frame(mask: Node) -> Node:
    if isinstance(mask, Record):
        return replace(mask, fields=tuple(map(_one_frame, mask.fields)))
    return mask.row() if isinstance(mask, Leaf) and mask.shape else mask


def _discrete(parts: Sequence[ActionPart], at: Path) -> list[DiscretePart]:
    under = (own for own in parts if own.path[: len(at)] == at and own.width)
    return [own for own in under if isinstance(own, DiscretePart)]


def _can_free(leaf: Leaf) -> bool:
    if isinstance(leaf, Categories):
        return bool(leaf.counts.max() > _FREE and not leaf.starts.any())
    return isinstance(leaf, Numbers) and bool(leaf.high.max() >= _FREE)


def _nested_form(action: Node) -> str:
    if not isinstance(action, Record):
        parts = ActionLayout(action).discrete_parts
        masks = [f"MultiBinary({count})" for part in parts for count in part.counts[:8]]
        return f"Tuple([{', '.join(masks)}])" if len(masks) > 1 else "".join(masks)
    inner = {key: form for key, node in action.children().items() if (form := _nested_form(node))}
    if action.form == "tuple":
        return f"Tuple([{', '.join(inner.values())}])"
    return f"Dict({', '.join(f'{key}={form}' for key, form in inner.items())})"


class MaskReader:
    """Reads masks that have no space: those in an `info`, and those given to a `ModelRunner`."""

    def __init__(self, actions: ActionLayout, order: str | None, name: str) -> None:
        self.actions, self.name = actions, name
        self._matcher = MaskMatcher(actions, order, name)
        #: By the form of a mask, each slice with the logit at which it starts.
        self._plans: dict[Hashable, list[tuple[MaskSlice, int]]] = {}

    def forbidden(self, masks: Sequence[Any], source: Callable[[int], str]) -> np.ndarray:
        """(masks, logits), with True for what is ruled out. None rules out nothing."""
        forbidden = np.zeros((len(masks), self.actions.width), bool)
        by_form: dict[Hashable, list[tuple[int, dict[Path, np.ndarray]]]] = defaultdict(list)
        index = 0
        try:
            for index, mask in enumerate(masks):
                if mask is not None:
                    arrays: dict[Path, np.ndarray] = {}
                    form = self._form(mask, (), arrays)
                    if form not in self._plans:
                        self._plans[form] = self._plan(form)
                    by_form[form].append((index, arrays))
        except SpaceError as error:
            raise ObservationError(f"{error} ({source(index)})") from None
        for form, found in by_form.items():
            rows = [index for index, _ in found]
            fields = {path: np.array([own[path] for _, own in found]) for path in found[0][1]}
            for piece, start in self._plans[form]:
                allowed = piece.allowed(fields[piece.path])
                forbidden[rows, start : start + allowed.shape[1]] = ~allowed
        return forbidden

    def _form(self, mask: Any, path: Path, arrays: dict[Path, np.ndarray]) -> Any:
        """Its nesting, shapes and kinds. Its arrays are added to `arrays`."""
        members: Any = None
        if isinstance(mask, Mapping):
            members = "dict", [(key_name(key), item) for key, item in mask.items()]
        elif isinstance(mask, list | tuple) and any(
            item is None or isinstance(item, Mapping | list | tuple) or np.ndim(item)
            for item in mask
        ):
            members = "tuple", enumerate(mask)
        if members:
            return members[0], tuple(
                (key, self._form(item, (*path, key), arrays))
                for key, item in members[1]
                if item is not None
            )
        array = arrays[path] = np.asarray(mask)
        if array.dtype.kind not in "biuf":
            raise SpaceError(f"{self.name}{subscripts(path)}: expected numbers, got {brief(mask)}")
        return array.dtype.kind == "b", array.shape

    def _plan(self, form: Any) -> list[tuple[MaskSlice, int]]:
        slices, plan = self._matcher.match(_node_of(form), ()), []
        if slices.keys() - self.actions.spans.keys():
            raise SpaceError(
                f"{self.name} has over {MAX_JOINT_BESIDE:,} values. Put it in the observation."
            )
        for path, span in self.actions.spans.items():
            start = span.start
            for piece in slices.get(path, ()):
                plan.append((piece, start))
                start += (piece.stop - piece.start) * (1 + piece.by_flag)
        return plan


def _node_of(form: Any) -> Node:
    kind, inner = form
    if isinstance(kind, bool):
        return Flags(inner) if kind else Numbers(inner, "int8", np.array(0), np.array(_FREE))
    fields: dict[Key, Node] = {key: _node_of(own) for key, own in inner}
    keys = tuple(sorted(fields, key=lambda key: (isinstance(key, str), key)))
    return Record(kind, keys, keys, tuple(fields[key] for key in keys), declared=tuple(fields))
