"""The code that a quiz is about: a learner's drill, or the listing that comes with the quiz."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Code:
    name: str
    source: str


@dataclass(frozen=True)
class MetBug:
    check: str
    lines: Sequence[int]  # in the script as dealt
    is_omission: bool  # so `lines` are only near it
    lesson: str = ""


@dataclass(frozen=True)
class Subject:
    code: Code | None = None  # the learner's own, if there was a drill
    roles: Mapping[str, Sequence[int]] = field(default_factory=dict)  # the lines of `code` that do each job
    dealt: Code | None = None
    bugs: Sequence[MetBug] = ()
    clip: float | None = None
    kl_coef: float | None = None
    group_size: int | None = None
    groups: Sequence[Sequence[float]] = ()  # rewards from their run
    ratios: Sequence[tuple[float, float, float]] = ()  # lowest, mean and highest, in each update on a rollout of theirs
    minutes_left: float = 0.0
