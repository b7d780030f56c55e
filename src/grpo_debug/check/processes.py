"""Checks a run of several processes: each is watched on its own, and their reports become one."""

from __future__ import annotations

import json
import math
import os
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil

from grpo_debug import files
from grpo_debug.check import runner
from grpo_debug.check.model import NO_LOSS, Finding, NotChecked, Report
from grpo_debug.check.request import RefusalError, Request
from grpo_debug.outcomes import LEVELS

_SURPRISE_NEEDED, _MOSTLY = math.log(1e9), 0.9
_ENDINGS = ("interrupted", "crashed", "timed-out", "stopped", "finished")  # the first that any process had counts
_TO_GATHER = 60.0  # seconds beyond the time limit


def launched() -> tuple[int, int]:
    """This process's number on its machine and their count, if `torchrun` or `accelerate launch` started us."""
    try:
        return int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    except (KeyError, ValueError):
        return 0, 1


def launch(request: Request, count: int, timeout: float, show_output: bool, on_progress: runner.OnProgress) -> Report:
    """Starts the processes with the variables that `torchrun` would give them."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    shared |= {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    with ExitStack() as stack:
        ranks: list[Mapping[str, str]] = [{**shared, "RANK": str(n), "LOCAL_RANK": str(n)} for n in range(count)]
        scripts = [stack.enter_context(runner.started(replace(request, has_peers=True), show_output, r)) for r in ranks]
        return merge(runner.collect(scripts, timeout, on_progress))


def join(request: Request, timeout: float, show_output: bool) -> Report | None:
    """For one of the processes of a launcher. The first on each machine gets the merged report."""
    rank, count = launched()
    folder, deadline = _meeting_place(), time.monotonic() + timeout + _TO_GATHER
    with runner.started(replace(request, has_peers=True), show_output) as script:
        (own,) = runner.collect([script], timeout)
        files.write_text(folder / f"{rank}.json", json.dumps(own.to_json()))
        # The script stays alive meanwhile: the others may need it for one more step.
        _until(lambda: len(list(folder.glob("*.json"))) == count or not folder.exists(), deadline)
    if rank:
        return None
    paths = sorted(folder.glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    reports = [Report.from_json(json.loads(path.read_text(encoding="utf-8"))) for path in paths]
    for path in paths:
        path.unlink()
    folder.rmdir()
    merged = merge(reports)
    if len(reports) < count:
        merged.ending = "timed-out"
        merged.remarks.append(f"Only {len(reports)} of {count} processes gave a report.")
    return merged


def _meeting_place() -> Path:
    launcher = psutil.Process(os.getppid())
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    folder = Path(tempfile.gettempdir(), f"grpo-debug-{launcher.pid}-{launcher.create_time():.0f}-{attempt}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if hasattr(os, "getuid") and folder.lstat().st_uid != os.getuid():
        raise RefusalError(f"{folder} belongs to another user. Set TMPDIR to a folder of your own.")
    return folder


def _until(done: Callable[[], bool], deadline: float) -> None:
    while not done() and time.monotonic() < deadline:
        time.sleep(0.05)


def merge(reports: list[Report]) -> Report:
    """The reports are in the order that they came, so the first crash is the cause of the others."""
    findings: dict[str, Finding] = {}
    for finding in (*_shared_draws(reports), *(finding for report in reports for finding in report.findings)):
        findings.setdefault(finding.check, finding)
    hidden = {symptom for finding in findings.values() for symptom in finding.symptoms}
    judged = [report for report in reports if report.rollouts] or reports
    # A check has passed only if it did in every process that trained, or whose training could not be read.
    doubtful = [report for report in reports if report.rollouts or any(x.reason != NO_LOSS for x in report.not_checked)]
    reasons = {entry.check: entry.reason for report in (doubtful or reports)[::-1] for entry in report.not_checked}
    idle = [f"In {len(reports) - len(judged)} of the processes, {NO_LOSS}."] * (len(judged) < len(reports))
    ending = min((report.ending for report in reports), key=_ENDINGS.index)
    return replace(
        judged[0],
        ending=ending,
        findings=sorted(findings.values(), key=lambda finding: LEVELS.index(finding.level)),
        passed=[check for check in judged[0].passed if check not in {*findings, *reasons, *hidden}],
        not_checked=[NotChecked(check, reason) for check, reason in reasons.items() if check not in findings],
        crash=next((report.crash for report in reports if report.ending == ending), None),
        remarks=[*idle, *dict.fromkeys(remark for report in judged for remark in report.remarks)],
        processes=len(reports),
    )


def _shared_draws(reports: list[Report]) -> list[Finding]:
    drawn = [report.draws for report in reports if report.draws]
    for number, ours in enumerate(drawn):
        for theirs in drawn[:number]:
            pairs = list(zip(ours.calls, theirs.calls, strict=False))
            same = [logp for (digest, logp), (other, _) in pairs if digest == other]
            if len(same) >= _MOSTLY * len(pairs) and -sum(same) > _SURPRISE_NEEDED:
                detail = (
                    f"Two processes drew the very same tokens in {len(same)} of {len(pairs)} calls of the sampler. "
                    f"Independent draws would do so once in 1e{-sum(same) / math.log(10):.0f} runs."
                )
                evidence = {"identical_calls": len(same), "calls": len(pairs), "processes": len(reports)}
                return [replace(ours.if_shared, detail=detail, evidence=evidence)]
    return []
