"""Opens text as editors, Excel and PowerShell save it."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TextIO

from bs4.dammit import UnicodeDammit

WINDOWS = "windows-1252"
_DROPPING_THE_MARK = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16", "utf-32le": "utf-32"}

logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())  # our readers say what is wrong with a file


def open_text(path: Path, judged_bytes: int = -1) -> TextIO:
    """A carriage return, as a progress bar writes, ends a line. A byte that cannot be decoded becomes U+FFFD."""
    with path.open("rb") as file:
        # It goes by the mark, and then by this order. A statistical guess misreads short files.
        name = UnicodeDammit(file.read(judged_bytes), user_encodings=["utf-8", WINDOWS]).original_encoding or "utf-8"
    return path.open(encoding=_DROPPING_THE_MARK.get(name, name), errors="replace")
