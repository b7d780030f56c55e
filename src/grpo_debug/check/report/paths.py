"""File names as a report shows them."""

from __future__ import annotations

from pathlib import Path


def shorten(file: str) -> str:
    """Relative to the working folder, for a file under it."""
    path, here = Path(file), Path.cwd()
    return str(path.relative_to(here)) if path.is_relative_to(here) else file
