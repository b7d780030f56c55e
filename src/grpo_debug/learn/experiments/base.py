"""What an experiment is."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_debug.figures.model import Figure, Plot, Series

Measurements = dict[str, Any]  # as JSON holds them
Curves = Sequence[Sequence[float]]  # one for each seed


@dataclass(frozen=True)
class Claim:
    text: str
    holds: Callable[[Measurements], bool]


@dataclass(frozen=True)
class Experiment:
    topic: str
    setup: str  # what is run, in words
    measure: Callable[[int], Measurements]  # from a seed
    figures: Callable[[Measurements], list[Figure]]
    claims: Mapping[str, Claim]


def ends(curves: Curves) -> list[float]:
    """Each seed's mean over the last fifth."""
    return [statistics.fmean(curve[-max(len(curve) // 5, 1) :]) for curve in curves]


def final(curves: Curves) -> float:
    return statistics.fmean(ends(curves))


def gain(curves: Curves) -> float:
    return final(curves) - statistics.fmean(curve[0] for curve in curves)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.fmean(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def over_seeds(title: str, runs: Mapping[str, Curves], x_label: str = "rollout", log_y: bool = False) -> Plot:
    """The mean of each variant's curves, in a band from the lowest to the highest."""
    series = []
    for name, curves in runs.items():
        columns = list(zip(*curves, strict=True))
        mean, low, high = ([summary(column) for column in columns] for summary in (statistics.fmean, min, max))
        series.append(Series(name, range(1, len(columns) + 1), mean, low, high))
    return Plot(f"{title}: mean and range of {len(next(iter(runs.values())))} seeds", x_label, series, log_y=log_y)
