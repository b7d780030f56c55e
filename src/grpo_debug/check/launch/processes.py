"""Checks a run of several processes: each is watched on its own, and their reports become one."""

from __future__ import annotations

import json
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
from grpo_debug.check.launch import runner
from grpo_debug.check.model import Report
from grpo_debug.check.report.merging import merge
from grpo_debug.check.request import RefusalError, Request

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
