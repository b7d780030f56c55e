"""Follows token ids from the draws that made them to the scores, through torch operations."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from grpo_debug.check.analysis.replay import Replay, UnknownError, as_array, at_start
from grpo_debug.check.analysis.sequences import Sequences
from grpo_debug.check.capture.tape import Array, Value

_TAG = 1 << 23  # above any token id, and still exact in float32


def trace(scores: list[Value], sequences: Sequences) -> dict[Value, Array]:
    """Replay the ids' path with a serial number in place of each draw, and the masks held as they were."""
    indices = {
        score: score.pick.index for score in scores if score.pick and score.pick.index and score.pick.index.last_draw
    }
    replay = Replay(indices.values(), lambda v: at_start(v) or _is_mask(v), precise=False)
    offsets = {call: int(offset) for call, offset in zip(sequences.calls, sequences.offsets, strict=False)}
    overrides = {}
    for value in replay.values:
        if value.draw in offsets and value.draw is not None:
            overrides[value] = torch.arange(value.size).view(value.shape) + offsets[value.draw] + _TAG
        elif _is_mask(value) and value.data is not None:
            overrides[value] = value.data.cpu() if isinstance(value.data, torch.Tensor) else value.data
        elif value.name in ("clamp", "clamp_max") and value.inputs[0] in overrides and not _is_mask(value.inputs[0]):
            overrides[value] = overrides[value.inputs[0]]  # an inverse CDF's guard against rounding
        elif ranks := _looked_up_ranks(value, overrides):
            overrides[value] = overrides[ranks].reshape(value.shape)
    try:
        trial = replay.run(overrides)
    except UnknownError:
        return {}
    traced = {}
    for score, index in indices.items():
        tags, ids = (np.rint(as_array(data)).astype(np.int64) for data in (trial[index], index.data))
        if tags.size != score.size or index.last_draw < sequences.calls[0].time:
            continue
        draws = np.where((tags >= _TAG) & (tags < _TAG + len(sequences)), tags - _TAG, -1).ravel()
        # Arithmetic on ids, such as an offset, would move a serial number onto another draw.
        if (draws >= 0).any() and np.mean(sequences.token[draws[draws >= 0]] == ids.ravel()[draws >= 0]) > 0.9:
            traced[score] = draws
    return traced


def _is_mask(value: Value) -> bool:
    return str(getattr(value.data, "dtype", "")).endswith("bool") or (value.wide and value.draw is None)


def _looked_up_ranks(value: Value, overrides: dict[Value, Any]) -> Value | None:
    """`sorted_ids.gather(-1, rank)`: the draw that turns into a token here."""
    if value.name not in ("gather", "take_along_dim", "getitem") or len(value.inputs) < 2:
        return None
    table, index = value.inputs[0], value.inputs[-1]
    while index not in overrides and len(index.inputs) == 1:
        index = index.inputs[0]
    while table.name not in ("sort", "topk", "argsort") and len(table.inputs) == 1 and table.draw is None:
        table = table.inputs[0]
    ranked = table.name in ("sort", "topk", "argsort") and index.draw is not None and index in overrides
    return index if ranked and index.size == value.size else None
