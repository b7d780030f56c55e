"""A KL term, as measured."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from grpo_debug.check.capture.tape import Array, Value

Effect = Literal["pulls", "pushes", "detached", "zero-mean", "unknown"]


@dataclass(eq=False)
class Penalty:
    place: Value  # where the policy meets the reference
    reference: Value
    estimator: str
    effect: Effect
    coefficient: float | None = None
    gap: float | None = None  # the largest difference of log-probs between the two, as recorded
    reached: Array | None = None  # the tokens that it gives gradient to
    is_old: bool = False  # the reference is the ratio's denominator
