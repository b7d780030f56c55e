"""Grades drills as the command does, but in processes that are forked with torch loaded."""

import tempfile
from dataclasses import replace
from pathlib import Path

from harness import check_request

from grpo_debug.drill import grader


def run(key, source, follow=True):
    """The grade and the checker's report. Without `follow`, the script is stopped once it has been judged."""
    with tempfile.TemporaryDirectory() as name:
        script = Path(name, "train.py")
        script.write_text(source)
        request = grader.request_for(key, script)
        report = check_request(script.parent, request if follow else replace(request, follow=False))
    return grader.judge(key, source, report, lambda number: f"line {number}"), report
