"""What a rule is: a check's id, its explanation and its logic, in one place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from grpo_debug.check.facts.run import Run
from grpo_debug.check.model import NO_LOSS
from grpo_debug.check.recording.schema import Pass, Where, require
from grpo_debug.outcomes import Level

T = TypeVar("T")


@dataclass
class Failed:
    message: str
    detail: str  # what was measured, in words
    evidence: dict[str, Any]
    places: Where
    fix: str | None = None  # when there is a better one than the rule's own
    level: Level | None = None
    symptom_of: tuple[str, ...] = ()
    explains_crash: bool = False
    settings: str = ""  # the names of those that are its likeliest cause, and so come before its places
    groups: list[int] = field(default_factory=list)  # of the transcript: those that show it


@dataclass(frozen=True)
class Passed:
    evidence: str  # what was measured that shows the fault to be absent


Judge = Callable[[Run], Failed | Passed]


@dataclass(frozen=True)
class Rule:
    """If `judge` cannot tell, it raises UnknownError with the reason, and the check is not checked."""

    id: str
    level: Level
    family: str
    wrong: str
    effect: str
    fix: str
    judge: Judge
    masked_by: tuple[str, ...] = ()  # while one of these fails, this check's verdict means nothing
    needs_rollout: bool = True
    needs_draws: bool = False  # with the sampler out of sight it may still fail, but it cannot pass
    is_about_the_task: bool = False  # the gradient is accounted for all the same, if it is ignored


@dataclass
class Family:
    name: str
    needs_draws: bool = False
    is_about_the_task: bool = False
    rules: list[Rule] = field(default_factory=list)

    def rule(
        self,
        id: str,
        level: Level,
        *,
        wrong: str,
        effect: str,
        fix: str,
        masked_by: tuple[str, ...] = (),
        needs_rollout: bool = True,
        needs_draws: bool = False,
        is_about_the_task: bool = False,
    ) -> Callable[[Judge], Judge]:
        def register(judge: Judge) -> Judge:
            is_optional = (is_about_the_task or self.is_about_the_task) and level != "error"
            needs = needs_rollout, needs_draws or self.needs_draws, is_optional
            self.rules.append(Rule(id, level, self.name, wrong, effect, fix, judge, masked_by, *needs))
            return judge

        return register


def first(items: Iterable[T]) -> T | None:
    return next(iter(items), None)


def require_rollout(run: Run) -> None:
    require(run.rollouts, run.recording.unreadable or NO_LOSS)


def network(source: Pass | None, label: str) -> Where:
    return [(source.place if source else None, label)]
