"""The rules, on arrays whose first two axes are games and players.

Each turn every player moves, then strikes the nearest foe within reach. Swords raise the damage
dealt and shields lower the damage taken. Boots add speed, a potion is drunk below half health, and
gold raises the bounty on its carrier. An ally within reach heals a little.
"""

from enum import IntEnum

import numpy as np


class Item(IntEnum):
    SWORD = 0
    SHIELD = 1
    POTION = 2
    GOLD = 3
    BOOTS = 4


MAX_PLAYERS, MAX_ITEMS, MAX_TURNS = 8, 7, 60
#: The arena runs from -EDGE to EDGE on both axes.
EDGE, REACH = 8.0, 2.0
BASE_DAMAGE, GEAR_BONUS, BOOTS_BONUS = 0.1, 0.6, 0.15
POTION_HEALING, ALLY_HEALING = 0.3, 0.02
FALLING_COST = 1.0

#: Action 0 stands still. The others go east, north-east, north, and so on round.
_ANGLES = np.arange(8) * np.pi / 4
MOVES = np.concatenate([[[0.0, 0.0]], np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)])

_OTHERS = ~np.eye(MAX_PLAYERS, dtype=bool)


def damage(swords: np.ndarray | int, shields: np.ndarray | int) -> np.ndarray | float:
    return BASE_DAMAGE * (1 + GEAR_BONUS * swords) / (1 + GEAR_BONUS * shields)


class Games:
    """`count` games. A player with no health has fallen, or was never there."""

    def __init__(self, count: int) -> None:
        shape = (count, MAX_PLAYERS)
        self.position = np.zeros((*shape, 2))
        self.heading = np.zeros((*shape, 2))
        self.health = np.zeros(shape)
        self.team = np.zeros(shape, np.int64)
        #: How many of each `Item` a player carries.
        self.items = np.zeros((*shape, len(Item)), np.int64)
        self.was_hit = np.zeros(shape, bool)
        self.struck = np.zeros(shape, bool)
        self.turn = np.zeros(count, np.int64)

    def deal_quests(self, games: np.ndarray, rng: np.random.Generator) -> None:
        """Player 0 is the hero, with up to two companions against two to five monsters."""
        shape, seat = (len(games), MAX_PLAYERS), np.arange(MAX_PLAYERS)
        heroes = rng.integers(1, 4, (len(games), 1))
        players = heroes + rng.integers(2, 6, (len(games), 1))
        health = np.where(seat == 0, 1.0, rng.uniform(0.3, 1.0, shape)) * (seat < players)
        items = _draw_items(rng, rng.integers(0, MAX_ITEMS + 1, shape))
        items[:, 0] = _draw_items(rng, rng.integers(0, MAX_ITEMS - 1, len(games)))
        items[:, 0, [Item.SWORD, Item.SHIELD]] += 1
        self._deal(games, rng.uniform(-EDGE, EDGE, (*shape, 2)), health, seat >= heroes, items)

    def deal_battles(self, games: np.ndarray, rng: np.random.Generator) -> None:
        """Even players against odd ones, two to four a side, in mirrored places and gear."""
        pairs, seat = (len(games), MAX_PLAYERS // 2), np.arange(MAX_PLAYERS)
        west = rng.uniform((-EDGE, -EDGE), (-REACH, EDGE), (*pairs, 2))
        position = west.repeat(2, axis=1) * np.where(seat % 2, -1, 1)[:, None]
        health = seat // 2 < rng.integers(2, pairs[1] + 1, (len(games), 1))
        items = _draw_items(rng, rng.integers(0, MAX_ITEMS + 1, pairs)).repeat(2, axis=1)
        self._deal(games, position, health, seat % 2, items)

    def _deal(self, games: np.ndarray, *dealt: np.ndarray) -> None:
        self.position[games], self.health[games], self.team[games], self.items[games] = dealt
        self.heading[games], self.was_hit[games], self.struck[games] = 0.0, False, False
        self.turn[games] = 0

    def play(self, moves: np.ndarray, foes: np.ndarray | None = None) -> np.ndarray:
        """One turn of every game. Each player earns its bounty, less the health that it lost.

        With `foes`, each player strikes only the one that is named there, and nobody for -1.
        """
        alive, items = self.health > 0, self.items
        self.heading = MOVES[moves * alive]
        speed = 1 + BOOTS_BONUS * items[..., Item.BOOTS, None]
        self.position = (self.position + self.heading * speed).clip(-EDGE, EDGE)

        x, y = self.position[..., 0], self.position[..., 1]
        squared = (x[:, :, None] - x[:, None]) ** 2 + (y[:, :, None] - y[:, None]) ** 2
        near = (squared <= REACH**2) & alive[:, :, None] & alive[:, None] & _OTHERS
        allied = self.team[:, :, None] == self.team[:, None]
        in_reach = near & ~allied
        if foes is not None:
            in_reach &= foes[..., None] == np.arange(MAX_PLAYERS)
        self.struck = in_reach.any(axis=2)
        games = np.arange(len(moves))[:, None]
        targets = (games, np.where(in_reach, squared, np.inf).argmin(axis=2))

        blows = damage(items[..., Item.SWORD], items[..., Item.SHIELD][targets]) * self.struck
        cells = (games * MAX_PLAYERS + targets[1]).ravel()
        received = np.bincount(cells, blows.ravel(), alive.size).reshape(alive.shape)
        lost = np.minimum(received, self.health)
        # Blows past a target's last health earn nothing.
        landed = blows * (lost / np.maximum(received, 1e-9))[targets]
        self.health, self.was_hit = self.health - lost, lost > 0

        standing = self.health > 0
        drinks = standing & (self.health < 0.5) & (items[..., Item.POTION] > 0)
        items[..., Item.POTION] -= drinks
        tended = standing & (near & allied).any(axis=2)
        self.health = np.minimum(self.health + POTION_HEALING * drinks + ALLY_HEALING * tended, 1.0)
        self.turn += 1
        bounty = landed * (1 + items[..., Item.GOLD][targets])
        return np.asarray(bounty - lost - FALLING_COST * (alive & ~standing))

    def play_quests(self, hero_moves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The hero's reward, terminated and truncated. All other players hold their ground."""
        moves = np.zeros(self.health.shape, np.int64)
        moves[:, 0] = hero_moves
        rewards = self.play(moves)[:, 0]
        terminated = (self.health[:, 0] == 0) | (self.team_health(1) == 0)
        return rewards, terminated, ~terminated & (self.turn >= MAX_TURNS)

    def team_health(self, team: int) -> np.ndarray:
        return np.asarray((self.health * (self.team == team)).sum(axis=1))


def _draw_items(rng: np.random.Generator, counts: np.ndarray) -> np.ndarray:
    return rng.multinomial(counts, [0.3, 0.2, 0.15, 0.25, 0.1])
