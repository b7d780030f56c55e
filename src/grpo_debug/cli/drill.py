"""`grpo-debug drill`"""

from __future__ import annotations

import contextlib
import enum
import random
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from grpo_debug import home
from grpo_debug.check.model import INTERRUPTED
from grpo_debug.cli import drill_display as display
from grpo_debug.cli import terminal
from grpo_debug.cli.terminal import Format
from grpo_debug.drill import catalogue, deal, effects, grader, hints, kit, sheet
from grpo_debug.drill.errors import DrillError
from grpo_debug.drill.folder import SHEET, Drill
from grpo_debug.drill.grader import Grade

app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Practise or run the debugging round of an interview."
)


class Level(enum.StrEnum):
    easy = "easy"
    medium = "medium"
    hard = "hard"


NewFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")]
Folder = Annotated[Path, typer.Argument(metavar="[DIR]", help="The drill's folder.")]
Seed = Annotated[int | None, typer.Option(help="The same seed gives the same drill.", show_default=False)]
Bugs = Annotated[str | None, typer.Option(metavar="classic|ID,ID,...", help="Deal these bugs.", show_default=False)]
Difficulty = Annotated[Level | None, typer.Option(help="Hard adds decoys. [medium]", show_default=False)]
Notebook = Annotated[bool, typer.Option("--notebook", help="Write train.ipynb, not train.py.")]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds before the script is taken to hang.")]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except DrillError as error:
        terminal.fail(str(error))
    except OSError as error:
        terminal.fail(
            f"{error.filename or 'A file'} cannot be used: {error.strerror}. Check the path and its permissions."
        )
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


def _any_seed(seed: int | None) -> int:
    return random.randrange(100_000) if seed is None else seed


def _announce(drill: Drill) -> None:
    display.line(f"Wrote {drill.file} (seed {drill.key.seed}). The task is in {drill.path / SHEET}.")
    display.line(
        f"You have {sheet.MINUTES} minutes from now. To grade: grpo-debug drill grade {shlex.quote(str(drill.path))}"
    )


@app.command()
def new(
    folder: NewFolder, seed: Seed = None, bugs: Bugs = None, level: Difficulty = None, notebook: Notebook = False
) -> None:
    """Deal a trainer with three silent bugs. With no options, your first drill is the classic one."""
    with _explained():
        marker = home.folder() / "drilled"
        is_first = seed is None and level is None and not marker.exists()
        checks = deal.parse_bugs(bugs) if bugs is not None else catalogue.CLASSIC if is_first else ()
        _announce(Drill.create(folder, deal.deal(_any_seed(seed), level and level.value, checks), notebook))
    with contextlib.suppress(OSError):  # without it, the next drill is only classic again
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


@app.command()
def scratch(folder: NewFolder, seed: Seed = None, notebook: Notebook = False) -> None:
    """Write GRPO yourself, on a bandit, from a skeleton."""
    with _explained():
        _announce(Drill.create(folder, deal.scratch(_any_seed(seed)), notebook))


def _grade(drill: Drill, timeout: float) -> Grade:
    work = drill.work()
    with terminal.waiting("Running your script…"):
        return grader.grade(drill.key, work.source, None if work.places else drill.file, work.name_line, timeout)


@app.command()
def grade(
    folder: Folder = Path(),
    output_format: Annotated[Format, typer.Option("--format", help="How to print the grade.")] = Format.text,
    watch: Annotated[bool, typer.Option("--watch", help="Grade again at every save, until it passes.")] = False,
    timeout: Timeout = grader.DEFAULT_TIMEOUT,
) -> None:
    """Run your script, and say how many bugs are fixed. It does not name the others.

    Exit status: 0 all fixed, and it learns; 1 not yet; 2 wrong call.
    """
    with _explained():
        drill = Drill(folder)
        while True:
            saved, result = _saved_at(drill), _grade(drill, timeout)
            with drill.recording() as progress:
                progress.solved = progress.solved or (time.time() if result.passed else None)
            (display.grade_as_json if output_format is Format.json else display.grade)(drill, result)
            if result.passed or not watch:
                raise typer.Exit(0 if result.passed else 1)
            with terminal.waiting(f"Watching {drill.file}. Ctrl-C stops."):
                while _saved_at(drill) in (saved, None):
                    time.sleep(0.2)
                time.sleep(0.2)  # for the editor to finish writing


