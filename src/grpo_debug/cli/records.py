"""The learner's progress, for the commands that can do their job without it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from grpo_debug.cli import terminal

if TYPE_CHECKING:
    from grpo_debug.learn.progress import Progress


def warn(message: str) -> None:
    terminal.say(terminal.errors(), "warning", message)


_warn_once = functools.cache(warn)


@contextmanager
def progress() -> Iterator[Progress]:
    """If the file cannot be used, this says so, and gives a blank that is not saved."""
    from grpo_debug.learn import progress as stored

    given = False
    try:
        with stored.opened(warn) as found:
            given = True
            yield found
    except stored.ProgressError as error:
        _warn_once(f"{error} Until then, your progress is not saved.")
        if not given:
            yield stored.Progress()
