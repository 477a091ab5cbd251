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
