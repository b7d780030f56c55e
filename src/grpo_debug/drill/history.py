"""What drills add to the learner's progress, and take from it. A kit's drills are someone else's, and add nothing."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence

from grpo_debug.drill import deal
from grpo_debug.drill.folder import Drill
from grpo_debug.learn.progress import Progress

_SEEDS_TRIED, _HINTS_ALLOWED = 150, 1


def _name(drill: Drill) -> str:
    return hashlib.sha256(drill.key.script.encode()).hexdigest()[:16]


def note_dealt(progress: Progress, drill: Drill) -> None:
    if drill.key.bugs:
        progress.drills.setdefault(_name(drill), [])


def note_outcome(progress: Progress, drill: Drill, fixed: Collection[str], is_over: bool) -> None:
    """Each bug counts once: when it is first seen fixed, or as missed when the drill is given up."""
    counted, used = progress.drills.get(_name(drill)), drill.progress
    for number, bug in enumerate(drill.key.bugs, 1):
        if counted is not None and bug.check not in counted and (is_over or bug.check in fixed):
            told = used.checks_run or used.hints.get(str(number), 0) > _HINTS_ALLOWED
            progress.note("bugs", bug.check, right=bug.check in fixed and not told)
            counted.append(bug.check)


def seed_with(due: Sequence[str], level: str | None, first: int) -> int:
    """A seed that deals many of the due bugs. Choosing the seed, not the bugs, keeps the drill repeatable from it."""
    seeds = range(first, first + (_SEEDS_TRIED if due else 1))
    return max(seeds, key=lambda seed: min(len(set(deal.draw(seed, level)[1]) & set(due)), 2))
