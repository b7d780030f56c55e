"""`grpo-debug progress`"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import typer

from grpo_debug.cli import terminal
from grpo_debug.cli.terminal import Format, FormatOption
from grpo_debug.figures import text
from grpo_debug.figures.model import Table

if TYPE_CHECKING:
    from grpo_debug.learn.progress import Record

_STANDINGS = ("weak", "mixed", "self-rated only", "fair", "strong")


def progress(output_format: FormatOption = Format.text) -> None:
    """Show your strong and weak topics and bugs, and when each comes back."""
    from grpo_debug.learn import progress as stored
    from grpo_debug.learn.topics import TOPICS

    with terminal.explained(stored.ProgressError):
        with stored.opened(terminal.warn) as found:
            shelves = {"topics": _rows(found.topics, found.due("topics")), "bugs": _rows(found.bugs, found.due("bugs"))}
        unseen = [topic for topic in TOPICS if topic not in found.topics]
        if output_format is Format.json:
            return typer.echo(json.dumps({"schema": 1, **shelves, "topics_not_asked": unseen}))
        if not found.topics and not found.bugs:
            return terminal.line("Nothing is recorded yet. Begin with `grpo-debug round`, or `grpo-debug quiz`.")
        console = terminal.output()
        if shelves["topics"]:
            columns = "", "", "judged right", "self-rated right", "comes back"
            rows = [(*_cells(row), _share(row, "self_rated_"), _when(row)) for row in shelves["topics"]]
            text.show(console, Table("Topics", columns, rows))
        if shelves["bugs"]:
            columns_of_bugs = "", "", "fixed with at most one hint", "comes back"
            text.show(console, Table("Bugs", columns_of_bugs, [(*_cells(row), _when(row)) for row in shelves["bugs"]]))
        if unseen:
            text.paragraph(console, f"Not asked yet: {', '.join(unseen)}.")
        text.paragraph(console, "What is due comes first in `grpo-debug quiz`, and in `grpo-debug drill new DIR`.")


def _standing(record: Record) -> str:
    if record.was_missed:
        return "weak"
    if not record.right + record.wrong:
        return "self-rated only"
    if record.right < 3 * record.wrong:
        return "mixed"
    return "strong" if record.right > 1 else "fair"  # one answer may be luck


def _rows(shelf: dict[str, Record], due: list[str]) -> list[dict[str, Any]]:
    rows = [
        {
            "id": name,
            "standing": _standing(record),
            **{key: count for key, count in asdict(record).items() if key != "card"},
            "due": record.due.astimezone().isoformat(timespec="seconds"),
            "is_due": name in due,
        }
        for name, record in shelf.items()
    ]
    return sorted(rows, key=lambda row: (_STANDINGS.index(row["standing"]), row["id"]))


def _share(row: dict[str, Any], prefix: str = "") -> str | None:
    total = row[f"{prefix}right"] + row[f"{prefix}wrong"]
    return f"{row[f'{prefix}right']} of {total}" if total else None


def _cells(row: dict[str, Any]) -> tuple[str | None, ...]:
    return row["id"], row["standing"], _share(row)


def _when(row: dict[str, Any]) -> str:
    return "now" if row["is_due"] else row["due"][:10]
