"""Follows token ids from the draws that made them to the scores, through torch operations."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from grpo_debug.check.capture.tape import Value
from grpo_debug.check.measure.notes import plain
from grpo_debug.check.measure.replay import Replay, as_array, at_start
from grpo_debug.check.recording.schema import NONE, Array, UnknownError

_TAG = 1 << 23  # above any token id, and still exact in float32


def trace(scores: list[Value]) -> tuple[Array, Array]:
    """For each scored token: the number of its draw, and whether its ids could be followed at all."""
    found = _followed(scores)
    draws = np.concatenate([found.get(score, np.full(score.size, NONE)) for score in scores])
    return draws, np.repeat([score in found for score in scores], [score.size for score in scores])


def _followed(scores: list[Value]) -> dict[Value, Array]:
    """Replay the ids' path with a serial number in place of each draw, and the masks held as they were."""
    indices = {
        score: score.pick.index for score in scores if score.pick and score.pick.index and score.pick.index.last_draw
    }
    replay = Replay(indices.values(), lambda v: at_start(v) or _is_mask(v), precise=False)
    overrides, numbers, tokens = {}, [np.zeros(0, dtype=int)], [np.zeros(0, dtype=int)]
    for value in replay.values:
        if value.draw is not None and value.draw.first is not None:
            overrides[value] = torch.arange(value.size).view(value.shape) + sum(map(len, numbers)) + _TAG
            numbers.append(value.draw.first + np.arange(value.size))
            tokens.append(plain(value.draw.tokens))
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
    traced, number, token = {}, np.concatenate(numbers), np.concatenate(tokens)
    for score, index in indices.items():
        tags, ids = (np.rint(as_array(data)).astype(np.int64).ravel() for data in (trial[index], index.data))
        tagged = (tags >= _TAG) & (tags < _TAG + len(number))
        # Arithmetic on ids, such as an offset, would move a serial number onto another draw.
        if tags.size == score.size and tagged.any() and np.mean(token[tags[tagged] - _TAG] == ids[tagged]) > 0.9:
            traced[score] = np.where(tagged, number[np.where(tagged, tags - _TAG, 0)], NONE)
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
