"""Grades a script by running it under the checker."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from grpo_debug.check.launch import runner
from grpo_debug.check.model import Finding, Location, Report
from grpo_debug.check.request import RefusalError, Request
from grpo_debug.drill import DEFAULT_TIMEOUT, coverups, tasks
from grpo_debug.drill.key import Key

# What any GRPO must be seen to get right. For a script written from scratch, these are the score.
ESSENTIALS = (
    "sampled-from-logits",
    "degenerate-group",
    "not-a-logprob",
    "missing-epsilon",
    "wrong-grouping",
    "advantage-misaligned",
    "ratio-not-exp",
    "broken-clip",
    "objective-sign",
    "kl-sign",
    "no-update",
    "grad-clip-misplaced",
)
_DEPEND_ON_LUCK = ("tied-group-noise", "no-signal")  # a tie in the rollouts watched; real learning is judged apart

Namer = Callable[[int], str]  # a line's number, as the learner would find it


@dataclass
class Grade:
    fixed: dict[str, bool]  # by check
    problems: list[str] = field(default_factory=list)  # whatever else stands in the way; none names an unfixed bug
    on_hold: set[str] = field(default_factory=set)  # their checks pass, but a new fault is in the way
    still_there: set[str] = field(default_factory=set)  # to hint at; none while a new fault or a crash is in the way
    rewards: tuple[float, float] | None = None  # at the start and at the end, by the task's own measure
    report: Report | None = None  # of a run that could be judged

    @property
    def passed(self) -> bool:
        return all(self.fixed.values()) and not self.problems


def request_for(key: Key, script: Path) -> Request:
    return Request(str(script), on_policy=key.regime == "on-policy", heed_comments=False, follow=True)


def grade(key: Key, source: str, script: Path | None, name_line: Namer, timeout: float = DEFAULT_TIMEOUT) -> Grade:
    """`script` is the file that holds `source`, if there is one."""
    try:
        compile(source, "train.py", "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        place = f" in {name_line(error.lineno)}" if isinstance(error, SyntaxError) and error.lineno else ""
        return _ungraded(key, f"There is a syntax error{place}: {getattr(error, 'msg', error)}.")
    with tempfile.TemporaryDirectory() as folder:
        if script is None:
            script = Path(folder, "train.py")
            script.write_text(source, encoding="utf-8")
        try:
            report = runner.run(request_for(key, script), timeout)
        except RefusalError as refusal:
            return _ungraded(key, str(refusal))
    if report.ending == "interrupted":
        raise KeyboardInterrupt
    return judge(key, source, report, name_line)


def _checks(key: Key) -> list[str]:
    return [bug.check for bug in key.bugs] or list(ESSENTIALS)


def _ungraded(key: Key, *problems: str) -> Grade:
    return Grade(dict.fromkeys(_checks(key), False), list(problems))


def judge(key: Key, source: str, report: Report, name_line: Namer) -> Grade:
    def where(place: Location | None) -> str:
        own = place is not None and Path(place.file).name == Path(report.script).name
        return f" in {name_line(place.line)}" if place and own else ""

    if report.ending == "timed-out":
        place = where(report.crash.location if report.crash else None)
        return _ungraded(key, f"The script was still running{place} when its time was up. Look for an endless loop.")
    if report.ending == "crashed" and report.crash:
        return _ungraded(key, f"The script crashed{where(report.crash.location)}: {report.crash.error[:300]}")
    if not report.rollouts:
        return _ungraded(
            key, f"No policy-gradient loss was seen. {' '.join(report.remarks)}".strip(), coverups.NO_UPDATE
        )

    implanted = {bug.check for bug in key.bugs}
    unfixed = implanted - set(report.passed)
    new = [f for f in report.findings if f.level != "note" and f.check not in (*implanted, *_DEPEND_ON_LUCK)]
    result = Grade({check: check in report.passed and not (new and key.bugs) for check in _checks(key)}, report=report)
    result.on_hold, result.still_there = (implanted - unfixed, set()) if new else (set(), unfixed)
    result.problems += [_describe(finding, where(finding.location), bool(key.bugs)) for finding in new]
    result.problems += coverups.seen_in(source, key, report, unfixed)
    if report.recognised.get("kl") == "none" and "old-logprob-attached" not in unfixed:
        result.problems.append(coverups.NO_KL)
    if not unfixed and not result.problems:  # any earlier, an unfixed bug could be what these describe
        if tasks.is_rigged(key, report.episodes):
            result.problems.append(coverups.RIGGED)
        elif departures := list(_departures(key, report)):
            result.problems += departures
        elif reason := tasks.why_not_learnt(key, report.episodes):
            result.problems.append(reason)
        else:
            result.rewards = tasks.ends(tasks.curve(key, report.episodes))
    return result


def _describe(finding: Finding, place: str, is_new: bool) -> str:
    if is_new:
        return (
            f"Your changes brought a new fault{place}: {finding.message} ({finding.check}). No fix "
            "counts until it is gone."
        )
    return f"{finding.check}{place}: {finding.message}. {finding.detail} {finding.fix}"


def _departures(key: Key, report: Report) -> Iterator[str]:
    """Where the algorithm that the checker recognised is not the header's."""
    seen = report.recognised

    def near(text: str, *wanted: float, within: float) -> bool:
        numbers = [float(number) for number in re.findall(r"\b\d[\d.]*(?:e-\d+)?", text)]
        return len(numbers) == len(wanted) and all(abs(a - b) <= within for a, b in zip(numbers, wanted, strict=True))

    coefficient = seen["kl"].partition("coefficient")[2]
    epsilon = seen["advantage"].partition("std +")[2]
    one_step = key.regime == "on-policy"
    expectations = {
        f"a clip from {1 - key.clip:g} to {1 + key.clip:g}": (
            "clip",
            near(seen["clip"], 1 - key.clip, 1 + key.clip, within=0.011),
        ),
        f"a KL coefficient of {key.kl_coef:g}": (
            "kl",
            not coefficient or near(coefficient, key.kl_coef, within=key.kl_coef / 4),
        ),
        "a ratio for each action": ("ratio", seen["ratio"] == "per token"),
        "advantages divided by the group's std, with at most a small epsilon": (
            "advantage",
            "std" in seen["advantage"] and (not epsilon or near(epsilon, 0, within=0.011)),
        ),
        f"groups of {key.group_size}": ("group_size", seen["group_size"] == str(key.group_size)),
        f"{'one update' if one_step else 'several updates'} on each rollout": (
            "updates_per_rollout",
            (seen["updates_per_rollout"] == "1") == one_step,
        ),
    }
    for wanted, (part, holds) in expectations.items():
        if not holds:
            yield f"This is another algorithm now. The drill has {wanted}; your script has: {seen[part]}."
    unseen = [entry for entry in report.not_checked if entry.check in ESSENTIALS]
    if unseen and all(holds for _, holds in expectations.values()):
        yield f"The header asks for something that was not seen ({unseen[0].check}): {unseen[0].reason}."
