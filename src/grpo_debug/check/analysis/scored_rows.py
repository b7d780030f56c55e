"""Cuts scores of any layout into rows, each holding one sequence's tokens in order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from grpo_debug.check.analysis.sequences import inputs_of
from grpo_debug.check.capture.tape import Array, Source, Value


def unpack(row: Array, slot: Array) -> list[Array]:
    """A packed row holds several sequences, and the advantage changes where one ends."""
    weighted = np.flatnonzero(slot[row] >= 0)
    owners = slot[row[weighted]]
    changes = np.flatnonzero(np.diff(owners)) + 1
    one_stretch_each = len(changes) + 1 == len(np.unique(owners))
    return np.split(row, weighted[changes]) if one_stretch_each else [row]


def of(parts: list[tuple[Value, Array]], slot: Array, autoregressive: bool) -> Iterator[tuple[Array, Array | None]]:
    """The scored tokens of each sequence in order, with the ids that the network was given for it."""
    by_pass: dict[Source | None, list[Value]] = defaultdict(list)
    for score, _ in parts:
        by_pass[score.source].append(score)
    position = 0
    while position < len(parts):
        steps = _time_steps(parts[position:], slot) if autoregressive else 1
        score, span = parts[position]
        if steps > 1:
            yield from ((row, None) for row in np.stack([span for _, span in parts[position : position + steps]], 1))
        elif score.size == 1 and not autoregressive:
            steps = next((i for i, (other, _) in enumerate(parts[position:]) if other.size > 1), len(parts) - position)
            yield np.concatenate([span for _, span in parts[position : position + steps]]), None
        else:
            yield from _cut(score, span, by_pass[score.source])
        position += steps


def _cut(score: Value, span: Array, siblings: list[Value]) -> Iterator[tuple[Array, Array | None]]:
    """`siblings` are all the scores from the same pass of the network."""
    ids = inputs_of(score.source)
    ids = None if ids is None or ids.dtype.kind == "f" else np.atleast_2d(ids)
    if ids is not None and len(siblings) > 1 and len(ids) > 1:  # scored row by row, or piece by piece
        ids = ids[[siblings.index(score)]] if len(siblings) == len(ids) else None
    if ids is not None and len(span) % len(ids) == 0 and (len(score.shape) < 2 or len(ids) in (1, score.shape[0])):
        yield from zip(span.reshape(len(ids), -1), ids, strict=True)  # even if flattened for a cross-entropy
    else:
        rows = span.reshape(-1, next((extent for extent in reversed(score.shape) if extent > 1), 1))
        yield from ((row, None) for row in rows)


def _time_steps(parts: list[tuple[Value, Array]], slot: Array) -> int:
    """How many of the leading scores are successive steps of one batch, each with a token for every sequence."""
    owners = np.full(len(parts[0][1]), -1)
    for steps, (score, span) in enumerate(parts):
        if len(span) != len(owners) or score.site != parts[0][0].site:
            return max(steps, 1)
        merged = np.maximum(owners, slot[span])
        known = merged[merged >= 0]
        if ((owners >= 0) & (slot[span] >= 0) & (owners != slot[span])).any() or len(set(known.tolist())) < len(known):
            return max(steps, 1)
        owners = merged
    return len(parts)
