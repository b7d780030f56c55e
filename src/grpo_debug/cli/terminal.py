"""What the commands share in how they speak and end."""

from __future__ import annotations

from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

from grpo_debug.safe_text import printable

FAILED, INTERRUPTED = 2, 130


def say(console: Console, level: str, message: str) -> None:
    style = "bold red" if level == "error" else "bold yellow"
    console.print(Text.assemble((f"{level}: ", style), printable(message)), soft_wrap=True)


def fail(message: str) -> NoReturn:
    say(Console(stderr=True), "error", message)
    raise typer.Exit(FAILED)
