"""Measures what a drill's bugs really do to the reward."""

from __future__ import annotations

import contextlib
import io
import statistics
from dataclasses import dataclass
from typing import Any

from grpo_debug.drill import tasks
from grpo_debug.drill.key import Key

SEEDS = 3
_CLEAR = 0.03  # a difference in mean reward that counts, if every seed shows it


@dataclass(frozen=True)
class Effect:
    name: str
    runs: list[list[float]]  # the reward of each rollout, for each seed
    verdict: str

    @property
    def curve(self) -> list[float]:
        return [statistics.fmean(rewards) for rewards in zip(*self.runs, strict=True)]

    @property
    def final(self) -> str:
        finals = [tasks.ends(run)[1] for run in self.runs]
        return f"{statistics.fmean(finals):.2f} ({min(finals):.2f} to {max(finals):.2f})"


def histories(source: str, seeds: int = SEEDS) -> list[list[float]]:
    """`source` is one of our own scripts, never the learner's."""
    script: dict[str, Any] = {"__name__": "drill"}
    exec(compile(source, "train.py", "exec"), script)
    first, runs = script["SEED"], []
    for script["SEED"] in range(first, first + seeds):
        with contextlib.redirect_stdout(io.StringIO()):
            runs.append(script["main"]())
    return runs


def _verdict(runs: list[list[float]], correct: list[list[float]]) -> str:
    pairs = list(zip(runs, correct, strict=True))
    at_the_end = [tasks.ends(ours)[1] - tasks.ends(theirs)[1] for ours, theirs in pairs]
    throughout = [statistics.fmean(ours) - statistics.fmean(theirs) for ours, theirs in pairs]
    if max(at_the_end) < -_CLEAR:
        return "ends lower"
    if max(throughout) < -_CLEAR:
        return "learns more slowly"
    return "learns faster here" if min(throughout) > _CLEAR else "no clear effect on the reward"


def measure(key: Key) -> list[Effect]:
    """The solution first, then each bug alone, then all together."""
    correct = histories(key.solution)
    scripts = {bug.check: key.with_bugs([bug]) for bug in key.bugs} | ({"as dealt": key.script} if key.bugs[1:] else {})
    faulty = ((name, histories(source)) for name, source in scripts.items())
    return [Effect("correct", correct, ""), *(Effect(name, runs, _verdict(runs, correct)) for name, runs in faulty)]
