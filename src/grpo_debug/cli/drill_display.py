"""How a drill's grades, hints and debrief are printed."""

from __future__ import annotations

import difflib
import json

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from grpo_debug.cli import terminal
from grpo_debug.drill import sheet
from grpo_debug.drill.effects import SEEDS, Effect
from grpo_debug.drill.folder import Drill
from grpo_debug.drill.grader import Grade
from grpo_debug.drill.key import Key
from grpo_debug.safe_text import printable

_CURVE_WIDTH = 20


def line(text: str = "", style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)


def _labelled(rows: list[tuple[str, str]], style: str) -> None:
    grid = Table.grid(padding=(0, 1))
    for label, text in rows:
        grid.add_row(Text(label, style), Text(printable(text)))
    console = Console()
    console.print(grid, width=min(console.width, 110))


def _clock(drill: Drill) -> str:
    progress = drill.progress
    minutes, seconds = divmod(max(round(progress.seconds), 0), 60)
    over = " (time is up, but carry on)" if minutes >= sheet.MINUTES and not progress.solved else ""
    hints = f"{progress.hint_count} hint{'' if progress.hint_count == 1 else 's'}"
    return (
        f"{minutes}:{seconds:02} of {sheet.MINUTES}:00{over}, "
        f"{hints}{', solution seen' if progress.solution_seen else ''}"
    )


def _named(drill: Drill, check: str, result: Grade) -> str | None:
    return check if result.fixed[check] or not drill.key.bugs else None


def grade(drill: Drill, result: Grade) -> None:
    for number, (check, fixed) in enumerate(result.fixed.items(), 1):
        if drill.key.bugs:
            state = f"fixed ({check})" if fixed else "on hold" if check in result.on_hold else "not fixed"
            line(f"Bug {number}: {state}", "green" if fixed else "")
        elif any(result.fixed.values()):
            line(f"{'passed    ' if fixed else 'not passed'} {check}", "green" if fixed else "")
    if result.problems:
        _labelled([("!", problem) for problem in result.problems], "bold yellow")
    score = f"{sum(result.fixed.values())} of {len(result.fixed)} {'fixed' if drill.key.bugs else 'passed'}"
    if result.passed and result.rewards:
        line("Solved: {}, and the reward rose from {:.2f} to {:.2f}.".format(score, *result.rewards), "bold green")
        line(f"{_clock(drill)}. For the debrief: grpo-debug drill solution {drill.path}")
    else:
        line(f"{score}{', but not solved' if all(result.fixed.values()) else ''}. {_clock(drill)}.", "bold")


def grade_as_json(drill: Drill, result: Grade) -> None:
    report = {
        "schema": 1,
        "passed": result.passed,
        "fixed": sum(result.fixed.values()),
        "total": len(result.fixed),
        "bugs": [{"fixed": fixed, "check": _named(drill, check, result)} for check, fixed in result.fixed.items()],
        "problems": result.problems,
        "seconds": round(drill.progress.seconds),
        "hints": drill.progress.hint_count,
        "solution_seen": drill.progress.solution_seen,
    }
    typer.echo(json.dumps(report))


def hints(drill: Drill, name: str, ladder: list[tuple[str, str]], total: int) -> None:
    line(f"{f'Bug {name}, hint' if drill.key.bugs else 'Hint'} {len(ladder)} of {total}", "bold")
    _labelled([(f"{kind}:", text) for kind, text in ladder], "cyan")
    line(f"{_clock(drill)}.")


def _diff(before: str, after: str) -> None:
    for text in list(difflib.unified_diff(before.splitlines(), after.splitlines(), n=1, lineterm=""))[2:]:
        line(text, {"-": "red", "+": "green", "@": "cyan"}.get(text[0], ""))


def answers(key: Key) -> None:
    if not key.bugs:
        _diff(key.script, key.solution)
    for number, bug in enumerate(key.bugs, 1):
        line(f"Bug {number}: {bug.check}, at line {key.lines_of(bug)[0]} as dealt", "bold")
        _diff(key.script, key.with_bugs([other for other in key.bugs if other != bug]))
        _labelled([("Why:", bug.lesson), ("To see it:", bug.probe)], "cyan")
        line()
    for text, why in key.decoys:
        line(f"Not a bug: {text}", "bold")
        line(why + "\n")


def effects(measured: list[Effect]) -> None:
    line(f"The reward, from 0 to 1, over {SEEDS} seeds", "bold")
    table = Table("", "curve", "final (range)", "", box=None, pad_edge=False, header_style="")
    for effect in measured:
        curve, stride = effect.curve, max(len(effect.curve) // _CURVE_WIDTH, 1)
        points = [
            sum(part) / len(part) for start in range(0, len(curve), stride) for part in [curve[start : start + stride]]
        ]
        table.add_row(
            *map(Text, (printable(effect.name), terminal.sparkline(points, 0, 1), effect.final, effect.verdict))
        )
    for column in table.columns[:3]:
        column.no_wrap = True
    Console().print(table)
    if any(effect.verdict.startswith(("no clear", "learns faster")) for effect in measured):
        line("A bug that costs no reward on this toy task is still not the algorithm. The curve cannot clear the code.")
