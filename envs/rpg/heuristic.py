"""A hand-written player."""

from math import atan2, hypot, pi
from typing import Any

from .rules import POTION_HEALING, REACH, Item, damage
from .senses import LOCATION_SCALE, Status


def rpg_heuristic(players: list[dict[str, Any]]) -> int:
    """Go for the foe that pays best for the time it takes. With none to beat, back off or heal."""
    me, *others = players
    foes = [other for other in others if other["status"][Status.IS_FOE]]
    allies = [other for other in others if other["status"][Status.IS_ALLY]]
    best = max(foes, key=lambda foe: _worth(me, foe), default=None)
    if best is not None and _worth(me, best) > 0:
        return _towards(best)
    nearest = min(foes, key=_distance, default=None)
    if nearest is not None and _distance(nearest) < REACH + 1:
        return _heading(*-nearest["location"])
    return _towards(min(allies, key=_distance)) if allies else 0


def _worth(me: dict[str, Any], foe: dict[str, Any]) -> float:
    """The gain for each turn of a duel, walk included, or 0 if it would be lost."""
    turns = _stamina(foe) / _blow(me, foe)
    cost = turns * _blow(foe, me)
    if cost >= 0.9 * _stamina(me):
        return 0.0
    return float(
        (_stamina(foe) * (1 + foe["items"].count(Item.GOLD)) - cost) / (turns + _distance(foe))
    )


def _stamina(player: dict[str, Any]) -> float:
    return float(
        player["status"][Status.HEALTH] + POTION_HEALING * player["items"].count(Item.POTION)
    )


def _blow(striker: dict[str, Any], target: dict[str, Any]) -> float:
    return float(damage(striker["items"].count(Item.SWORD), target["items"].count(Item.SHIELD)))


def _distance(other: dict[str, Any]) -> float:
    return hypot(*other["location"].tolist()) / LOCATION_SCALE


def _towards(other: dict[str, Any]) -> int:
    return _heading(*other["location"]) if _distance(other) > 0.8 * REACH else 0


def _heading(x: float, y: float) -> int:
    return 1 + round(atan2(y, x) / (pi / 4)) % 8
