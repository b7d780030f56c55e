"""Attention that computes each prompt once, however many completions follow it.

A network calls one of these objects in every layer, in place of its own attention and cache. Everything else in a
transformer works token by token, and so does not mind how the tokens are laid out.
"""

from __future__ import annotations

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor


class Attention(Protocol):
    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[rows, heads, tokens, width] in; [rows, tokens, heads, width] out."""


def grouped(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """Query heads that share a key head are folded into the token axis, which spares copying the keys for each."""
    rows, heads, tokens, width = query.shape
    folded = query.reshape(rows, key.shape[1], -1, width)
    mixed = F.scaled_dot_product_attention(folded, key, value, attn_mask=bias, scale=scale)
    return mixed.reshape(rows, heads, tokens, -1).transpose(1, 2)


def bias_of(visible: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(visible.shape).masked_fill(~visible, -torch.inf)[:, None]


def _spans(lengths: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """Where stretches of these lengths lie when laid end to end, as a padded grid; and which cells are real."""
    offsets = torch.arange(int(lengths.max()), device=lengths.device)
    real = offsets < lengths[:, None]
    return ((start + lengths.cumsum(0) - lengths)[:, None] + offsets) * real, real


def unpacked(packed: Tensor, grid: Tensor) -> Tensor:
    """[1, heads, all tokens, width] to [rows, heads, tokens, width]."""
    # The gradient of `index_select` adds up in a fixed order, which that of indexing does not.
    taken = packed[0].transpose(0, 1).index_select(0, grid.flatten())
    return taken.view(*grid.shape, *taken.shape[1:]).transpose(1, 2)


class _Block:
    """Stretches of the packed row that see themselves causally, and each its own prefix whole."""

    def __init__(self, own: Tensor, real: Tensor, prefix: Tensor, real_prefix: Tensor) -> None:
        width = own.shape[1]
        causal = torch.ones(width, width, dtype=torch.bool, device=own.device).tril()
        self._queries, self._keys, self._kept = own, torch.cat([prefix, own], 1), real.flatten().nonzero()[:, 0]
        self._visible = torch.cat([real_prefix[:, None].expand(-1, width, -1), causal.expand(len(own), -1, -1)], 2)
        self._biases: dict[int, Tensor] = {}  # shared by the layers, as each would keep its own for the backward pass

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        sharing = query.shape[1] // key.shape[1]
        if sharing not in self._biases:
            self._biases[sharing] = bias_of(self._visible.repeat(1, sharing, 1), value)
        parts = unpacked(query, self._queries), unpacked(key, self._keys), unpacked(value, self._keys)
        return grouped(*parts, self._biases[sharing], scale).flatten(0, 1).index_select(0, self._kept)


class Packing:
    """One row with no padding: every prompt once, and then the tokens that each completion feeds back."""

    def __init__(self, prompt_lengths: Tensor, owners: Tensor, fed_lengths: Tensor) -> None:
        prompts, real_prompts = _spans(prompt_lengths, 0)
        fed, real_fed = _spans(fed_lengths, int(prompt_lengths.sum()))
        self.prompts, self.real_prompts = prompts, real_prompts
        self.prefix, self.real_prefix = prompts[owners], real_prompts[owners]  # each completion's prompt
        self._blocks = [_Block(prompts, real_prompts, prompts[:, :0], real_prompts[:, :0])]
        if fed.numel():
            self._blocks.append(_Block(fed, real_fed, self.prefix, self.real_prefix))
        counted_on = prompt_lengths[owners, None] + real_fed.cumsum(1) - 1
        self.positions = torch.cat([(real_prompts.cumsum(1) - 1)[real_prompts], counted_on[real_fed]])
        # The place that predicts each completion's tokens: its prompt's last, and then its own.
        self.predictors = torch.cat([(prompt_lengths.cumsum(0) - 1)[owners, None], fed], 1)

    def __call__(self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        return torch.cat([block.attend(query, key, value, scale) for block in self._blocks])[None]
