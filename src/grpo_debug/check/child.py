"""The script's process: runs it as `python` would, under the recorder, and leaves a report in a folder."""

from __future__ import annotations

import builtins
import contextlib
import difflib
import importlib.util
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import NoReturn

import psutil

from grpo_debug import files
from grpo_debug.check import request as protocol
from grpo_debug.check.capture import rewrite, sites
from grpo_debug.check.model import Ending, Report
from grpo_debug.check.request import RefusalError, Request
from grpo_debug.check.rules import RULES
from grpo_debug.check.watch import Watch


def _vanish() -> NoReturn:
    """Exit with no `finally` and no `atexit`: either might save a barely trained model over a good one."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
    os._exit(0)


def _follow_parent() -> None:
    """If our parent is killed outright, nobody else would stop the script."""
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.5)
    _vanish()


def _check_ids(ids: list[str]) -> None:
    for name in ids:
        if name not in RULES:
            close = difflib.get_close_matches(name, RULES, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The checks are: {', '.join(RULES)}."
            raise RefusalError(f"--ignore names no check: {name}. {hint}")


def _load(request: Request, main: ModuleType) -> CodeType:
    """Set up `__main__`, `sys.argv` and `sys.path` for the target, and compile it."""
    if request.is_module:
        sys.path.insert(0, os.getcwd())
        package = importlib.util.find_spec(request.target.partition(".")[0])
        for root in (package.submodule_search_locations or [package.origin or ""]) if package else ():
            sites.claim_for_user(root)
        spec = importlib.util.find_spec(request.target) if package else None
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{request.target}.__main__")
        if spec is None or not spec.origin or not spec.origin.endswith(".py"):
            raise RefusalError(
                f"No module named {request.target} can be run from here. Use the folder in which `python -m` finds it."
            )
        path, main.__spec__, main.__package__ = spec.origin, spec, spec.parent
    else:
        path = os.path.abspath(request.target)
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        sites.claim_for_user(path)
    sys.argv = [path if request.is_module else request.target, *request.args]
    vars(main).update(__file__=path, __builtins__=builtins, __cached__=None)
    rewrite.prepare(vars(main))
    try:
        return rewrite.compile_source(Path(path).read_bytes(), path)
    except (SyntaxError, ValueError) as error:
        line = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        problem = error.msg if isinstance(error, SyntaxError) else error
        raise RefusalError(f"{request.target}{line}: {problem}. Python cannot run it; fix that first.") from None


def main(folder: Path) -> None:
    request = Request(**json.loads((folder / protocol.REQUEST_FILE).read_text(encoding="utf-8")))
    process = os.getpid()

    def deliver(report: Report) -> None:
        files.write_text(folder / protocol.REPORT_FILE, json.dumps(report.to_json(), allow_nan=False))

    def on_rollout(seen: int, enough: bool) -> None:
        files.write_text(folder / protocol.PROGRESS_FILE, str(seen))
        if enough:
            stop("stopped")

    def stop(ending: Ending, where: sites.Site | None = None) -> NoReturn:
        try:
            deliver(watch.report(ending, where=where))
        except Exception:
            sys.excepthook(*sys.exc_info())
        _vanish()

    def on_signal(ending: Ending) -> Callable[[int, FrameType | None], None]:
        return lambda _, frame: stop(ending, sites.here(frame))

    if hasattr(signal, "SIGUSR1"):  # not SIGTERM or SIGINT, which scripts catch in order to save
        signal.signal(signal.SIGUSR1, on_signal("timed-out"))
        signal.signal(signal.SIGUSR2, on_signal("interrupted"))
    threading.Thread(target=_follow_parent, daemon=True).start()
    watch = Watch(request, on_rollout)
    script = ModuleType("__main__")
    sys.modules["__grpo_debug_main__"], sys.modules["__main__"] = sys.modules["__main__"], script
    rewrite.rewrite_imports()
    try:
        with watch.recorder:
            _check_ids(request.ignore)
            exec(_load(request, script), vars(script))
    except RefusalError as refusal:
        files.write_text(folder / protocol.REFUSAL_FILE, str(refusal))
    except BaseException as error:
        if os.getpid() != process:  # a fork of the script, which has no report to give
            raise
        ended_well = isinstance(error, SystemExit) and not error.code
        deliver(watch.report("finished") if ended_well else watch.report("crashed", error))
    else:
        if os.getpid() == process:
            deliver(watch.report("finished"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
