"""A plot as inline SVG, with its title and legend."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from html import escape

from grpo_debug.figures.model import Plot, Series, cell_text, heights, span

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 400, 220, 50, 12, 10, 38
# Okabe and Ito's colours, which colour-blind readers can tell apart; the dashes do the same in print.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")
_DASHES = ("none", "7 3", "2 3", "9 3 2 3")

Scale = Callable[[float], float]


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    rough = high / 6 - low / 6
    unit = 10.0 ** math.floor(math.log10(rough))
    step = max(next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough), whole)
    return [number * step for number in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def _tick_text(value: float) -> str:
    return cell_text(value) if abs(value) >= 1e4 else f"{value + 0.0:.5g}"


def _stroke(number: int) -> str:
    colour, dashes = _COLOURS[number % len(_COLOURS)], _DASHES[number % len(_DASHES)]
    return f'stroke="{colour}" stroke-dasharray="{dashes}" stroke-width="1.8" fill="none"'


def _points(xs: Sequence[float], ys: Sequence[float], across: Scale, up: Scale) -> Iterator[str]:
    """One string for each unbroken run."""
    for finite, run in itertools.groupby(zip(xs, ys, strict=True), key=lambda point: math.isfinite(point[1])):
        if finite:
            yield " ".join(f"{across(x):.1f},{up(y):.1f}" for x, y in run)


def _drawn(plot: Plot, number: int, series: Series, across: Scale, up: Scale) -> Iterator[str]:
    colour = _COLOURS[number % len(_COLOURS)]
    if series.low:
        outline = [*series.x, *reversed(series.x)], heights(plot, [*series.low, *reversed(series.high)])
        yield f'<polygon points="{" ".join(_points(*outline, across, up))}" fill="{colour}" opacity=".15"/>'
    for run in _points(series.x, heights(plot, series.y), across, up):
        yield f'<polyline points="{run}" {_stroke(number)}/>'
        for point in run.split() if len(series.x) <= 20 or " " not in run else ():
            yield '<circle cx="{}" cy="{}" r="2.4" fill="{}"/>'.format(*point.split(","), colour)


def figure(plot: Plot) -> str:
    xs = [x for series in plot.series for x in series.x]
    left, right = span([*xs, *(x for x, _ in plot.marks)])
    low, high = span(heights(plot, [y for s in plot.series for y in (*s.y, *s.low, *s.high)]))
    margin = high / 20 - low / 20
    low, high = (
        max(low - margin, -1e300),
        min(high + margin * (1 + 2 * min(len(plot.marks), 3)), 1e300),
    )  # with room for labels
    floor = _HEIGHT - _BOTTOM

    def across(x: float) -> float:
        return _LEFT + (x - left) / (right - left) * (_WIDTH - _LEFT - _RIGHT)

    def up(y: float) -> float:
        return floor - (min(max(y, low), high) - low) / (high - low) * (floor - _TOP)

    parts = []
    for tick in _ticks(low, high, whole=plot.log_y and high - low > 2):
        label = cell_text(10 ** min(tick, 308)) if plot.log_y else _tick_text(tick)
        parts.append(f'<path d="M{_LEFT} {up(tick):.1f}H{_WIDTH - _RIGHT}" stroke="{"#e4e4e4" if tick else "#aaa"}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{up(tick) + 4:.1f}" text-anchor="end">{label}</text>')
    for tick in _ticks(left, right, whole=all(x == round(x) for x in xs)):
        parts.append(f'<text x="{across(tick):.1f}" y="{floor + 16}" text-anchor="middle">{_tick_text(tick)}</text>')
    parts.append(f'<path d="M{_LEFT} {floor}H{_WIDTH - _RIGHT}" stroke="#888"/>')
    middle = (_LEFT + _WIDTH - _RIGHT) / 2
    parts.append(f'<text x="{middle}" y="{_HEIGHT - 4}" text-anchor="middle">{escape(plot.x_label)}</text>')
    for number, series in enumerate(plot.series):
        parts += _drawn(plot, number, series, across, up)
    for number, (x, label) in enumerate(plot.marks):
        side, shift = ("end", -4) if across(x) > middle else ("start", 4)
        parts.append(f'<path d="M{across(x):.1f} {_TOP}V{floor}" stroke="#333" stroke-dasharray="3 3"/>')
        place = f'x="{across(x) + shift:.1f}" y="{_TOP + 10 + 13 * (number % 8)}" text-anchor="{side}"'
        parts.append(f'<text class="mark" {place}>{escape(label)}</text>')
    legend = "".join(
        f'<span><svg width="26" height="8"><path d="M0 4H24" {_stroke(number)}/></svg> {escape(series.name)}</span>'
        for number, series in enumerate(plot.series)
        if series.name
    )
    title = escape(plot.title) + (" (log scale)" if plot.log_y else "")
    return (
        f'<figure class="plot"><figcaption>{title}</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{title}">{"".join(parts)}</svg><div class="legend">{legend}</div></figure>'
    )
