"""Whether the numbers that a line gave are those that turn up in some advantages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from grpo_debug.check.recording.schema import SAME_NUMBER, Array, Slot

_LEAST_COVERED = 0.5  # of the distinct rewards: a line in one branch gives only some


class Rewards:
    def __init__(self, slots: Iterable[Slot]) -> None:
        self._by_term: dict[str, set[float]] = defaultdict(set)
        for slot in slots:
            for name, number in {"": slot.given, **slot.terms}.items():
                self._by_term[name].add(number)

    def come_from(self, values: Array) -> bool:
        """They, or one of their terms."""
        return any(_share_among(numbers, values) >= _LEAST_COVERED for numbers in self._by_term.values())


def _share_among(numbers: Collection[float], values: Array) -> float:
    wanted, values = np.array(list(numbers)), np.unique(values[np.isfinite(values)])
    if not len(values):
        return 0.0
    after = np.searchsorted(values, wanted).clip(max=len(values) - 1)
    gaps = np.minimum(np.abs(values[after] - wanted), np.abs(values[after - 1] - wanted))
    return float(np.mean(gaps <= SAME_NUMBER * (1 + np.abs(wanted))))
