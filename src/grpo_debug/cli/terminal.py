"""What the commands share in how they speak and end."""

from __future__ import annotations

import difflib
import enum
import functools
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from grpo_debug.figures import page
from grpo_debug.outcomes import FAILED, INTERRUPTED, STYLES, Level
from grpo_debug.safe_text import printable


class Format(enum.StrEnum):
    text = "text"
    json = "json"


class FailOn(enum.StrEnum):
    error = "error"
    warning = "warning"


def option(help: str, *names: str, **more: Any) -> Any:
    """Its default is in the help alone: a flag that is left out must not override a file's setting."""
    return typer.Option(*names, help=help, show_default=False, **more)


FailOnOption = Annotated[FailOn | None, option("The lowest level that gives exit status 1. [error]")]
FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
PageOption = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write a page that works offline.")]


def output() -> Console:
    return Console(highlight=False)


def errors() -> Console:
    return Console(stderr=True, highlight=False)


def line(text: str = "", style: str = "") -> None:
    """Never wrapped, so that a path or a command in it can be copied."""
    output().print(Text(printable(text), style), soft_wrap=True)


def waiting(message: str) -> AbstractContextManager[object]:
    console = errors()
    return console.status(Text(printable(message))) if console.is_terminal else nullcontext()


def say(console: Console, level: Level, message: str) -> None:
    console.print(Text.assemble((f"{level}: ", STYLES[level]), printable(message)), soft_wrap=True)


@functools.cache
def warn(message: str) -> None:
    """Once, however often it is met."""
    say(errors(), "warning", message)


def fail(message: str) -> NoReturn:
    say(errors(), "error", message)
    raise typer.Exit(FAILED)


@contextmanager
def explained(*expected: type[Exception]) -> Iterator[None]:
    """Ends the command with a message, and no traceback, on what the user can put right."""
    try:
        yield
    except expected as error:
        fail(str(error))
    except BrokenPipeError:  # the reader has left, as `head` does; typer ends quietly
        raise
    except OSError as error:
        fail(f"{error.filename or 'A file'} cannot be used: {error.strerror}. Check the path and its permissions.")
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None


def require_known(name: str, known: Collection[str], kind: str) -> str:
    name = name.strip().lower().replace("_", "-")
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1) or [other for other in known if name[:4] in other][:4]
        fail(
            f"There is no {kind} {name!r}. "
            + (f"Did you mean {' or '.join(close)}?" if close else f"They are: {', '.join(known)}.")
        )
    return name


def require_free_for_page(path: Path | None) -> None:
    """Before the work is done, so that none is lost."""
    if path and not path.absolute().parent.is_dir():
        fail(f"There is no folder {path.parent} for the page. Create it, or choose another path.")
    if path and path.exists() and not (path.is_file() and (not path.stat().st_size or page.is_ours(path))):
        fail(f"{path} exists, and is not a page that grpo-debug wrote. Choose another name.")


def split(lists: list[str] | None) -> list[str]:
    """An option that may be repeated, or hold a list with commas."""
    return [name.strip() for names in lists or [] for name in names.split(",") if name.strip()]


def clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(max(round(seconds), 0), 60))
