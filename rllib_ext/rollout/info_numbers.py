"""The means of the numbers that environments put in `info`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .records import StepResults

#: How many names are counted, how deep in an info they may lie, and how many keys are looked at.
_MOST_NAMES, _DEEPEST, _MOST_KEYS = 32, 3, 256
#: In training, about how many of a round's infos are read, and how many of those that end episodes.
_SAMPLED, _SAMPLED_ENDS = 4, 32

#: By a number's name and by "mean" or "final_mean", its sum and its count.
Sums = dict[tuple[str, str], list[float]]


class InfoNumbers:
    """`exact` reads every info, and keeps episodes apart. Otherwise they are sampled."""

    def __init__(self, exact: bool) -> None:
        self.exact, self._names, self._rng = exact, set[str](), np.random.default_rng(0)
        self._by_episode: dict[int, Sums] = defaultdict(dict)

    def note(self, results: StepResults) -> None:
        if (infos := results.infos) is None or not any(infos):
            return
        for kind, counts, most in (
            ("mean", results.steps > 0, _SAMPLED),
            ("final_mean", results.terminated | results.truncated, _SAMPLED_ENDS),
        ):
            chosen, weight = counts.nonzero()[0], 1.0
            if len(chosen) > most and not self.exact:
                chosen, weight = self._rng.permutation(chosen)[:most], len(chosen) / most
            for info, episode in zip(infos[chosen], results.episode_ids[chosen], strict=True):
                sums = self._by_episode[int(episode) * self.exact]
                for name, value in _numbers(info):
                    if name in self._names or len(self._names) < _MOST_NAMES:
                        self._names.add(name)
                        pair = sums.setdefault((name, kind), [0.0, 0.0])
                        pair[0], pair[1] = pair[0] + weight * value, pair[1] + weight

    def take(self, episodes: Collection[int] | None = None) -> list[Sums]:
        """Since the last call. If it is `exact`, only some `episodes` may be asked for."""
        found, self._by_episode = self._by_episode, defaultdict(dict)
        return [own for key, own in found.items() if episodes is None or key in episodes]


def means(parts: Iterable[Sums]) -> dict[str, dict[str, float]]:
    """By name, the "mean" over steps, and the "final_mean" over episodes' last steps."""
    totals: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for sums in parts:
        for key, pair in sums.items():
            totals[key] += pair
    found: dict[str, dict[str, float]] = {}
    for (name, kind), (total, count) in sorted(totals.items()):
        found.setdefault(name, {})[kind] = float(total / count)
    return found


def _numbers(info: Any, prefix: str = "", depth: int = 1) -> Iterator[tuple[str, float]]:
    for key, value in info.items() if isinstance(info, Mapping) and len(info) <= _MOST_KEYS else ():
        value = value[()] if isinstance(value, np.ndarray) and not value.ndim else value
        if isinstance(value, int | float | np.integer | np.floating | np.bool_):
            number = value.item() if isinstance(value, np.generic) else value
            if abs(number) < 1e300:  # Neither NaN, nor so large that a sum would overflow.
                yield f"{prefix}{key}", float(number)
        elif depth < _DEEPEST and isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}.", depth + 1)
