"""Lays out the heap of a CPU run, so that no step hands memory back only to fault it in again in the next."""

from __future__ import annotations

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # glibc's numbers for them
_HUGE_PAGES = 14  # Linux's MADV_HUGEPAGE
_KEEPING, _USUAL = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}, {_TRIM_THRESHOLD: 1 << 26, _MMAP_MAX: 1 << 16}


@contextmanager
def keeping_pages() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    _ask_for_huge_pages(libc)
    try:
        yield
    finally:
        for setting in _USUAL.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


def place_moments(optimizer: torch.optim.AdamW) -> None:
    """Made in the first step, they would lie between its activations, and leave gaps that no later step can fill."""
    for weight in optimizer.param_groups[0]["params"]:
        if weight.is_cpu and weight not in optimizer.state:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": torch.zeros(()), **moments}


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Each token streams all the weights, which is faster from large pages. The heap is reserved, and not touched."""
    size, libc.malloc.restype = ctypes.c_size_t(psutil.virtual_memory().total // 2), ctypes.c_void_p
    if block := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(block - block % mmap.PAGESIZE), size, _HUGE_PAGES)
        libc.free(ctypes.c_void_p(block))
