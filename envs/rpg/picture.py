"""Draws a game."""

import numpy as np
from PIL import Image, ImageDraw

from .rules import EDGE, MAX_TURNS, REACH, Games, Item

_SIZE, _MARGIN, _BODY = 480, 48, 11
_SCALE = (_SIZE - 2 * _MARGIN) / (2 * EDGE)
_TEAMS = ((72, 149, 239), (239, 83, 80))
_ITEMS = {
    Item.SWORD: (236, 239, 244),
    Item.SHIELD: (77, 208, 225),
    Item.POTION: (206, 110, 230),
    Item.GOLD: (255, 202, 40),
    Item.BOOTS: (161, 120, 90),
}


def draw(games: Games, game: int, hero: int | None = None) -> np.ndarray:
    """An RGB picture: health above each player, items below, and a ring where it can strike."""
    image = Image.new("RGB", (_SIZE, _SIZE), (24, 28, 36))
    pen = ImageDraw.Draw(image, "RGBA")
    pen.rectangle([_MARGIN, _MARGIN, _SIZE - _MARGIN, _SIZE - _MARGIN], (38, 50, 44), (90, 110, 98))
    centres = games.position[game] * (_SCALE, -_SCALE) + _SIZE / 2
    standing = np.flatnonzero(games.health[game] > 0)
    for player in standing:
        colour = _TEAMS[games.team[game, player]]
        fill = (*colour, 70 if games.struck[game, player] else 14)
        pen.circle(tuple(centres[player]), REACH * _SCALE, fill, (*colour, 70))
    for player in standing:
        x, y = centres[player]
        rim = (255, 255, 255) if player == hero else (0, 0, 0)
        pen.circle((x, y), _BODY, _TEAMS[games.team[game, player]], rim, 3 if player == hero else 1)
        pen.rectangle([x - 16, y - 21, x + 16, y - 16], (15, 15, 15))
        pen.rectangle(
            [x - 16, y - 21, x - 16 + 32 * games.health[game, player], y - 16], (102, 220, 110)
        )
        carried = np.repeat(list(Item), games.items[game, player])
        for place, item in enumerate(carried):
            left = x + 7 * (place - len(carried) / 2)
            pen.rectangle([left, y + 15, left + 5, y + 20], _ITEMS[item])
    pen.text((_MARGIN, 14), f"Turn {games.turn[game]} of {MAX_TURNS}", font_size=15)
    for item, colour in _ITEMS.items():
        left = _MARGIN + 80 * item
        pen.rectangle([left, _SIZE - 19, left + 8, _SIZE - 11], colour)
        pen.text((left + 14, _SIZE - 24), item.name.lower(), font_size=14)
    return np.array(image)
