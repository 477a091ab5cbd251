"""Follows a whole observation or action into a Dict or a Tuple, and out of one."""

import re
from collections.abc import Callable, Mapping

from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.axes import Segment

_ROOTS = {"obs": "field", "action": "part of the action"}


def moves(old: Mapping[str, Segment], new: Mapping[str, Segment]) -> dict[str, str]:
    """By an old name, the new one. Only a space that has none of its old names has moved."""
    found = {}
    for root, what in _ROOTS.items():
        before, after = ({k: v for k, v in own.items() if k.startswith(root)} for own in (old, new))
        if not (before and after) or before.keys() & after.keys():
            continue
        ways = [(root, place) for place in _places(root, before, after)]
        ways += [(place, root) for place in _places(root, after, before)]
        if len(ways) != 1:
            which = " or ".join(max(way, key=len) for way in ways)
            raise SettingError(
                f"No {what} has its old name. It had {', '.join(list(before)[:5])}, and has "
                f"{', '.join(list(after)[:5])}. "
                + (f"The whole may be {which}, so make those differ in size." if ways else "")
                + "Weights are matched by name, so set init_from to a run of this environment."
                * (not ways)
            )
        found[ways[0][0]] = ways[0][1]
    return found


def _places(root: str, inner: Mapping[str, Segment], outer: Mapping[str, Segment]) -> list[str]:
    """Where `outer` holds all of `inner`: as it is, or else with other sizes."""
    ending = next(iter(inner)).removeprefix(root)
    places = [name.removesuffix(ending) for name in outer if name.endswith(ending)]

    def holding(key: Callable[[Segment], object]) -> list[str]:
        return [
            place
            for place in places
            if place.count("[]") == 0
            and all(
                (moved := outer.get(place + name.removeprefix(root))) and key(moved) == key(own)
                for name, own in inner.items()
            )
        ]

    def kind(own: Segment) -> str:
        return own.kind

    return holding(lambda own: (own.kind, own.shape, own.width)) or holding(kind)


def renamer(moved: Mapping[str, str]) -> Callable[[str], str]:
    """For names, and for words that hold names."""
    if not moved:
        return str
    pattern = re.compile(rf"(?<!\S)({'|'.join(map(re.escape, moved))})(?=$|[.\[ ])")
    return lambda text: pattern.sub(lambda found: moved[found[1]], text)
