"""The one error that training raises on purpose."""

from __future__ import annotations

from grpo_debug import extras


class TrainError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


def missing_extra(needed_for: str, extra: str) -> TrainError:
    return TrainError(extras.missing(needed_for, extra))


def summary(error: BaseException) -> str:
    """Someone else's error, short enough to quote."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(": .")
