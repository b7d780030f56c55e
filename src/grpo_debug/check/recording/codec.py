"""A recording as JSON and flat arrays, and back. Its types drive both ways, so a file can name no class to run."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

from grpo_debug.check.recording.schema import Array, Recording


def encode(recording: Recording) -> tuple[list[dict[str, Any]], dict[str, Array]]:
    """Every object once, after those that it refers to by number; and one array for each type of number."""
    objects: list[dict[str, Any]] = []
    numbers: dict[int, int] = {}
    parts: dict[str, list[Array]] = defaultdict(list)
    filled: dict[str, int] = defaultdict(int)

    def plain(item: Any) -> Any:
        if is_dataclass(item):
            if id(item) not in numbers:
                objects.append({part.name: plain(getattr(item, part.name)) for part in fields(item)})
                numbers[id(item)] = len(objects) - 1
            return numbers[id(item)]
        if isinstance(item, np.ndarray):
            parts[item.dtype.name].append(item.ravel())
            filled[item.dtype.name] += item.size
            return [item.dtype.name, filled[item.dtype.name] - item.size, list(item.shape)]
        if isinstance(item, dict):
            return [[plain(key), plain(part)] for key, part in item.items()]
        if isinstance(item, (list, tuple, frozenset)):
            return [plain(part) for part in item]
        item = item.item() if isinstance(item, np.generic) else item
        return str(item) if isinstance(item, float) and not math.isfinite(item) else item

    plain(recording)
    return objects, {name: np.concatenate(found) for name, found in parts.items()}


def decode(objects: list[dict[str, Any]], arrays: dict[str, Array]) -> Recording:
    """Raises ValueError, TypeError or LookupError if they are not what `encode` gives."""
    built: dict[tuple[type, int], Any] = {}

    def typed(item: Any, hint: Any) -> Any:
        kind, inner = get_origin(hint) or hint, get_args(hint)
        if kind in (Union, UnionType):
            return None if item is None else typed(item, next(part for part in inner if part is not NoneType))
        if is_dataclass(kind) and isinstance(kind, type):
            if (kind, item) not in built:
                built[kind, item] = kind(
                    **{name: typed(part, _hints(kind)[name]) for name, part in objects[item].items()}
                )
            return built[kind, item]
        if kind is np.ndarray:
            name, start, shape = item
            return arrays[name][start : start + math.prod(shape)].reshape(shape)
        if kind is dict:
            return {typed(key, inner[0]): typed(part, inner[1]) for key, part in item}
        if kind is tuple and Ellipsis not in inner:
            return tuple(typed(part, its) for part, its in zip(item, inner, strict=True))
        if kind in (list, tuple, frozenset):
            return kind(typed(part, inner[0]) for part in item)
        if kind is float:
            return float(item)
        if not (item in inner if kind is Literal else isinstance(item, kind)):
            raise TypeError(f"{str(item)[:20]!r} is not of the type that belongs there")
        return item

    recording: Recording = typed(len(objects) - 1, Recording)
    return recording


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)
