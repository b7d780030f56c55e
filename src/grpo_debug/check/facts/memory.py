"""Keeps a fact with the thing that it is about, so that both are freed together."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

Subject = TypeVar("Subject")
Fact = TypeVar("Fact")


def remembered(find: Callable[[Subject], Fact]) -> Callable[[Subject], Fact]:
    """Unlike `functools.cache`, which would hold every tape for as long as a notebook lives."""
    key = f"{find.__module__}.{find.__name__}"

    @functools.wraps(find)
    def recalled(subject: Subject) -> Fact:
        known: dict[str, Fact] = subject.__dict__
        if key not in known:
            known[key] = find(subject)
        return known[key]

    return recalled
