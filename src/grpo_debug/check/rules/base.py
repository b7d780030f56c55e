"""What a rule is: a check's id, its explanation and its logic, in one place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from grpo_debug.check.analysis.replay import UnknownError
from grpo_debug.check.analysis.run import Run
from grpo_debug.check.capture.sites import Site
from grpo_debug.check.capture.tape import Value
from grpo_debug.check.model import NO_LOSS
from grpo_debug.outcomes import Level

Place = tuple[Site | Value | None, str]  # with a label; the first that exists is the finding's location
T = TypeVar("T")


@dataclass
class Fault:
    message: str
    detail: str  # what was measured, in words
    evidence: dict[str, Any]
    places: list[Place]
    fix: str | None = None  # when there is a better one than the rule's own
    level: Level | None = None
    symptom_of: tuple[str, ...] = ()
    explains_crash: bool = False


Judge = Callable[[Run], Fault | None]


@dataclass(frozen=True)
class Rule:
    """`judge` returns a fault, returns None for a pass, or raises UnknownError with the reason that it cannot tell."""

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


@dataclass
class Family:
    name: str
    needs_draws: bool = False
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
    ) -> Callable[[Judge], Judge]:
        def register(judge: Judge) -> Judge:
            needs = needs_rollout, needs_draws or self.needs_draws
            self.rules.append(Rule(id, level, self.name, wrong, effect, fix, judge, masked_by, *needs))
            return judge

        return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnknownError(reason)


def first(items: Iterable[T]) -> T | None:
    return next(iter(items), None)


def require_rollout(run: Run) -> None:
    require(run.rollouts, run.unreadable or NO_LOSS)
