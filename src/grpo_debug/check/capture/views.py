"""Reads and writes through a view, restated as pure functions of its base so that they can be replayed."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

LARGEST_BASE = 1 << 18
LARGEST_INDEXED = 1 << 14  # whose writes are followed entry by entry


def base_of(view: Any) -> Any:
    """The contiguous tensor or array whose memory `view` looks into, if there is one."""
    if isinstance(view, Tensor):
        base = view._base
        usable = base is not None and base.is_contiguous() and base.numel() <= LARGEST_BASE
    else:
        base = view.base
        usable = isinstance(base, np.ndarray) and base.flags.c_contiguous and base.size <= LARGEST_BASE
    return base if usable and base is not None and base.dtype == view.dtype else None


def positions(view: Any, base: Any) -> Any:
    """For each entry of `view`, its flat position in `base`."""
    if isinstance(view, Tensor):
        offset = view.storage_offset() - base.storage_offset()
        return torch.arange(base.numel()).as_strided(view.shape, view.stride(), offset)
    flat = np.arange(base.size)
    start = (view.ctypes.data - base.ctypes.data) // base.itemsize
    strides = [stride // base.itemsize * flat.itemsize for stride in view.strides]
    return np.lib.stride_tricks.as_strided(flat[start:], view.shape, strides).copy()


def selected(shape: tuple[int, ...], key: Any) -> frozenset[int] | None:
    """The flat positions that `key` selects. None for a large tensor, or a mask, which a probe might change."""
    parts = key if isinstance(key, tuple) else (key,)
    if math.prod(shape) > LARGEST_INDEXED or any(str(getattr(part, "dtype", "")).endswith("bool") for part in parts):
        return None
    parts = tuple(part.cpu().numpy() if isinstance(part, Tensor) else part for part in parts)
    return frozenset(np.ravel(np.arange(math.prod(shape)).reshape(shape)[parts]).tolist())


def read(base: Any, where: Any) -> Any:
    return base.reshape(-1)[where]


def write(base: Any, where: Any, entries: Any) -> Any:
    flat = base.reshape(-1).clone() if isinstance(base, Tensor) else base.reshape(-1).copy()
    flat[where] = entries
    return flat.reshape(base.shape)
