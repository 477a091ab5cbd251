"""What `rllib-ext check` finds out in random play."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from rllib_ext.actions import Choices, StructuredChoices
from rllib_ext.console import aligned
from rllib_ext.errors import InputError
from rllib_ext.models.encoder import EntityNetwork
from rllib_ext.models.options import Options
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Categories, Leaf, Numbers
from rllib_ext.ragged.lists import ListNode
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import ROWS, Path, column_name
from rllib_ext.ragged.schema import to_schema
from rllib_ext.rllib.configure import own_models_in
from rllib_ext.rllib.defaults import described
from rllib_ext.rllib.heuristics import RANDOM, shared_options
from rllib_ext.rllib.playing import Lineup
from rllib_ext.rollout.records import Waiting
from rllib_ext.rollout.samplers import PolicySampler
from rllib_ext.rollout.stopwatch import Stopwatch

from .advice import on_environment

#: With fewer steps, it says nothing of what never varied.
_LEAST_STEPS = 100


class _Tally:
    """Counts what the agents with one pair of spaces are shown."""

    def __init__(self, sampler: PolicySampler) -> None:
        self.nodes, self.policies = dict(walk(sampler.layout.root)), list[str]()
        self.count = self.bytes = 0
        self.lengths: dict[Path, list[np.ndarray]] = defaultdict(list)
        self.strays: dict[Path, int] = defaultdict(int)

    def watch(self, name: str, sampler: Any) -> None:
        self.policies.append(name)
        sampler._decide = partial(self._decide, sampler._decide)

    def _decide(self, own: Callable[..., Any], waiting: Waiting, record: bool) -> Any:
        batch = waiting.observations
        self.count += len(batch)
        self.bytes += batch.nbytes
        for column, array in zip(batch.columns, batch.arrays, strict=True):
            if column.holds_lengths:
                self.lengths[column.path].append(array)
            elif isinstance(leaf := self.nodes.get(column.path), Numbers):
                self.strays[column.path] += int(((array < leaf.low) | (array > leaf.high)).sum())
        return own(waiting, record)

    def longest(self, path: Path) -> int:
        return max((int(lengths.max(initial=0)) for lengths in self.lengths[path]), default=0)


def inspect(config: Any, steps: int) -> tuple[list[str], InputError | None]:
    """The lines to print, and the first fault of the environment."""
    lineup = Lineup(config, stand_in=RANDOM)
    collector = lineup.collector(1, seed=0)
    tallies, fault = dict[str, _Tally](), None
    for name, sampler in sorted(
        collector.samplers.items(), key=lambda pair: pair[0] not in lineup.learners()
    ):
        spaces = repr((sampler.layout.schema(), to_schema(sampler.actions.root)))
        tallies.setdefault(spaces, _Tally(sampler)).watch(name, sampler)
    collector.envs.envs[0] = watch = Stopwatch(collector.envs.envs[0])
    collector.start_surveys()
    try:
        collector.collect_steps(steps)
    except InputError as error:
        fault = error
    finally:
        collector.envs.close()
    lines = []
    for tally in tallies.values():
        sampler = collector.samplers[tally.policies[0]]
        learners = [name for name in tally.policies if name in lineup.learners()]
        options = replace(shared_options(config), critic=None, critic_only=())
        plain = Options(action_mask_key=options.action_mask_key, mask_order=options.mask_order)
        network = EntityNetwork(sampler.layout, sampler.actions, options if learners else plain)
        found: dict[str, str] = {}
        for name in learners:
            found |= on_environment(collector.surveys[name], network.options, _LEAST_STEPS)
        lines += [f"For {', '.join(tally.policies)}"] * (len(collector.samplers) > 1)
        lines += [*_describe(network, tally), *(f"Note: {text}" for text in found.values()), ""]
    if any(own_models_in(config)):
        lines += ["That is the built-in encoder. A model of your own reads the fields its way.", ""]
    lines += described(config)
    lines.append(
        f"The environment alone makes {collector.env_steps / watch.total:,.0f} steps a second."
    )
    verdict = "a fault" if fault else "every observation fit its space"
    return [*lines, f"In {collector.env_steps:,} steps of random play: {verdict}."], fault


def _describe(network: EntityNetwork, tally: _Tally) -> Iterator[str]:
    rows = [("Field", "Space", "Encoder", "Seen")]
    for path, node in tally.nodes.items():
        if isinstance(node, Leaf | ListNode):
            name = "  " * path.count(ROWS) + column_name(path)
            encoder = (
                "action mask" if network.choices.is_mask(path) else network.described.get(path, "")
            )
            rows.append((name, _space(node), encoder, _seen(path, tally)))
    yield from aligned(rows)
    yield ""
    yield "Actions: " + _actions(network.choices)
    weights = sum(prod(initial.shape) for initial in network.weights.trainable.values())
    yield f"The encoder has {weights:,} weights, and gives the backbone {network.width} features."
    if tally.count:
        packed, padded = tally.bytes / tally.count, 4 * _padded_size(network.layout.root, (), tally)
        yield (
            f"An observation takes {packed:,.0f} bytes. "
            f"Padded as RLlib does it, it would take {padded:,}."
        )


def _actions(choices: Choices) -> str:
    if not isinstance(choices, StructuredChoices):
        return ", ".join(f"{part.name} {part.leaf}" for part in choices.actions.parts)
    lines = ["in the order in which they are chosen"]
    for own in choices.tree.singles:
        lists = [column_name(target.path) for target in getattr(own, "targets", ())]
        what = f"one of {' or '.join(lists)}" if lists else own.part.leaf
        whose = "" if own.within is None else f", for each of {column_name(own.within)}"
        lines.append(f"{own.part.name} {what}{whose}" + ", seen by later parts" * own.is_seen)
    return "\n  ".join(lines)


def _space(node: Node) -> str:
    if isinstance(node, Leaf):
        return str(node)
    return "list of any length" if _limit(node) is None else f"list of up to {_limit(node)}"


def _limit(node: Node) -> int | None:
    return getattr(node, "limit", getattr(node, "capacity", None))


def _seen(path: Path, tally: _Tally) -> str:
    if tally.strays.get(path):
        return f"{tally.strays[path]:,} values out of bounds, which are used as they are"
    lengths = np.concatenate(tally.lengths.get(path) or [np.zeros(0)])
    return (
        f"{lengths.min():.0f} to {lengths.max():.0f} rows, mean {lengths.mean():.1f}"
        if len(lengths)
        else ""
    )


def _padded_size(node: Node, path: Path, tally: _Tally) -> int:
    """In floats. A list with no limit is padded to the longest seen."""
    if isinstance(node, Leaf):
        return int(node.counts.sum()) if isinstance(node, Categories) else node.size
    size = sum(_padded_size(child, (*path, key), tally) for key, child in node.children().items())
    return 1 + size * (_limit(node) or tally.longest(path)) if isinstance(node, ListNode) else size
