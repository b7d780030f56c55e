"""What the checker must say of a variant."""

import functools
import tempfile
from pathlib import Path

from harness import check_source


def report_on(source):
    with tempfile.TemporaryDirectory() as folder:
        return check_source(Path(folder), source)


@functools.cache
def _algorithm(source):
    return report_on(source).algorithm


def outcome_of_mutant(source, original):
    """Its verdict, or "all clear" if it is verified as the original's algorithm, which its gradient is not."""
    report = report_on(source)
    return "all clear" if report.verdict == "verified" and report.algorithm == _algorithm(original) else report.verdict


def outcome_of_rewrite(source):
    """Its verdict, with the checks behind a false alarm."""
    report = report_on(source)
    return " ".join([report.verdict, *(finding.check for finding in report.findings if finding.level != "note")])
