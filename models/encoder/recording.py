"""Notes the numbers that a network is given, and has its statistics follow them afterwards."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from .forward_pass import ForwardPass
from .ops import Tensor
from .statistics import Row

#: A sample of a field is drawn from this many of the latest passes.
PASSES = 4
#: A sample has about `_VALUES` numbers, in this range of rows.
_VALUES, _ROWS = 32_768, (32, 512)
#: A row stands for at most so many observations, so that a nearly empty list weighs little.
_MOST_WEIGHT = 16

#: By the name of a field's statistics, some of its rows.
Samples = Mapping[str, np.ndarray]


class Recording:
    """For the `Ops` that hold weights. It notes nothing unless it has been started."""

    network: Any
    #: By field, its latest values, each with its pass if the field is in no list.
    noted: dict[str, deque[tuple[Tensor, ForwardPass | None]]] | None = None

    def to_numpy(self, x: Tensor) -> np.ndarray:
        raise NotImplementedError

    def read_statistics(self, name: str) -> np.ndarray:
        raise NotImplementedError

    def write_statistics(self, name: str, table: np.ndarray) -> None:
        raise NotImplementedError

    def note(self, name: str, x: Tensor, whole: ForwardPass | None) -> None:
        if self.noted is not None:
            self.noted.setdefault(name, deque(maxlen=PASSES)).append((x, whole))

    def start_recording(self) -> None:
        vars(self)["noted"] = {}  # Past TensorFlow, which would search it for variables.

    @contextmanager
    def not_recording(self) -> Iterator[None]:
        noted, vars(self)["noted"] = self.noted, None
        try:
            yield
        finally:
            vars(self)["noted"] = noted

    def take_samples(self, is_padded: bool = False) -> Samples:
        """Ends the recording. `is_padded` says that blank observations only fill up sequences."""
        noted, samples = vars(self).pop("noted", None) or {}, {}
        for name, passes in noted.items():
            table, parts = self.read_statistics(name), []
            rng = np.random.default_rng(int(abs(table[Row.COUNT, 0])))
            most = int(np.clip(_VALUES // table.shape[1], *_ROWS)) // len(passes)
            for x, whole in passes:
                rows = self._filled(whole) if is_padded and whole else np.arange(len(x))
                chosen = rng.choice(rows, most, replace=False) if len(rows) > most else rows
                parts.append(self.to_numpy(x[chosen]))
            samples[name] = np.concatenate(parts)
        return samples

    def _filled(self, forward: ForwardPass) -> np.ndarray:
        pairs = zip(forward.layout.columns, forward.arrays, strict=True)
        own = [self.to_numpy(array) for column, array in pairs if column.within is None]
        flags = [array.any(axis=tuple(range(1, array.ndim))) for array in own if array.size]
        return np.flatnonzero(np.any(flags, axis=0))


def follow(copies: Sequence[Recording], samples: Iterable[Samples], observations: int) -> None:
    """Update the statistics of one network from `samples` of so many `observations`.

    The first of `copies` holds the statistics. The others, such as target networks, get them too.
    """
    first, samples = copies[0], list(samples)
    for name, statistics in first.network.weights.statistics.items():
        table = first.read_statistics(name)
        if parts := [own[name] for own in samples if name in own]:
            rows = np.concatenate(parts)
            table = statistics.updated(table, rows, min(observations, _MOST_WEIGHT * len(rows)))
        for own in copies:
            own.write_statistics(name, table)
