"""Recognises the operations that select each token's entry from a vocabulary-wide tensor."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo_debug.check.capture import distributions, kinds
from grpo_debug.check.capture.tape import Op, Pick, Rows, Value

CLASS_LOSSES = ("cross_entropy", "nll_loss")
_ENTRIES_AT_ONCE = 1 << 21


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def takes_last_axis(table: Tensor, key: Any) -> bool:
    """Whether `table[key]` selects by number along the last axis."""
    parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
    if not parts or table.ndim == 0:
        return False
    last = parts[-1]
    if isinstance(last, (Tensor, np.ndarray)):
        if last.dtype in (torch.bool, np.dtype(bool)):
            return False
    elif not isinstance(last, (int, np.integer, list)):
        return False
    used = sum(part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1 for part in parts)
    return used == table.ndim or any(part is Ellipsis for part in parts)


def likely_vocabulary(op: Op) -> Collection[int]:
    """With no draw to give the vocabulary's size: the last axis of what `op` plainly picks tokens from."""
    table = op.inputs[0] if op.inputs else None
    if table is None or op.inputs[-1].floating or op.name == "sum":
        return ()
    return table.shape[-1:] if op.name != "getitem" or table.name in kinds.SOFTMAXES else ()


def recognise(
    op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], result: Value, vocabularies: Collection[int]
) -> Pick | None:
    """`args` are the live arguments of `op`, which gave `result`."""
    if not op.inputs or not result.floating or result.size == 0:
        return None
    if op.name == "sum":
        return _one_hot_pick(op.inputs[0], result, vocabularies)
    table, origin = argument(args, kwargs, 0, "input"), op.inputs[0]
    if not origin.wide or not isinstance(table, Tensor) or table.ndim == 0:
        return None
    table = table.detach()
    index = op.inputs[-1] if not op.inputs[-1].floating else None
    if op.name in CLASS_LOSSES:
        target = argument(args, kwargs, 1, "target")
        if target.is_floating_point():
            return None
        table = table.movedim(1, -1) if table.ndim > 1 else table
        row = torch.arange(target.numel(), device=target.device).view(target.shape)
        pick = _summarise(table, origin, row, target, op.inputs[1], as_logits=op.name == "cross_entropy")
        pick.scale, pick.ignored = "negative-log", target == kwargs.get("ignore_index", -100)
        pick.second_softmax = distributions.second_softmax(result)
        return pick
    if table.shape[-1] not in vocabularies or not _selects_vocabulary(op.name, table, args, kwargs) or not op.func:
        return None
    # Running the selection on coordinates tells which row and which token each result came from.
    columns = torch.arange(table.shape[-1], device=table.device)
    rows = torch.arange(table.numel() // len(columns), device=table.device).view(*table.shape[:-1], 1)
    keywords = {key: arg for key, arg in kwargs.items() if key != "input"}
    row, tokens = (op.func(grid.expand(table.shape), *args[1:], **keywords) for grid in (rows, columns))
    if op.name == "getitem" and isinstance(op.args[1], tuple):
        index = op.args[1][-1] if isinstance(op.args[1][-1], Value) else None
    return _summarise(table, origin, row, tokens, index)


def before_fused(table: Tensor, origin: Value, tokens: Tensor, index: Value) -> Pick:
    """What a fused scorer should return for these. Take it beforehand, as it may overwrite the logits."""
    row = torch.arange(tokens.numel(), device=tokens.device).view(tokens.shape)
    pick = _summarise(table.detach(), origin, row, tokens, index, as_logits=True)
    pick.ignored = tokens < 0
    return pick


def _selects_vocabulary(name: str, table: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "getitem":
        return takes_last_axis(table, args[1])
    return argument(args, kwargs, 1 if name == "gather" else 2, "dim") in (-1, table.ndim - 1)


def _one_hot_pick(product: Value, result: Value, vocabularies: Collection[int]) -> Pick | None:
    if product.name != "mul" or not product.wide or not product.shape or product.shape[-1] not in vocabularies:
        return None
    if len(product.inputs) != 2 or result.size * product.shape[-1] != product.size:
        return None
    origin, selector = sorted(product.inputs, key=lambda value: not value.wide)
    table, hot = distributions.tensor_of(origin), distributions.tensor_of(selector)
    if table is None or hot is None or selector.wide or hot.shape[-1:] != table.shape[-1:]:
        return None
    if not bool(((hot == 0) | (hot == 1)).all()) or not bool((hot.sum(-1) <= 1).all()):
        return None
    table, hot = torch.broadcast_tensors(table, hot)
    while selector.inputs and selector.shape[-1:] == product.shape[-1:]:
        selector = next((parent for parent in selector.inputs if not parent.floating), selector.inputs[0])
    row = torch.arange(result.size, device=table.device).view(result.shape)
    return _summarise(table, origin, row, hot.float().argmax(-1).view(result.shape), selector)


def _rows_at(table: Tensor, numbers: Tensor) -> Tensor:
    """Without flattening the table, which copies it if it is a slice."""
    places = []
    for extent in reversed(table.shape[:-1]):
        places.append(numbers % extent)
        numbers = numbers // extent
    return table[tuple(reversed(places))]


def _summarise(
    table: Tensor, origin: Value, row: Tensor, tokens: Tensor, index: Value | None, as_logits: bool = False
) -> Pick:
    """A few rows at a time, so that nothing as large as the logits is made."""
    table, exponentiated = torch.atleast_2d(table), origin.exponentiated and not as_logits
    used, row = row.unique(return_inverse=True)
    columns, at_once = tokens.clamp(0, table.shape[-1] - 1), max(_ENTRIES_AT_ONCE // table.shape[-1], 1)
    logp, summaries, normalised = torch.zeros(tokens.shape, device=table.device), [], []
    for start in range(0, len(used), at_once):
        rows = _rows_at(table, used[start : start + at_once])
        part, was_normalised = distributions.log_normalise(rows, exponentiated)
        inside = (row >= start) & (row < start + len(part))
        logp = torch.where(inside, part[(row - start).clamp(0, len(part) - 1), columns], logp)
        summaries.append(distributions.summarise(part))
        normalised.append(was_normalised)
    ids, kept, support = (torch.cat([getattr(part, name) for part in summaries]) for name in ("ids", "logp", "support"))
    return Pick(
        scale="probability" if exponentiated else "log",
        normalised=as_logits or distributions.mostly(torch.cat(normalised)),
        tokens=tokens.clone(),
        logp=logp,
        row=row,
        rows=Rows(ids, kept, support, table.shape[-1]),
        index=index,
        second_softmax=distributions.second_softmax(origin),
    )