def _saved_at(drill: Drill) -> int | None:
    try:
        return drill.file.stat().st_mtime_ns
    except FileNotFoundError:  # some editors save by replacing the file
        return None


@app.command()
def hint(folder: Folder = Path(), timeout: Timeout = grader.DEFAULT_TIMEOUT) -> None:
    """Give the next hint for a bug that is still there: a symptom, then a probe, then the place."""
    with _explained():
        drill, name, ladder = Drill(folder), "scratch", hints.FROM_SCRATCH
        if drill.key.bugs:
            result = _grade(drill, timeout)
            left = {str(n): bug for n, bug in enumerate(drill.key.bugs, 1) if bug.check in result.still_there}
            if not left:
                display.grade(drill, result)
                return display.line(
                    "No hint was used: " + ("mend the above first." if result.problems else "no bug is left.")
                )
            # Stay with the bug that has had hints; otherwise begin with the easiest.
            name = min(left, key=lambda n: (-drill.progress.hints.get(n, 0), left[n].difficulty))
            ladder = hints.ladder(drill.key, left[name], drill.work())
        with drill.recording() as progress:
            rungs = progress.hints[name] = min(progress.hints.get(name, 0) + 1, len(ladder))
        display.hints(drill, name, ladder[:rungs], len(ladder))


@app.command()
def solution(
    folder: Folder = Path(),
    script: Annotated[bool, typer.Option("--script", help="Print only the corrected script.")] = False,
) -> None:
    """Show the fixes, and measure what each bug does to the reward. Your file is left as it is."""
    with _explained():
        drill = Drill(folder)
        with drill.recording() as progress:
            progress.solution_seen |= not progress.solved
        if script:
            return typer.echo(drill.key.solution, nl=False)
        display.answers(drill.key)
        with terminal.waiting("Training each version…"):
            measured = effects.measure(drill.key)
        display.effects(measured)


@app.command()
def reset(folder: Folder = Path()) -> None:
    """Put the script back as it was dealt, and keep a copy of your work."""
    with _explained():
        drill = Drill(folder)
        kept = drill.reset()
    display.line(f"{drill.file} is as it was dealt." + (f" Your work is in {kept}." if kept else ""))


@app.command("kit")
def make_kit(
    folder: NewFolder,
    seed: Seed = None,
    bugs: Bugs = None,
    level: Difficulty = None,
    notebook: Notebook = False,
    variants: Annotated[int, typer.Option(min=1, max=12, help="Drills of matched difficulty.")] = 1,
) -> None:
    """Write a folder for the candidate, and apart from it a page for the interviewer."""
    with _explained():
        checks = deal.parse_bugs(bugs) if bugs is not None else []
        keys = kit.variants(deal.deal(_any_seed(seed), level and level.value, checks), variants, checks)
        with terminal.waiting("Measuring what the bugs do…"):
            homes = kit.write(folder, keys, notebook)
    for path in homes:
        display.line(f"For the candidate: {path / kit.CANDIDATE}\nFor you alone:     {path / kit.PAGE}")


def note_check(script: Path) -> None:
    """`check` names the bugs, so it counts as a hint."""
    with contextlib.suppress(DrillError, OSError):  # a damaged or read-only drill must not stop a check
        if (drill := Drill.holding(script)) and not drill.progress.solved:
            with drill.recording() as progress:
                progress.checks_run += 1
            terminal.say(terminal.errors(), "note", "This script is a drill's, so the check counts as a hint.")
