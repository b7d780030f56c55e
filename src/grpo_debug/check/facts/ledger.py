"""What the audit has found so far."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from grpo_debug.check.facts.surrogate import SAME_WEIGHT
from grpo_debug.check.model import Gap
from grpo_debug.check.recording.schema import Array, Where

ODD = "an unusual step"


@dataclass(frozen=True)
class Misfit:
    factor: str
    detail: str
    share: float | None  # of the gradient, in the first update that shows it; None if it could not be measured
    tokens: int
    places: Where


@dataclass
class Audit:
    tokens: int = 0
    updates: int = 0
    residual: float = 0.0  # the largest share of an update's gradient that is left over
    gaps: list[Gap] = field(default_factory=list)
    misfits: list[Misfit] = field(default_factory=list)
    advantage_clip: float | None = None
    entropy: float | None = None

    def misfit(self, factor: str, detail: str, real: Array, expected: Array, places: Where) -> None:
        """The arrays are the tokens' weights."""
        off = ~np.isclose(real, expected, rtol=SAME_WEIGHT, atol=SAME_WEIGHT * np.abs(expected).mean())
        self.misfits.append(Misfit(factor, detail, share(real, expected), int(off.sum()), places))


def share(real: Array, expected: Array) -> float:
    return float(np.linalg.norm(real - expected) / (max(np.linalg.norm(real), np.linalg.norm(expected)) or 1.0))
