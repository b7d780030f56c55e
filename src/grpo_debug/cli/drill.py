"""`grpo-debug drill`. Each command imports what it needs, so that `check` does not wait for the catalogue."""

from __future__ import annotations

import contextlib
import enum
import random
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_debug.cli import records, terminal
from grpo_debug.cli.terminal import Format, FormatOption
from grpo_debug.drill import DEFAULT_TIMEOUT, RECORD
from grpo_debug.drill.errors import DrillError

if TYPE_CHECKING:
    from grpo_debug.drill.folder import Drill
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


def any_seed(seed: int | None) -> int:
    return random.randrange(100_000) if seed is None else seed


def _announce(drill: Drill) -> None:
    from grpo_debug.drill.sheet import MINUTES, SHEET

    terminal.line(f"Wrote {drill.file} (seed {drill.key.seed}). The task is in {drill.path / SHEET}.")
    terminal.line(
        f"You have {MINUTES} minutes from now. To grade: grpo-debug drill grade {shlex.quote(str(drill.path))}"
    )


def deal_into(folder: Path, seed: int | None, bugs: str | None, level: Level | None, notebook: bool) -> Drill:
    from grpo_debug.drill import catalogue, deal, history
    from grpo_debug.drill.folder import Drill

    checks, name = deal.parse_bugs(bugs) if bugs is not None else [], level and level.value
    if seed is None and not checks:
        with records.progress() as progress:
            checks = [] if level or progress.drills else list(catalogue.CLASSIC)
        seed = history.seed_with(progress.due("bugs"), name, any_seed(None))
    drill = Drill.create(folder, deal.deal(any_seed(seed), name, checks), notebook)
    with records.progress() as progress:
        history.note_dealt(progress, drill)
    return drill


@app.command()
def new(
    folder: NewFolder, seed: Seed = None, bugs: Bugs = None, level: Difficulty = None, notebook: Notebook = False
) -> None:
    """Deal a trainer with three silent bugs. Your first is the classic one; later ones bring back what you missed."""
    with terminal.explained(DrillError):
        _announce(deal_into(folder, seed, bugs, level, notebook))


@app.command()
def scratch(folder: NewFolder, seed: Seed = None, notebook: Notebook = False) -> None:
    """Write GRPO yourself, on a bandit, from a skeleton."""
    from grpo_debug.drill import deal
    from grpo_debug.drill.folder import Drill

    with terminal.explained(DrillError):
        _announce(Drill.create(folder, deal.scratch(any_seed(seed)), notebook))


def graded(drill: Drill, timeout: float = DEFAULT_TIMEOUT) -> Grade:
    """Grades the work, and records what is fixed."""
    from grpo_debug.drill import grader

    work = drill.work()
    with terminal.waiting("Running your script…"):
        result = grader.grade(drill.key, work.source, None if work.places else drill.file, work.name_line, timeout)
    with drill.recording() as progress:
        progress.solved = progress.solved or (time.time() if result.passed else None)
    _note(drill, result, is_over=False)
    return result


def _note(drill: Drill, result: Grade | None, is_over: bool) -> None:
    from grpo_debug.drill import history

    fixed = [check for check, is_fixed in result.fixed.items() if is_fixed] if result else []
    with records.progress() as progress:
        history.note_outcome(progress, drill, fixed, is_over)


def give_up(drill: Drill, result: Grade | None = None) -> None:
    """For when the bugs are about to be named."""
    with drill.recording() as progress:
        progress.solution_seen |= not progress.solved
    _note(drill, result, is_over=True)


@app.command()
def grade(
    folder: Folder = Path(),
    output_format: FormatOption = Format.text,
    watch: Annotated[bool, typer.Option("--watch", help="Grade again at every save, until it passes.")] = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Run your script, and say how many bugs are fixed. It does not name the others.

    Exit status: 0 all fixed, and it learns; 1 not yet; 2 wrong call.
    """
    from grpo_debug.cli import drill_display as display
    from grpo_debug.drill.folder import Drill

    with terminal.explained(DrillError):
        drill = Drill(folder)
        while True:
            saved, result = _saved_at(drill), graded(drill, timeout)
            if output_format is Format.json:
                display.grade_as_json(drill, result)
            else:
                display.grade(drill, result)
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
def hint(folder: Folder = Path(), timeout: Timeout = DEFAULT_TIMEOUT) -> None:
    """Give the next hint for a bug that is still there: a symptom, then a probe, then the place."""
    from grpo_debug.drill.folder import Drill

    with terminal.explained(DrillError):
        hint_for(Drill(folder), timeout)


def hint_for(drill: Drill, timeout: float = DEFAULT_TIMEOUT) -> None:
    from grpo_debug.cli import drill_display as display
    from grpo_debug.drill import hints

    name, ladder = "scratch", hints.FROM_SCRATCH
    if drill.key.bugs:
        result = graded(drill, timeout)
        left = {str(n): bug for n, bug in enumerate(drill.key.bugs, 1) if bug.check in result.still_there}
        if not left:
            display.grade(drill, result)
            return terminal.line(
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
    from grpo_debug.cli import drill_display as display
    from grpo_debug.drill import effects
    from grpo_debug.drill.folder import Drill

    with terminal.explained(DrillError):
        drill = Drill(folder)
        give_up(drill)
        if script:
            return typer.echo(drill.key.solution, nl=False)
        display.answers(drill.key)
        with terminal.waiting("Training each version…"):
            measured = effects.measure(drill.key)
        display.effects(measured)
        terminal.line(f"For the questions on this code: grpo-debug quiz {shlex.quote(str(drill.path))}")


@app.command()
def reset(folder: Folder = Path()) -> None:
    """Put the script back as it was dealt, and keep a copy of your work."""
    from grpo_debug.drill.folder import Drill

    with terminal.explained(DrillError):
        drill = Drill(folder)
        kept = drill.reset()
    terminal.line(f"{drill.file} is as it was dealt." + (f" Your work is in {kept}." if kept else ""))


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
    from grpo_debug.drill import deal, kit

    with terminal.explained(DrillError):
        checks = deal.parse_bugs(bugs) if bugs is not None else []
        keys = kit.variants(deal.deal(any_seed(seed), level and level.value, checks), variants, checks)
        with terminal.waiting("Measuring what the bugs do…"):
            homes = kit.write(folder, keys, notebook)
    for path in homes:
        terminal.line(f"For the candidate: {path / kit.CANDIDATE}\nFor you alone:     {path / kit.PAGE}")


def note_check(script: Path) -> None:
    """`check` names the bugs, so it counts as a hint."""
    if not (script.parent / RECORD).is_file():
        return
    from grpo_debug.drill.folder import Drill

    with contextlib.suppress(DrillError, OSError):  # a damaged or read-only drill must not stop a check
        if not (drill := Drill(script.parent)).progress.solved:
            with drill.recording() as progress:
                progress.checks_run += 1
            terminal.say(terminal.errors(), "note", "This script is a drill's, so the check counts as a hint.")
