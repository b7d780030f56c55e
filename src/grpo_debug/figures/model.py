"""What there is to show, apart from how."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

Cell = str | float | None


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float]  # a gap is a NaN
    low: Sequence[float] = ()  # with `high`, a band around the line
    high: Sequence[float] = ()


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    series: Sequence[Series]
    marks: Sequence[tuple[float, str]] = ()  # labelled places on the x axis
    log_y: bool = False  # for values above 0


Figure = Table | Plot


def cell_text(cell: Cell) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, str):
        return cell
    if math.isfinite(cell) and 1000 <= abs(cell) < 1e7:
        return f"{cell:,.0f}"
    return f"{cell + 0.0:.3g}"  # adding 0 turns -0 into 0


def span(values: Sequence[float]) -> tuple[float, float]:
    """The range of the finite values, widened if it is a point."""
    finite = [value for value in values if math.isfinite(value)]
    low, high = min(finite, default=0.0), max(finite, default=1.0)
    margin = abs(high) / 2 or 1.0
    return (low, high) if high - low > 1e-9 * abs(high) + 1e-300 else (low - margin, high + margin)


def heights(plot: Plot, values: Sequence[float]) -> list[float]:
    """Where values lie on the plot's y axis."""
    return [math.log10(value) if value > 0 else math.nan for value in values] if plot.log_y else list(values)
