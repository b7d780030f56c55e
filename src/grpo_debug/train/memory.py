"""Stops a CPU run from handing memory back to the system in every step, only to fault it in again in the next."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # glibc's numbers for them
_KEEPING, _USUAL = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}, {_TRIM_THRESHOLD: 1 << 26, _MMAP_MAX: 1 << 16}


@contextmanager
def keeping_pages() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)
