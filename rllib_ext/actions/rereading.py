"""The options `for_each`, `chain` and `select`, which say how a plain action space is chosen."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rllib_ext.errors import SpaceError
from rllib_ext.ragged.action_nodes import PerRow, Reread
from rllib_ext.ragged.leaves import Categories, Leaf, Numbers, Selection
from rllib_ext.ragged.lists import Entities
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import field_name
from rllib_ext.ragged.records import Record
from rllib_ext.ragged.select import list_names

_WANTED = {
    "for_each": "a Sequence, or an array whose rows offer the same choices",
    "chain": "a Dict, a Tuple or a MultiDiscrete of one axis. An order names each part once",
    "select": "a Discrete from 0",
}


class _DoesNotFit(Exception):
    pass


def reread(root: Node, options: Mapping[str, Any], mask: Node | None = None) -> Node:
    """A `mask` with an axis for each part of the action makes that a chain."""
    changes = {"for_each": _for_each, "chain": _chain, "select": _select}
    for option, change in changes.items():
        for name, value in _by_part(option, options.get(option)).items():
            try:
                keys = [key for key in field_name(name).split(".") if key]
                root = _changed(root, keys, partial(change, value), option == "for_each")
            except _DoesNotFit:
                raise SpaceError(
                    f"The option {option!r} must name a part of the action that is "
                    f"{_WANTED[option]}. It does not fit {name or 'the whole action'}."
                ) from None
        if option == "chain" and _has_joint_mask(root, mask):
            root = _chain(True, root)
    return root


def joint_shape(node: Node) -> tuple[int, ...] | None:
    """That of a mask over all combinations of a chain's parts, if it can have one."""
    node = node.reading if isinstance(node, Reread) else node
    if not isinstance(node, Record) or len(node.chain) < 2:
        return None
    counts = []
    for part in map(node.children().get, node.chain):
        if not isinstance(part, Categories) or part.shape or not getattr(part, "is_bounded", True):
            return None
        counts.append(int(part.counts))
    return tuple(counts)


def _has_joint_mask(root: Node, mask: Node | None) -> bool:
    """A Dict is left alone, as Gymnasium may have sorted its keys."""
    is_tuple = isinstance(root, Record) and root.form == "tuple" and not root.chain
    if not isinstance(mask, Leaf) or not (is_tuple or _has_branches(root)):
        return False
    return mask.shape == joint_shape(_chain(True, root)) and mask.size != sum(mask.shape)


def _by_part(option: str, given: Any) -> Mapping[Any, Any]:
    if given is None or given is False or isinstance(given, Mapping):
        return given or {}
    return {given: True} if option == "chain" and isinstance(given, str) else {"": given}


def _changed(
    node: Node, keys: Sequence[str], change: Callable[[Node], Node], is_outer: bool
) -> Node:
    """A list and its row have one name. `is_outer` says that it stands for the list."""
    again = partial(_changed, change=change, is_outer=is_outer)
    if isinstance(node, Reread) and (keys or not is_outer):
        return replace(node, reading=again(node.reading, keys))
    if isinstance(node, PerRow) and (keys or not is_outer):
        return replace(node, row=again(node.row, keys))
    if not keys:
        return change(node)
    if _has_branches(node):
        return again(_in_branches(node), keys)
    if not isinstance(node, Record) or keys[0] not in map(str, node.names):
        raise _DoesNotFit
    fields = [
        again(field, keys[1:]) if str(name) == keys[0] else field
        for name, field in node.children().items()
    ]
    return replace(node, fields=tuple(fields))


def _for_each(target: Any, node: Node) -> Node:
    if isinstance(node, Record):
        return replace(node, fields=tuple(_for_each(target, field) for field in node.fields))
    if isinstance(node, Entities):
        return PerRow(node.row, node.form, node.limit, field_name(target))
    if not isinstance(node, Leaf) or not node.shape or not node.size:
        raise _DoesNotFit
    has_integers = isinstance(node, Numbers) and node.stored_dtype.kind != "f"
    for name in ("low", "high") if has_integers else ("counts", "starts"):
        if np.ptp(np.asarray(getattr(node, name, [0]), float), axis=0).any():
            raise _DoesNotFit
    return Reread(node, PerRow(node.row(), "list", node.shape[0], field_name(target)))


def _chain(order: Any, node: Node) -> Node:
    if order is False:
        return node
    if _has_branches(node):
        node = _in_branches(node)
        return replace(node, reading=_chain(order, node.reading))
    if not isinstance(node, Record):
        raise _DoesNotFit
    if order is True:
        return replace(node, chain=node.chain or node.declared or node.names)
    by_name = {str(name): name for name in node.names}
    names = list(map(field_name, order)) if isinstance(order, list | tuple) else []
    if sorted(names) != sorted(by_name):
        raise _DoesNotFit
    return replace(node, chain=tuple(by_name[name] for name in names))


def _select(target: Any, node: Node) -> Node:
    if not isinstance(node, Categories) or node.shape or node.starts:
        raise _DoesNotFit
    return Selection((), node.dtype, node.counts, node.starts, list_names(target))


def _has_branches(node: Node) -> bool:
    return isinstance(node, Categories) and len(node.shape) == 1


def _in_branches(node: Any) -> Reread:
    keys = tuple(range(node.size))
    branches = [
        Categories((), node.dtype, np.array(node.counts[key]), np.array(node.starts[key]))
        for key in keys
    ]
    return Reread(node, Record("tuple", keys, keys, tuple(branches)))
