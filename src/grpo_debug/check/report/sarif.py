"""The report as SARIF 2.1.0, which code-scanning services read."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote

from grpo_debug import __version__, notebooks
from grpo_debug.check.model import Finding, Location, Report
from grpo_debug.check.report.paths import shorten
from grpo_debug.outcomes import CLEAN, ERRORS_FOUND


def _text(words: str) -> dict[str, str]:
    return {"text": words.replace("{", "{{").replace("}", "}}")}  # braces would be placeholders


def _location(place: Location) -> dict[str, Any]:
    file, cell = notebooks.place(place.file)
    path = Path(shorten(file))
    where: dict[str, Any] = {
        "artifactLocation": {"uri": path.as_uri() if path.is_absolute() else quote(path.as_posix())}
    }
    if cell is None:  # a cell's lines are not the file's
        where["region"] = {"startLine": max(place.line, 1)}
    label = place.label if cell is None else f"code cell {cell}, line {place.line}: {place.label}"
    return {"physicalLocation": where, **({"message": _text(label)} if label else {})}


def _rule(finding: Finding) -> dict[str, Any]:
    return {
        "id": finding.check,
        "shortDescription": _text(finding.message),
        "fullDescription": _text(finding.effect),
        "help": _text(finding.fix),
        "defaultConfiguration": {"level": finding.level},
    }


def _result(number: int, finding: Finding) -> dict[str, Any]:
    return {
        "ruleId": finding.check,
        "ruleIndex": number,
        "level": finding.level,
        "message": _text(f"{finding.message[:1].upper()}{finding.message[1:]}. {finding.detail} {finding.fix}"),
        "locations": [_location(finding.location)],
        "relatedLocations": [{"id": n, **_location(place)} for n, place in enumerate(finding.related)],
        "properties": {"evidence": finding.evidence},
    }


def render(report: Report) -> str:
    """No results must not read as all clear, so what was not checked is among the notifications."""
    notes = [("note", f"{entry.check} was not checked: {entry.reason}.") for entry in report.not_checked]
    notes += [("note", remark) for remark in report.remarks]
    if report.verdict == "unverified":
        notes += [("note", f"The update is unverified: {gap.reason}. {gap.advice}") for gap in report.gaps]
    if report.crash:
        notes.append(("error", f"The script {report.ending}: {report.crash.error}"))
    if not report.was_judged:
        notes.append(("error", f"Nothing could be judged: {report.why_unjudged}."))
    invocation = {
        "executionSuccessful": report.exit_status in (CLEAN, ERRORS_FOUND),
        "exitCode": report.exit_status,
        "toolExecutionNotifications": [{"level": level, "message": _text(words)} for level, words in notes],
    }
    run = {
        "tool": {"driver": {"name": "grpo-debug", "version": __version__, "rules": list(map(_rule, report.findings))}},
        "invocations": [invocation],
        "results": [_result(number, finding) for number, finding in enumerate(report.findings)],
        "properties": {
            "verdict": report.verdict,
            "passed": report.passed,
            "recognised": report.recognised,
            "algorithm": report.algorithm,
        },
    }
    schema = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [run]}, indent=2, allow_nan=False)
