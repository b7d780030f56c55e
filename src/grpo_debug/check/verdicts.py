"""Applies the rules to a run: one finding for each cause, with its symptoms folded under it."""

from __future__ import annotations

import linecache
import math
import os
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from grpo_debug.check.analysis.replay import UnknownError
from grpo_debug.check.analysis.run import Run
from grpo_debug.check.capture.tape import Value
from grpo_debug.check.model import Finding, Location, NotChecked, Report
from grpo_debug.check.rules import RULES
from grpo_debug.check.rules.base import Fault, Place, Rule, require_rollout

STRICT = "GRPO_DEBUG_STRICT"  # set it to see the traceback of a fault in the checker itself
_IGNORE_COMMENT = re.compile(r"#\s*grpo-debug:\s*ignore\[([^\]]*)\]")
_LEVELS = ("error", "warning", "note")
_MOST_PLACES = 3


def excuse(error: Exception) -> str:
    """The reason to give for a fact that could not be established."""
    if isinstance(error, UnknownError):
        return str(error)
    if os.environ.get(STRICT):
        raise error
    return f"the checker failed here ({type(error).__name__}: {error})"[:200]


def _verdict(rule: Rule, run: Run) -> Fault | str | None:
    try:
        if rule.needs_rollout:
            require_rollout(run)
        return rule.judge(run)
    except Exception as error:
        return excuse(error)


def judge(run: Run, report: Report, ignore: Collection[str], heed_comments: bool) -> None:
    verdicts = {rule.id: _verdict(rule, run) for rule in RULES.values()}

    def cause_of(check: str) -> str | None:
        verdict = verdicts[check]
        suspects = RULES[check].masked_by + (verdict.symptom_of if isinstance(verdict, Fault) else ())
        cause = next((other for other in suspects if isinstance(verdicts[other], Fault)), None)
        return cause and (cause_of(cause) or cause)

    causes = {check: cause_of(check) for check in RULES}
    for check, verdict in verdicts.items():
        cause = causes[check]
        finding = _finding(RULES[check], verdict, report.script) if isinstance(verdict, Fault) and not cause else None
        if isinstance(verdict, Fault) and verdict.explains_crash and report.crash and report.ending == "crashed":
            report.crash.explained_by = (
                report.crash.explained_by or (_explains(run, check) and (cause or check)) or None
            )
        if check in ignore or (finding and heed_comments and _silenced(finding)):
            report.ignored.append(check)
            report.not_checked.append(NotChecked(check, "ignored, as asked"))
        elif finding:
            finding.symptoms = [
                other for other in RULES if causes[other] == check and isinstance(verdicts[other], Fault)
            ]
            report.findings.append(finding)
        elif isinstance(verdict, str):
            report.not_checked.append(NotChecked(check, verdict))
        elif cause:
            report.not_checked.append(NotChecked(check, f"hidden by {cause}; fix that first"))
        else:
            report.passed.append(check)
    report.findings.sort(key=lambda finding: _LEVELS.index(finding.level))


def _explains(run: Run, check: str) -> bool:
    """A NaN somewhere in the run explains only a crash that tripped over one."""
    failure = run.failure
    return failure is not None and (
        failure.origin is not None or failure.division is not None or check == "sampled-from-logits"
    )


def locate(places: list[Place]) -> list[Location]:
    """The innermost line of each place; then their callers, and the library line that did the work."""
    sites = [(site, label) for place, label in places if (site := place.site if isinstance(place, Value) else place)]
    found = [replace(location, label=label) for site, label in sites for location in site.locations()[:1]]
    for site, _ in sites[:1] if len({(place.file, place.line) for place in found}) < _MOST_PLACES else ():
        found += [replace(location, label="called from here") for location in site.locations()[1:2]]
    distinct: dict[tuple[str, int], Location] = {}
    for location in found:
        distinct.setdefault((location.file, location.line), location)
    inner = next((replace(place, label=label) for site, label in sites[:1] if (place := site.library_location())), None)
    return list(distinct.values())[:_MOST_PLACES] + ([inner] if inner else [])


def _finding(rule: Rule, fault: Fault, script: str) -> Finding:
    location, *related = locate(fault.places) or [Location(script, 1)]
    return Finding(
        rule.id,
        fault.level or rule.level,
        fault.message,
        fault.detail,
        _plain(fault.evidence),
        rule.effect,
        fault.fix or rule.fix,
        location,
        related,
    )


def _plain(item: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(item, dict):
        return {key: _plain(part) for key, part in item.items()}
    if isinstance(item, float):
        return float(f"{item:.6g}") if math.isfinite(item) else None
    return item


def _silenced(finding: Finding) -> bool:
    comments = (
        _IGNORE_COMMENT.search(linecache.getline(place.file, place.line))
        for place in (finding.location, *finding.related)
    )
    return any(finding.check in re.split(r"[\s,]+", comment[1]) for comment in comments if comment)
