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
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import psutil

from grpo_debug import notebooks
from grpo_debug.check import request as protocol
from grpo_debug.check.model import Crash, Ending, Report
from grpo_debug.check.request import RefusalError, Request

DEFAULT_TIMEOUT = 600.0
_POLL = 0.02
_TO_ANSWER = 15.0  # seconds for a script that is told to stop to hand in what it has
_TO_EXIT = 5.0  # for one that ended by itself to close its files
_OUTPUT_KEPT = 4000


OnProgress = Callable[[int], None] | None


@dataclass
class Script:
    """A script's process, and the folder through which it reports."""

    request: Request
    process: subprocess.Popen[bytes]
    folder: Path
    output: IO[bytes]

    @property
    def is_done(self) -> bool:
        return self.process.poll() is not None or (self.folder / protocol.REPORT_FILE).exists()

    def report(self, ending: Ending) -> Report:
        """`ending` is for the case that it left none."""
        if (refusal := self.folder / protocol.REFUSAL_FILE).exists():
            raise RefusalError(refusal.read_text(encoding="utf-8"))
        if not (written := self.folder / protocol.REPORT_FILE).exists():
            died = f"its process ended with status {self.process.returncode}, and left no report"
            return Report(
                self.request.target, ending, crash=Crash(died * (ending == "crashed"), None, _tail(self.output))
            )
        report = Report.from_json(json.loads(written.read_text(encoding="utf-8")))
        if not (report.ending == "stopped" and self.request.has_peers):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(_TO_EXIT)
        if report.crash and report.crash.error.startswith("the script exited"):
            report.crash.traceback = _tail(self.output)  # such as argparse's complaint
        return report


def run(
    request: Request, timeout: float = DEFAULT_TIMEOUT, show_output: bool = False, on_progress: OnProgress = None
) -> Report:
    with started(request, show_output) as script:
        return collect([script], timeout, on_progress)[0]


@contextlib.contextmanager
def started(request: Request, show_output: bool, variables: Mapping[str, str] | None = None) -> Iterator[Script]:
    if not request.is_module:
        _require_script(Path(request.target))
    with tempfile.TemporaryDirectory(prefix="grpo-debug-") as name, tempfile.TemporaryFile() as output:
        Path(name, protocol.REQUEST_FILE).write_text(json.dumps(asdict(request)), encoding="utf-8")
        # The script's output goes to our standard error, which keeps standard output for the report.
        sink = 2 if show_output else output.fileno()
        command = [sys.executable, "-P", "-m", "grpo_debug.check.launch.child", name]
        # Compiled code would hide its operations, so `torch.compile` is made to run eagerly.
        environment = {"WANDB_MODE": "disabled", **os.environ, "TORCHDYNAMO_DISABLE": "1", **(variables or {})}
        process = subprocess.Popen(command, stdout=sink, stderr=sink, env=environment, start_new_session=True)
        try:
            yield Script(request, process, Path(name), output)
        finally:
            _end(process)


def collect(scripts: list[Script], timeout: float, on_progress: OnProgress = None) -> list[Report]:
    """The scripts' reports, in the order that they came."""
    waiting, reports = list(scripts), []

    def until(seconds: float, ending: Ending) -> None:
        deadline = time.monotonic() + seconds
        while waiting and time.monotonic() <= deadline:
            for script in [script for script in waiting if script.is_done]:
                reports.append(script.report(ending))
                waiting.remove(script)
                if reports[-1].ending == "crashed":  # the others may wait for it for ever
                    deadline = min(deadline, time.monotonic() + _TO_ANSWER)
            if waiting and on_progress and (progress := waiting[0].folder / protocol.PROGRESS_FILE).exists():
                on_progress(int(progress.read_text(encoding="utf-8")))
            time.sleep(_POLL * bool(waiting))

    ending: Ending = "timed-out"
    try:
        until(timeout, "crashed")
    except KeyboardInterrupt:
        ending = "interrupted"
    if waiting and hasattr(signal, "SIGUSR1"):
        for script in waiting:
            script.process.send_signal(signal.SIGUSR1 if ending == "timed-out" else signal.SIGUSR2)
        try:
            until(_TO_ANSWER, ending)
        except KeyboardInterrupt:
            ending = "interrupted"
    return reports + [script.report(ending) for script in waiting]


def _require_script(path: Path) -> None:
    if path.is_dir():
        raise RefusalError(f"{path} is a folder. Name the script in it, or run a package with `-m NAME`.")
    if not path.exists():
        raise RefusalError(f"There is no file {path}. Check the path, or run a module with `-m NAME`.")
    if path.suffix in (".json", ".jsonl", ".csv", ".log"):
        raise RefusalError(f"{path} is not a script. To read a run's metrics: grpo-debug logs {path}")
    if not os.access(path, os.R_OK):
        raise RefusalError(f"{path} cannot be read. Check its permissions.")
    if path.suffix == ".ipynb":
        if path.stat().st_size > notebooks.LARGEST:
            raise RefusalError(
                f"{path} is over {notebooks.LARGEST >> 20} MiB, the most that is read. Clear its outputs."
            )
        try:
            notebooks.load(path)  # which also lets the report quote its cells
        except (ValueError, KeyError, TypeError, RecursionError):
            raise RefusalError(f"{path} cannot be read as a notebook. Save it again from Jupyter.") from None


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
