"""The running statistics by which a numeric field is standardised.

They are a table with a column for each number of the field, and the rows that `Row` names. A
number `x` becomes `gain * squash((x - centre - remainder) * scale) + shift`, where `squash` is
the identity up to `linear`, a logarithm beyond it, and flat beyond `ceiling`. The table holds
float32, since RLlib rounds all weights to that.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from rllib_ext.ragged.leaves import Numbers

#: Every such table's name among the weights holds this word.
NAME = "running_statistics"
FLOAT_LIMIT = 1e38
#: In deviations: where squashing begins, and where it ends.
_LINEAR, _CEILING = 4.0, 1e4
#: About how many observations are remembered, and at least how many batches.
_HORIZON, _LEAST_BATCHES = 100_000, 20
#: How many times wider than the rest a gap must be, for the value beyond it to mean "none".
_SENTINEL_GAP = 20
#: In multiples of the usual distance from the median. Values further out are not counted.
_REACH = 10
#: In deviations: how far one batch can pull the statistics.
_PULL = 16
#: Positive values whose 90th percentile is this many times their 10th are read as logarithms.
_HEAVY = 300


class Row(IntEnum):
    CENTRE = 0
    #: What float32 cannot hold of the centre. A timestamp needs both.
    REMAINDER = 1
    SCALE = 2
    LINEAR = 3
    CEILING = 4
    GAIN = 5
    SHIFT = 6
    #: The deviation. It is 0 until the number has varied.
    SPREAD = 7
    #: How many observations have been counted. Below 0, the column never changes.
    COUNT = 8


@dataclass(frozen=True)
class Statistics:
    """How one field's table starts, and how it follows the values seen."""

    leaf: Numbers
    adapts: bool
    #: For differences, whose zero must stay where it is.
    keeps_zero: bool = False
    #: An image's channels, and whether they come first. The pixels of one share their statistics.
    channels: tuple[int, bool] | None = None

    def initial(self) -> np.ndarray:
        """To [-1, 1] by the bounds, or logarithmic where there are none."""
        low, high = (bound.ravel() for bound in self.leaf.effective_bounds)
        table = np.zeros((len(Row), self.leaf.size), np.float32)
        _set_centre(table, (low + high) / 2 * (not self.keeps_zero))
        table[Row.SCALE] = np.minimum(2 / np.where(high > low, high - low, 2.0), FLOAT_LIMIT)
        table[Row.LINEAR] = self.leaf.bounded.ravel() * FLOAT_LIMIT
        table[Row.CEILING], table[Row.GAIN] = FLOAT_LIMIT, 1
        table[Row.COUNT] = 0 if self.adapts else -1
        return table

    def updated(self, table: np.ndarray, rows: np.ndarray, weight: float) -> np.ndarray:
        """`table` after a sample of `rows`, which stands for `weight` observations."""
        if not len(rows) or (is_fixed := table[Row.COUNT] < 0).all():
            return table
        if self.channels is None:
            updated = table.copy()
            updated[:, ~is_fixed] = self._updated(table[:, ~is_fixed], rows.T[~is_fixed], weight)
            return updated
        count, first = self.channels
        numbers = np.arange(self.leaf.size)
        channel = numbers // (len(numbers) // count) if first else numbers % count
        places = np.argsort(channel, kind="stable").reshape(count, -1)
        pixels = rows.T[places].reshape(count, -1)
        return self._updated(table[:, places[:, 0]], pixels, weight)[:, channel]

    def _updated(self, old: np.ndarray, values: np.ndarray, weight: float) -> np.ndarray:
        """`values` has a row for each column of `old`."""
        table, x = old.copy(), np.array(values, np.float64, order="C")
        x[~(np.abs(x) < FLOAT_LIMIT)] = np.nan
        _drop_sentinels(x)
        # A number that was added to a trained Box has counted less than the others.
        spread, count = old[[Row.SPREAD, Row.COUNT]].astype(np.float64)
        centre = old[Row.CENTRE].astype(np.float64) + old[Row.REMAINDER]
        is_log = (old[Row.LINEAR] == 0) & (spread > 0)
        is_new_log = np.zeros_like(is_log)
        if not (self.keeps_zero or spread.all() or self.leaf.stored_dtype.itemsize == 1):
            low, high = (_quantile(np.where(x > 0, x, np.nan), q) for q in (0.1, 0.9))
            is_new_log = (spread == 0) & (high > _HEAVY * low) & ~(x < 0).any(axis=1)
            unit = np.maximum(low, np.maximum(high * 1e-12, 1 / FLOAT_LIMIT))
            table[Row.SCALE, is_new_log] = 1 / unit[is_new_log]
            is_log |= is_new_log
        x[is_log] = np.sign(x[is_log]) * np.log1p(np.abs(x[is_log].T * table[Row.SCALE, is_log]).T)
        centre = np.where(is_log, -old[Row.SHIFT] / old[Row.GAIN], centre)

        share = weight / (np.minimum(count, max(_HORIZON, _LEAST_BATCHES * weight)) + weight)
        is_seen = ~np.isnan(x).all(axis=1)
        shares = np.where(is_new_log, 1.0, share) * is_seen
        mean, variance = self._moments(x, centre, spread)
        merged = (1 - shares) * (spread**2 + shares * (mean - centre) ** 2) + shares * variance
        # A number that has stopped varying keeps its scale.
        spread = np.where(variance > 0, np.sqrt(merged), np.maximum(np.sqrt(merged), spread))
        centre = np.where(shares == 1, mean, centre + shares * (mean - centre))
        # Differences below this are rounding.
        kind = self.leaf.stored_dtype
        grain = np.abs(centre) * max(float(np.finfo(kind).eps) if kind.kind == "f" else 0, 1e-14)
        spread = np.where(spread > np.maximum(grain, 1e-30), spread, old[Row.SPREAD])
        spread = np.minimum(spread, FLOAT_LIMIT)

        is_log &= spread > 0
        inverse = 1 / np.where(spread > 0, spread, 1)
        _set_centre(table, np.where(is_log, 0, centre))
        table[Row.SCALE] = np.where(is_log | (spread == 0), table[Row.SCALE], inverse)
        table[Row.LINEAR] = np.where(is_log, 0, _LINEAR)
        table[Row.CEILING] = np.where(is_log, _CEILING**4, _CEILING)
        table[Row.GAIN] = np.where(is_log, inverse, 1)
        table[Row.SHIFT] = np.where(is_log, -centre * inverse, 0)
        table[Row.SPREAD], table[Row.COUNT] = spread, count + weight
        return table

    def _moments(
        self, x: np.ndarray, centre: np.ndarray, spread: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of each row of `x`, without outliers and within `_PULL`."""
        middle = np.zeros(len(x)) if self.keeps_zero else _quantile(x, 0.5)
        pull = np.where(spread > 0, _PULL * spread, np.inf)
        distances = np.abs(x - middle[:, None])
        usual = _quantile(np.where(distances > 0, distances, np.nan), 0.9)
        counts = distances <= _REACH * np.maximum(usual, spread)[:, None]
        low, high = centre - pull, centre + pull
        middle = np.clip(middle, low, high)
        offsets = np.where(counts, np.clip(x, low[:, None], high[:, None]) - middle[:, None], 0)
        number = np.maximum(counts.sum(axis=1), 1)
        offset = offsets.sum(axis=1) / number * (not self.keeps_zero)
        variance = (offsets**2).sum(axis=1) / number - offset**2
        # A rare flag would else become a huge input.
        least = np.minimum(usual, pull) / _LINEAR
        return middle + offset, np.maximum(variance, least**2)


def _set_centre(table: np.ndarray, centre: np.ndarray) -> None:
    table[Row.CENTRE] = centre
    table[Row.REMAINDER] = centre - table[Row.CENTRE]


def _quantile(x: np.ndarray, share: float) -> np.ndarray:
    """Of each row, without its NaNs, or 0 if it has nothing else. numpy's own loops in Python."""
    last = np.maximum((~np.isnan(x)).sum(axis=1) - 1, 0)
    places = np.rint(last * share).astype(int)
    return np.asarray(np.nan_to_num(np.sort(x, axis=1)[np.arange(len(x)), places]))


def _drop_sentinels(x: np.ndarray) -> None:
    """One value far from all others, such as 1e9 for "no target", says nothing of their scale."""
    for signed in (x, -x):
        is_last = signed == np.fmax.reduce(signed, axis=1, keepdims=True)
        rest = np.where(is_last, np.nan, signed)
        low, high, last = (
            np.fmin.reduce(rest, 1),
            np.fmax.reduce(rest, 1),
            np.fmax.reduce(signed, 1),
        )
        is_apart = (high > low) & (last - high > _SENTINEL_GAP * (high - low))
        x[is_last & is_apart[:, None]] = np.nan
