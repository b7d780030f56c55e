"""`grpo-debug check`"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from grpo_debug.check import processes, runner, settings
from grpo_debug.check.model import Report
from grpo_debug.check.report import machine, sarif, text
from grpo_debug.check.request import DEFAULT_ROLLOUTS, EXTRA_ROLLOUTS, RefusalError, Request
from grpo_debug.cli import drill, terminal
from grpo_debug.cli.terminal import FailOnOption, option
from grpo_debug.safe_text import printable


class ReportFormat(enum.StrEnum):
    text = "text"
    json = "json"
    sarif = "sarif"


def check(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A script, a notebook, or FILE.py:FUNCTION; with -m, a module.")
    ],
    args: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS...]", help="Passed to the script.")] = None,
    module: Annotated[bool, option("Run SCRIPT as `python -m` would.", "-m", "--module")] = False,
    on_policy: Annotated[
        bool | None, option("The trainer is meant to be strictly on-policy: a step inside a rollout is an error.")
    ] = None,
    rollouts: Annotated[
        int | None,
        option(
            f"Stop after this many; up to {EXTRA_ROLLOUTS} more while there is no signal. [{DEFAULT_ROLLOUTS}]", min=1
        ),
    ] = None,
    timeout: Annotated[
        float | None, option(f"Stop after this many seconds. [{runner.DEFAULT_TIMEOUT:g}]", min=0)
    ] = None,
    count: Annotated[int, option("Start this many, as torchrun would. [1]", "--processes", min=1, max=64)] = 1,
    ignore: Annotated[list[str] | None, option("Silence these checks.", metavar="ID[,ID...]")] = None,
    fail_on: FailOnOption = None,
    output_format: Annotated[ReportFormat | None, option("How to print the result. [text]", "--format")] = None,
    verbose: Annotated[
        bool, option("Add the tensors that were given a role, and every update.", "--verbose", "-v")
    ] = False,
    show_output: Annotated[bool, option("Show the script's own output, on standard error.", "--show-output")] = False,
) -> None:
    """Run a GRPO script, unmodified, and name its silent bugs.

    The script really runs, with its side effects, until enough has been seen. Defaults come from
    [tool.grpo-debug] in pyproject.toml.

    Exit status: 0 no error found; 1 an error found; 2 wrong call, or the script failed for another reason;
    3 nothing could be judged.
    """
    named = re.fullmatch(r"(.+):(\w+)", script) if module or not Path(script).exists() else None
    target, function = named.groups() if named else (script, None)
    flags = {
        "on-policy": on_policy,
        "rollouts": rollouts,
        "timeout": timeout,
        "fail-on": fail_on,
        "format": output_format,
    }
    with terminal.explained(RefusalError):
        chosen: dict[str, Any] = settings.read(Path() if module else Path(target).parent)
        chosen |= {name: value for name, value in flags.items() if value is not None}
        ignored = [*chosen.get("ignore", []), *terminal.split(ignore)]
        watched = chosen.get("rollouts", DEFAULT_ROLLOUTS), chosen.get("on-policy", False)
        request = Request(target, module, args or [], *watched, ignored, function=function)
        report = _run(request, count, chosen.get("timeout", runner.DEFAULT_TIMEOUT), show_output)
        if report is None:  # another process prints it
            return
        report.fail_on = "warning" if chosen.get("fail-on") == "warning" else "error"
        if report.was_judged and not module:
            drill.note_check(Path(target))
        if chosen.get("format", "text") == "text":
            text.show(report, terminal.output(), verbose)
        else:
            typer.echo((machine if chosen["format"] == "json" else sarif).render(report))
    raise typer.Exit(report.exit_status)


def _run(request: Request, count: int, timeout: float, show_output: bool) -> Report | None:
    if processes.launched()[1] > 1:
        if count > 1:
            raise RefusalError("A launcher has started the processes already. Leave out --processes.")
        return processes.join(request, timeout, show_output)
    with _progress(terminal.errors(), request, quiet=show_output) as on_progress:
        if count > 1:
            return processes.launch(request, count, timeout, show_output, on_progress)
        return runner.run(request, timeout, show_output, on_progress)


@contextmanager
def _progress(console: Console, request: Request, quiet: bool) -> Iterator[runner.OnProgress]:
    if quiet or not console.is_terminal:
        yield None
        return

    def words(seen: int) -> Text:
        goal = f" of {request.rollouts}" if seen < request.rollouts else ", watching longer"
        return Text(printable(f"Running {request.target}: {request.function or f'rollout {seen + 1}{goal}'}"))

    with console.status(words(0)) as status:
        yield lambda seen: status.update(words(seen))
