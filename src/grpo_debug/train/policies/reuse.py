"""Spares the first update on a rollout the matrix products that sampling has just done.

Until the weights move, the scoring pass gives each linear layer the very inputs that it had while sampling. So the
outputs are kept, and handed back in place of the product. The backward pass is the usual one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo_debug.train.policies import head, linear

MOST_BYTES = 1 << 30  # the layers that do not fit are computed again


class _KnownProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, known: Callable[[], Tensor]) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return known()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias, _ = ctx.needs_input_grad
        by_token = slope.flatten(0, -2)
        return (
            slope @ weight if for_inputs else None,
            by_token.T @ inputs.flatten(0, -2) if for_weight else None,
            by_token.sum(0) if for_bias else None,
            None,
        )


class Products:
    """Every token has a slot, under which each layer's output is kept: the head's as it is drawn, the rest as fed."""

    def __init__(
        self, layers: list[nn.Linear], output: nn.Linear, prompt_lengths: Tensor, group_size: int, max_length: int
    ) -> None:
        in_prompts, rows = int(prompt_lengths.sum()), len(prompt_lengths) * group_size
        slots = torch.arange(in_prompts + rows * max_length, device=prompt_lengths.device)
        self._of_prompts = slots[:in_prompts].split(prompt_lengths.tolist())
        self._of_rows, self._drawn = slots[in_prompts:].view(rows, -1), slots[: rows * max_length].view(rows, -1)
        self._group_size, self._output = group_size, output
        self._layers = [output, *layers] if layers else []
        self._kept: dict[nn.Linear, Tensor] = {}
        room = MOST_BYTES
        for layer in self._layers:
            shape = (self._drawn.numel() if layer is output else len(slots), layer.out_features)
            entries = shape[0] * shape[1]
            # A head that is cut into chunks runs twice, and so cannot be replayed.
            if entries * layer.weight.element_size() <= room and (layer is not output or entries <= head.MOST_LOGITS):
                room -= entries * layer.weight.element_size()
                self._kept[layer] = layer.weight.new_empty(shape)

    @contextmanager
    def recording(self) -> Iterator[Callable[[Tensor, int], None]]:
        """The first pass is the packed prompts'. Announce each later one, with its rows and the position fed."""
        fed, drawn = torch.cat(self._of_prompts)[None], self._drawn[:, 0]
        called: set[nn.Linear] = set()

        def next_pass(rows: Tensor, position: int) -> None:
            nonlocal fed, drawn
            fed, drawn = self._of_rows[rows, position, None], self._drawn[rows, position + 1]
            called.clear()

        def forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
            outputs, slots = linear.while_sampling(layer, inputs), drawn if layer is self._output else fed
            if layer in called or inputs.shape[:-1] != slots.shape:  # as for an expert: not once for each token
                self._kept.pop(layer, None)
            elif layer in self._kept:
                self._kept[layer].index_copy_(0, slots.flatten(), outputs.flatten(0, -2))
            called.add(layer)
            return outputs

        with _in_place_of_forward(self._layers, forward):
            yield next_pass

    @contextmanager
    def replaying(self, rows: list[int], mask: Tensor) -> Iterator[None]:
        """For one packed pass over the sampler's `rows`, whose drawn tokens `mask` marks."""
        prompts = dict.fromkeys(row // self._group_size for row in rows)
        fed = torch.cat([*(self._of_prompts[prompt] for prompt in prompts), self._of_rows[rows, :-1][mask[:, 1:]]])
        last_use = rows[-1] == len(self._of_rows) - 1  # then each layer's memory is freed as its activations come

        def forward(layer: nn.Linear, inputs: Tensor) -> Any:
            kept = self._kept.pop(layer) if last_use else self._kept[layer]
            slots = self._drawn[rows][mask] if layer is self._output else fed[None]
            return _KnownProduct.apply(inputs, layer.weight, layer.bias, lambda: F.embedding(slots, kept))  # type: ignore[no-untyped-call]

        with _in_place_of_forward(list(self._kept), forward):
            yield

    def clear(self) -> None:
        """Call it before the weights change."""
        self._kept.clear()


@contextmanager
def _in_place_of_forward(layers: list[nn.Linear], forward: Callable[[nn.Linear, Tensor], Tensor]) -> Iterator[None]:
    for layer in layers:
        vars(layer)["forward"] = functools.partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
