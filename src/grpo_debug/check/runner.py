"""Starts the script in a process of its own, waits for its report, and leaves nothing running."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import IO

import psutil

from grpo_debug.check import request as protocol
from grpo_debug.check.model import Crash, Ending, Report
from grpo_debug.check.request import RefusalError, Request

DEFAULT_TIMEOUT = 600.0
_POLL = 0.02
_TO_ANSWER = 15.0  # seconds for a script that is told to stop to hand in what it has
_TO_EXIT = 5.0  # for one that ended by itself to close its files
_OUTPUT_KEPT = 4000


def run(
    request: Request,
    timeout: float = DEFAULT_TIMEOUT,
    show_output: bool = False,
    on_progress: Callable[[int], None] | None = None,
) -> Report:
    if not request.is_module:
        _require_script(Path(request.target))
    with tempfile.TemporaryDirectory(prefix="grpo-debug-") as name, tempfile.TemporaryFile() as output:
        folder = Path(name)
        (folder / protocol.REQUEST_FILE).write_text(json.dumps(asdict(request)), encoding="utf-8")
        # The script's output goes to our standard error, which keeps standard output for the report.
        sink = 2 if show_output else output.fileno()
        command = [sys.executable, "-P", "-m", "grpo_debug.check.child", name]
        child = subprocess.Popen(command, stdout=sink, stderr=sink, env=_environment(), start_new_session=True)
        try:
            ending = _wait(child, folder, timeout, on_progress)
        finally:
            _end(child)
        if (refusal := folder / protocol.REFUSAL_FILE).exists():
            raise RefusalError(refusal.read_text(encoding="utf-8"))
        if not (written := folder / protocol.REPORT_FILE).exists():
            died = (
                f"its process ended with status {child.returncode}, and left no report" if ending == "crashed" else ""
            )
            return Report(request.target, ending, crash=Crash(died, None, _tail(output)))
        report = Report.from_json(json.loads(written.read_text(encoding="utf-8")))
        if report.crash and report.crash.error.startswith("the script exited"):
            report.crash.traceback = _tail(output)  # such as argparse's complaint
        return report


def _require_script(path: Path) -> None:
    if path.is_dir():
        raise RefusalError(f"{path} is a folder. Name the script in it, or run a package with `-m NAME`.")
    if not path.exists():
        raise RefusalError(f"There is no file {path}. Check the path, or run a module with `-m NAME`.")
    if path.suffix == ".ipynb":
        raise RefusalError(f"{path} is a notebook. Export it first: `jupyter nbconvert --to script {path}`.")
    if not os.access(path, os.R_OK):
        raise RefusalError(f"{path} cannot be read. Check its permissions.")


def _environment() -> dict[str, str]:
    # Compiled code would hide its operations, so `torch.compile` is made to run eagerly.
    return {"WANDB_MODE": "disabled", **os.environ, "TORCHDYNAMO_DISABLE": "1"}


def _wait(
    child: subprocess.Popen[bytes], folder: Path, timeout: float, on_progress: Callable[[int], None] | None
) -> Ending:
    """How the script ended, for the case that it leaves no report."""

    def until(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while child.poll() is None and not (folder / protocol.REPORT_FILE).exists():
            if time.monotonic() > deadline:
                return False
            if on_progress and (progress := folder / protocol.PROGRESS_FILE).exists():
                on_progress(int(progress.read_text(encoding="utf-8")))
            time.sleep(_POLL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_TO_EXIT)
        return True

    ending: Ending
    try:
        if until(timeout):
            return "crashed"
        ending = "timed-out"
    except KeyboardInterrupt:
        ending = "interrupted"
    if hasattr(signal, "SIGUSR1"):
        child.send_signal(signal.SIGUSR1 if ending == "timed-out" else signal.SIGUSR2)
        try:
            until(_TO_ANSWER)
        except KeyboardInterrupt:
            ending = "interrupted"
    return ending


def _end(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(child.pid).children(recursive=True):
                process.kill()
        child.kill()
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def _tail(output: IO[bytes]) -> str:
    output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_KEPT, 0))
    return output.read().decode(errors="replace")
