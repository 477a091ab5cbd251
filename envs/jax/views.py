"""Observations of Jumanji's environments, rearranged so that each entity carries its own facts."""

from typing import Any

import jax.numpy as jnp


def tsp(observation: dict[str, Any]) -> dict[str, Any]:
    """Each city as seen from the salesman and from home.

    Before the first step, both are the centre.
    """
    cities, has_begun = observation["coordinates"], observation["position"] >= 0
    ends = (observation["position"], observation["trajectory"][0])
    offsets = [4 * (cities - jnp.where(has_begun, cities[end], 0.5)) for end in ends]
    distances = [jnp.linalg.norm(offset, axis=1, keepdims=True) for offset in offsets]
    return {
        "places": jnp.concatenate([*offsets, *distances], axis=1),
        "unvisited": observation["action_mask"],
        "has_begun": has_begun,
    }


def knapsack(observation: dict[str, Any]) -> dict[str, Any]:
    """With the load so far, by which the worth of what is left can be told."""
    return {
        "items": jnp.stack([observation["weights"], observation["values"]], axis=1) * 4 - 2,
        "fits": observation["action_mask"],
        "load": 8 * jnp.mean(observation["weights"] * observation["packed_items"]) - 1,
    }


def bin_pack(observation: dict[str, Any]) -> dict[str, Any]:
    """The free spaces and the items that fit somewhere, each with its sides and its volume."""
    fits, ems = observation["action_mask"], observation["ems"]
    corners = jnp.stack([ems[f"{axis}1"] for axis in "xyz"], axis=1)
    rooms = jnp.stack([ems[f"{axis}2"] for axis in "xyz"], axis=1) - corners
    sides = jnp.stack([observation["items"][f"{axis}_len"] for axis in "xyz"], axis=1)
    return {
        "rooms": jnp.concatenate([rooms, rooms.prod(axis=1, keepdims=True), corners], axis=1),
        "is_useful": fits.any(axis=1),
        "sides": jnp.concatenate([sides, sides.prod(axis=1, keepdims=True)], axis=1),
        "fits": fits.any(axis=0),
        "action_mask": fits,
    }


def largest_first(observation: dict[str, Any]) -> tuple[int, int]:
    """A greedy rule over `bin_pack`: the largest item, into the smallest space that it fits."""
    fits = observation["action_mask"] > 0
    item = (observation["sides"][:, 3] * fits.any(axis=0)).argmax()
    return int((fits[:, item] * (2 - observation["rooms"][:, 3])).argmax()), int(item)
