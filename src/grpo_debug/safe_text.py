"""Keeps other people's text from being taken for anything but text."""

from __future__ import annotations

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """A script's source or a model's output must not be able to drive the terminal."""
    return _CONTROL.sub("?", text)
