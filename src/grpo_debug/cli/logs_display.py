"""How the reading of a log is printed."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.text import Text

from grpo_debug.cli import terminal
from grpo_debug.figures import text
from grpo_debug.figures.model import Cell, Table
from grpo_debug.logs import reading, trends
from grpo_debug.logs.log import Metric
from grpo_debug.logs.meanings import MEANINGS
from grpo_debug.logs.reading import Reading
from grpo_debug.logs.symptoms.base import Sighting, Symptom
from grpo_debug.outcomes import STYLES, counted
from grpo_debug.safe_text import printable

_CURVE, _MOST_NAMED = 24, 12


def show(runs: Sequence[Reading], page: Path | None) -> None:
    console = terminal.output()
    for run in runs:
        log = run.log
        named = [(meaning.title, log.metrics[key]) for key, meaning in MEANINGS.items() if key in log.metrics]
        named += [("", part) for name, part in log.components.items() if not name.endswith("/std")]
        rows = [_row(title, metric) for title, metric in named if len(metric)]
        title = f"{log.name}: {log.kind}, {counted(log.rows, 'row')}"
        text.show(console, Table(title, ("", "read from", "", "mean at the start", "at the end") if rows else (), rows))
        for symptom, sighting in run.findings:
            _finding(console, symptom, sighting)
        lacks = [f"{', '.join(names)}: {reason}" for reason, names in run.lacks.items()]
        unknown = ", ".join(log.unknown[:_MOST_NAMED]) + ", …" * (len(log.unknown) > _MOST_NAMED)
        unmapped = [f"Columns with no known meaning: {unknown}. Name one with --map COLUMN=MEANING."] * bool(
            unknown and lacks
        )
        for heading, lines in {"Fine": run.fine, "Not checked": lacks, "On reading it": log.remarks + unmapped}.items():
            if lines:
                text.paragraph(console, heading, "bold")
                text.labelled(console, [(" ", line) for line in lines])
                console.print()
        text.paragraph(console, reading.summary(run) + "\n" * (run is not runs[-1]), "bold")
    text.paragraph(console, reading.CAVEAT)
    if page:
        terminal.line(f"Wrote {page}.")


def _row(title: str, metric: Metric) -> list[Cell]:
    means = trends.rolling(metric.values, width := max(len(metric) // _CURVE, 1))[::width].tolist()
    ends = trends.ends(metric.values, np.mean)
    return [title or "part of the reward", metric.name, text.sparkline(means, min(means), max(means), _CURVE), *ends]


def _finding(console: Console, symptom: Symptom, sighting: Sighting, run: str = "") -> None:
    words = printable(f": {run}from step {sighting.step}, {sighting.message}")
    heading = Text.assemble((f"{sighting.level}[{symptom.id}]", STYLES[sighting.level]), (words, "bold"))
    text.trimmed(console, heading)
    rows = [("bugs", ", ".join(symptom.checks)), ("to tell", reading.command(symptom)), ("or else", symptom.otherwise)]
    text.labelled(console, [(f"  = {label}:", words) for label, words in rows], "bold")
    console.print()


def changes(before: Sequence[Reading], now: Sequence[Reading]) -> None:
    def identity(run: Reading, symptom: Symptom, sighting: Sighting) -> tuple[str, ...]:
        return run.log.name, symptom.id, sighting.metric.name, sighting.level

    console, known = terminal.output(), {identity(run, *found) for run in before for found in run.findings}
    for run in now:
        for found in run.findings:
            if identity(run, *found) not in known:
                _finding(console, *found, run=f"{run.log.name}, " * (len(now) > 1))
        terminal.line(f"{run.log.name}: {reading.summary(run)}")
