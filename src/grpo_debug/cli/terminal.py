"""What the commands share in how they speak and end."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

from grpo_debug.check.model import FAILED, Level
from grpo_debug.check.report.text import STYLES
from grpo_debug.safe_text import printable

_BARS = "▁▂▃▄▅▆▇█"


class Format(enum.StrEnum):
    text = "text"
    json = "json"


def errors() -> Console:
    return Console(stderr=True, highlight=False)


def waiting(message: str) -> AbstractContextManager[object]:
    console = errors()
    return console.status(Text(printable(message))) if console.is_terminal else nullcontext()


def sparkline(values: Sequence[float], low: float, high: float) -> str:
    return "".join(_BARS[round((value - low) / (high - low or 1) * (len(_BARS) - 1))] for value in values)


def say(console: Console, level: Level, message: str) -> None:
    console.print(Text.assemble((f"{level}: ", STYLES[level]), printable(message)), soft_wrap=True)


def fail(message: str) -> NoReturn:
    say(errors(), "error", message)
    raise typer.Exit(FAILED)
