"""Tells a trend from noise. A reward may swing widely from step to step, so single rows decide nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo_debug.logs.table import Array


def window(values: Array) -> int:
    """A tenth of the run."""
    return min(max(len(values) // 10, 3), len(values))


def rolling(values: Array, width: int) -> Array:
    """The mean of each stretch of `width` rows, by its first row."""
    sums = np.concatenate([[0.0], np.cumsum(values)])
    return np.asarray((sums[width:] - sums[:-width]) / width)


def noise(values: Array) -> float:
    """The scatter of single rows around a slow trend."""
    return float(np.diff(values).std() / np.sqrt(2)) if len(values) > 2 else 0.0


def ends(values: Array, typical: Callable[[Array], Any] = np.median) -> tuple[float, float]:
    """Typical values at the start and at the end. A run moves fastest at first, so the start is kept short."""
    width = window(values)
    return float(typical(values[: min(width, 10)])), float(typical(values[-width:]))


def rises(values: Array) -> bool:
    """Whether the last third is above the start by more than noise explains, however soon it got there."""
    third = max(len(values) // 3, 1)
    scatter, late = noise(values), values[-third:].mean()
    starts = {1: 4.0, 3: 3.0, window(values): 2.5, third: 2.0}  # rows, and the standard errors needed
    margin = 1e-9 * abs(late)
    return any(late - values[:n].mean() > z * scatter * np.sqrt(1 / n + 1 / third) + margin for n, z in starts.items())


def surplus_from(values: Array, level: float) -> int:
    """The row from which on the values add up to the most above `level`."""
    return int(np.argmax(np.cumsum((values - level)[::-1])[::-1]))


def onset(values: Array, level: float) -> int:
    """The row from which on most values are above `level`, however far."""
    return surplus_from(np.sign(values - level), 0)


@dataclass(frozen=True)
class Fall:
    peak: float
    final: float
    row: int  # where it began
    is_collapse: bool  # it lost half the level, or most of what was gained


def fall(values: Array) -> Fall | None:
    """The worst drop, from a best stretch to the last, that is over a tenth and more than noise explains."""
    width, found = window(values), None
    while 3 <= width <= len(values) // 2:
        means = rolling(values, width)
        top = int(means.argmax())
        peak, final, gained = float(means[top]), float(means[-1]), float(means[top] - means[0])
        scatter = max(noise(values), noise(values[max(top - width // 2, 0) : top + width]))
        error = scatter * np.sqrt(2 / width) * (3.5 + np.log10(len(values) / width))  # more stretches, more luck
        drop, scale = peak - final, max(abs(peak), gained, abs(final))  # a reward that rises to 0 has not come from 0
        if drop > max(error, scale / 10, 1e-9):
            is_collapse = drop > scale / 2 or (gained > error and drop > 0.75 * gained)
            this = Fall(peak, final, top + onset(-values[top:], -(final + drop / 3)), is_collapse)
            if is_collapse:
                return this
            found = found or this
        width //= 3
    return found


def constant_from(values: Array) -> int:
    """The first row of the run of equal values at the end."""
    changes = np.flatnonzero(values != values[-1])
    return int(changes[-1]) + 1 if len(changes) else 0
