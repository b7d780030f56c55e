"""The levels and the exit statuses that every command shares."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

Level = Literal["error", "warning", "note"]
LEVELS: tuple[Level, ...] = ("error", "warning", "note")
STYLES: dict[Level, str] = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}

CLEAN, ERRORS_FOUND, FAILED, NOTHING_TO_JUDGE, INTERRUPTED = 0, 1, 2, 3, 130


def fails(levels: Iterable[Level], fail_on: Level) -> bool:
    return any(LEVELS.index(level) <= LEVELS.index(fail_on) for level in levels)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(levels: list[Level]) -> str:
    """Such as "1 error, 2 notes"; empty if there are none."""
    return ", ".join(counted(levels.count(level), level) for level in LEVELS if level in levels)
