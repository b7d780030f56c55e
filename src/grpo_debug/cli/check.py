"""`grpo-debug check`"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from grpo_debug.check import runner
from grpo_debug.check.report import machine, text
from grpo_debug.check.request import DEFAULT_ROLLOUTS, EXTRA_ROLLOUTS, RefusalError, Request
from grpo_debug.cli import drill, terminal
from grpo_debug.cli.terminal import Format
from grpo_debug.safe_text import printable


def check(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The training script; with -m, a module's name.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[-- ARGS...]", help="Passed to the script.")] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="Run SCRIPT as `python -m` would.")] = False,
    on_policy: Annotated[
        bool,
        typer.Option(
            "--on-policy", help="The trainer is meant to be strictly on-policy: a step inside a rollout is an error."
        ),
    ] = False,
    rollouts: Annotated[
        int,
        typer.Option(
            min=1,
            help=f"Stop after this many rollouts; up to {EXTRA_ROLLOUTS} more while there is nothing to judge by.",
        ),
    ] = DEFAULT_ROLLOUTS,
    timeout: Annotated[float, typer.Option(min=0, help="Stop after this many seconds.")] = runner.DEFAULT_TIMEOUT,
    ignore: Annotated[list[str] | None, typer.Option(metavar="ID[,ID...]", help="Silence these checks.")] = None,
    output_format: Annotated[Format, typer.Option("--format", help="How to print the report.")] = Format.text,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Add the tensors that were given a role, and every update.")
    ] = False,
    show_output: Annotated[
        bool, typer.Option("--show-output", help="Show the script's own output, on standard error.")
    ] = False,
) -> None:
    """Run a GRPO script, unmodified, and name its silent bugs.

    The script really runs, with its side effects, until enough has been seen.

    Exit status: 0 no error found; 1 an error found; 2 wrong call, or the script failed for another reason;
    3 no policy-gradient loss was seen.
    """
    ignored = terminal.split(ignore)
    request = Request(script, module, args or [], rollouts, on_policy, ignored)
    errors = terminal.errors()
    try:
        with _progress(errors, request, quiet=show_output) as on_progress:
            report = runner.run(request, timeout, show_output, on_progress)
    except RefusalError as refusal:
        terminal.fail(str(refusal))
    if report.rollouts and not module:
        drill.note_check(Path(script))
    if output_format is Format.json:
        typer.echo(machine.render(report))
    else:
        text.show(report, Console(highlight=False), verbose)
    raise typer.Exit(report.exit_status)


@contextmanager
def _progress(console: Console, request: Request, quiet: bool) -> Iterator[Callable[[int], None] | None]:
    if quiet or not console.is_terminal:
        yield None
        return

    def words(seen: int) -> Text:
        goal = f" of {request.rollouts}" if seen < request.rollouts else ", watching longer"
        return Text(printable(f"Running {request.target}: rollout {seen + 1}{goal}"))

    with console.status(words(0)) as status:
        yield lambda seen: status.update(words(seen))
