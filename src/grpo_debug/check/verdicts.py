"""Applies the rules to a run: one finding for each cause, with its symptoms folded under it."""

from __future__ import annotations

import linecache
import math
import os
import re
import traceback
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from grpo_debug.check.analysis import unseen
from grpo_debug.check.analysis.replay import UnknownError
from grpo_debug.check.analysis.run import Run
from grpo_debug.check.capture.sites import Site, is_checker_file
from grpo_debug.check.capture.tape import Value
from grpo_debug.check.model import INCOMPLETE, Crash, Finding, Location, NotChecked, Report
from grpo_debug.check.rules import RULES, library_settings
from grpo_debug.check.rules.base import Fault, Place, Rule, require_rollout
from grpo_debug.outcomes import LEVELS

STRICT = "GRPO_DEBUG_STRICT"  # set it to see the traceback of a fault in the checker itself
_IGNORE_COMMENT = re.compile(r"#\s*grpo-debug:\s*ignore\[([^\]]*)\]")
_MOST_PLACES, _MOST_LIBRARY_PLACES = 3, 2

Verdict = Fault | str | None  # failed; not checked, and why; passed


def excuse(error: Exception) -> str:
    """The reason to give for a fact that could not be established."""
    if isinstance(error, UnknownError):
        return str(error)
    if os.environ.get(STRICT):
        raise error
    return f"the checker failed here ({type(error).__name__}: {error})"[:200]


def _verdict(rule: Rule, run: Run) -> Verdict:
    try:
        if rule.needs_rollout:
            require_rollout(run)
        verdict: Verdict = rule.judge(run)
    except Exception as error:
        verdict = excuse(error)
    return unseen.REASON if rule.needs_draws and run.is_unseen and not isinstance(verdict, Fault) else verdict


def judge(run: Run, report: Report, ignore: Collection[str], heed_comments: bool) -> None:
    verdicts = {rule.id: _verdict(rule, run) for rule in RULES.values()}
    causes = enter(verdicts, report, ignore, heed_comments)
    for check, verdict in verdicts.items() if report.crash and report.ending == "crashed" else ():
        if report.crash and isinstance(verdict, Fault) and verdict.explains_crash and _explains(run, check):
            report.crash.explained_by = report.crash.explained_by or causes[check] or check


def withdraw(report: Report) -> None:
    """A lost draw or step looks like the script's fault, and a lost fault like a pass. So neither is claimed."""
    if suspects := [finding.check for finding in report.findings if finding.level != "note"]:
        report.remarks.append(f"What was recorded points to {', '.join(suspects)}, but the gaps could cause that.")
    report.findings, report.passed = [], []
    report.not_checked = [NotChecked(check, INCOMPLETE) for check in RULES]
    if report.crash:
        report.crash.explained_by = None


def enter(
    verdicts: Mapping[str, Verdict], report: Report, ignore: Collection[str], heed_comments: bool
) -> dict[str, str | None]:
    """Puts a verdict on every check into the report. Returns the finding that hides each, if one does."""

    def cause_of(check: str) -> str | None:
        verdict = verdicts[check]
        suspects = RULES[check].masked_by + (verdict.symptom_of if isinstance(verdict, Fault) else ())
        cause = next((other for other in suspects if isinstance(verdicts[other], Fault)), None)
        return cause and (cause_of(cause) or cause)

    causes = {check: cause_of(check) for check in RULES}
    for check, verdict in verdicts.items():
        cause = causes[check]
        found = finding(RULES[check], verdict, report.script) if isinstance(verdict, Fault) and not cause else None
        if check in ignore or (found and heed_comments and is_silenced(found)):
            report.ignored.append(check)
            report.not_checked.append(NotChecked(check, "ignored, as asked"))
        elif found:
            found.symptoms = [other for other in RULES if causes[other] == check and isinstance(verdicts[other], Fault)]
            report.findings.append(found)
        elif isinstance(verdict, str):
            report.not_checked.append(NotChecked(check, verdict))
        elif cause:
            report.not_checked.append(NotChecked(check, f"hidden by {cause}; fix that first"))
        else:
            report.passed.append(check)
    report.findings.sort(key=lambda finding: LEVELS.index(finding.level))
    return causes


def _explains(run: Run, check: str) -> bool:
    """A NaN somewhere in the run explains only a crash that tripped over one."""
    failure = run.failure
    return failure is not None and (
        failure.origin is not None or failure.division is not None or check == "sampled-from-logits"
    )


def _sites(places: list[Place]) -> list[tuple[Site, str]]:
    return [(site, label) for place, label in places if (site := place.site if isinstance(place, Value) else place)]


def locate(places: list[Place]) -> list[Location]:
    """The innermost line of each place; then their callers, and the library line that did the work."""
    sites = _sites(places)
    found = [replace(location, label=label) for site, label in sites for location in site.locations()[:1]]
    for site, _ in sites[:1] if len({(place.file, place.line) for place in found}) < _MOST_PLACES else ():
        found += [replace(location, label="called from here") for location in site.locations()[1:2]]
    distinct: dict[tuple[str, int], Location] = {}
    for location in found:
        distinct.setdefault((location.file, location.line), location)
    inner: dict[tuple[str, int], Location] = {}
    for site, label in sites if sites and sites[0][0].library else ():
        if place := site.library_location():
            inner.setdefault((place.file, place.line), replace(place, label=label))
    return list(distinct.values())[:_MOST_PLACES] + list(inner.values())[:_MOST_LIBRARY_PLACES]


def finding(rule: Rule, fault: Fault, script: str) -> Finding:
    location, *related = locate(fault.places) or [Location(script, 1)]
    own, advice = library_settings.behind(rule.id, [site for site, _ in _sites(fault.places)])
    return Finding(
        rule.id,
        fault.level or rule.level,
        fault.message,
        fault.detail,
        _plain(fault.evidence),
        rule.effect,
        (fault.fix or rule.fix) + advice,
        location,
        [*related, *(place for place in own if (place.file, place.line) != (location.file, location.line))],
    )


def _plain(item: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(item, dict):
        return {key: _plain(part) for key, part in item.items()}
    if isinstance(item, float):
        return float(f"{item:.6g}") if math.isfinite(item) else None
    return item


def is_silenced(finding: Finding) -> bool:
    comments = (
        _IGNORE_COMMENT.search(linecache.getline(place.file, place.line))
        for place in (finding.location, *finding.related)
    )
    return any(finding.check in re.split(r"[\s,]+", comment[1]) for comment in comments if comment)


def crash(error: BaseException | None, where: Site) -> Crash:
    location = next(iter(locate([(where, "raised here" if error else "it was here")])), None)
    if error is None:
        return Crash("", location)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_checker_file(frame.filename)]
    summary = (
        f"the script exited with {error.code!r}"
        if isinstance(error, SystemExit)
        else "".join(traceback.format_exception_only(error))
    )
    return Crash(summary.strip(), location, "".join(traceback.format_list(frames)))
