"""Writes files so that a kill at any moment leaves the old one or the new one, whole."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the path that this gives; it takes the place of `path` if the block ends well."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        move(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    with source.open("rb+") as written:  # on the disk before it has its name, in case the power goes
        os.fsync(written.fileno())
    source.replace(target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
