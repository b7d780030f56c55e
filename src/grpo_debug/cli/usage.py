"""Says what is wrong with a command line, in the same form as every other error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperGroup

from grpo_debug.cli import terminal

# Click's, or that of the copy of it which newer typers hold. Neither is exported.
_UsageError: Any = typer.BadParameter.__base__


@contextmanager
def _in_our_words() -> Iterator[None]:
    try:
        yield
    except _UsageError as error:
        if type(error).__name__ == "NoArgsIsHelpError":
            raise
        command = error.ctx.command_path if error.ctx else "grpo-debug"
        advice = f"See `{command} --help`."
        if type(error).__name__ == "NoSuchOption" and error.ctx and error.ctx.info_name == "check":
            advice = f"If it is your script's, put it after `--`: {command} SCRIPT -- {error.option_name} ..."
        message = error.format_message()
        terminal.fail(f"{message}{'' if message.endswith(('.', '?', '?)')) else '.'} {advice}")


class Commands(TyperGroup):
    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        with _in_our_words():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: Any) -> Any:
        with _in_our_words():
            return super().invoke(ctx)
