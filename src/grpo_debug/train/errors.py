"""The one error that training raises on purpose."""

from __future__ import annotations


class TrainError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def missing_extra(needed_for: str, extra: str) -> TrainError:
    return TrainError(f"{needed_for} needs the `{extra}` extra. In grpo-debug's folder, run: pip install '.[{extra}]'")


def summary(error: BaseException) -> str:
    """Someone else's error, short enough to quote."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(": .")
