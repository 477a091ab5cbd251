"""Line charts as inline SVG."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 800, 300, 56, 24, 10, 40
_COLOURS = ("#3b7dd8", "#e8743b", "#19a979", "#c84b9b", "#945ecf", "#13a4b4", "#bf9b00", "#ed4a4a")


def line_chart(
    lines: Mapping[str, Sequence[tuple[float, float]]],
    levels: Mapping[str, float],
    marks: Sequence[float] = (),
) -> str:
    """`lines` of (steps, value), dashed `levels` across the width, and upright `marks` at steps."""
    points = np.concatenate(list(lines.values()))
    values = [*points[:, 1], *levels.values()]
    xs, ys = _ticks(0, points[:, 0].max()), _ticks(min(values), max(values))

    def x_at(x: float) -> float:
        return round(float(np.interp(x, xs[[0, -1]], (_LEFT, _WIDTH - _RIGHT))), 1)

    def y_at(y: float) -> float:
        return round(float(np.interp(y, ys[[0, -1]], (_HEIGHT - _BOTTOM, _TOP))), 1)

    def across(y: float, style: str) -> str:
        return f'<path d="M{_LEFT} {y_at(y)}H{_WIDTH - _RIGHT}" {style}/>'

    parts = [
        across(y, 'stroke="#8883"')
        + f'<text x="{_LEFT - 8}" y="{y_at(y) + 4}" text-anchor="end">{y:g}</text>'
        for y in ys
    ]
    parts += [
        f'<text x="{x_at(x)}" y="{_HEIGHT - 22}" text-anchor="middle">{_short(x)}</text>'
        for x in xs
    ]
    parts.append(
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">environment steps</text>'
    )
    parts += [f'<path d="M{x_at(x)} {_TOP}V{_HEIGHT - _BOTTOM}" stroke="#888"/>' for x in marks]
    legend = []
    for (name, line), colour in zip(lines.items(), cycle(_COLOURS)):
        path = "M" + "L".join(f"{x_at(x)} {y_at(y)}" for x, y in [*line, line[-1]])
        parts.append(
            f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="2" '
            'stroke-linecap="round"/>'
        )
        legend.append(f'<span><b style="color:{colour}">&#9473;&#9473;</b> {escape(name)}</span>')
    for (name, level), (dashes, sign) in zip(
        levels.items(), cycle((("2 4", "&middot;" * 5), ("8 5", "&ndash; &ndash;")))
    ):
        parts.append(across(level, f'stroke="currentColor" stroke-dasharray="{dashes}"'))
        legend.append(f"<span><b>{sign}</b> {escape(name)} ({level:.2f})</span>")
    svg = (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="A chart by '
        f'steps">{"".join(parts)}</svg>'
    )
    return f'{svg}<div class="legend">{"".join(legend)}</div>'


def _ticks(low: float, high: float) -> np.ndarray:
    """Round numbers that enclose the range."""
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-30):
        low, high = low - max(abs(low) / 10, 1), high + max(abs(high) / 10, 1)
    power = 10 ** np.floor(np.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 7)
    return np.asarray(np.arange(np.floor(low / step), np.ceil(high / step) + 1) * step + 0.0)


def _short(number: float) -> str:
    return (
        f"{number / 1e6:g}M"
        if number >= 1e6
        else f"{number / 1e3:g}k"
        if number >= 1e3
        else f"{number:g}"
    )
