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

from grpo_debug.train.policies import linear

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
        return (
            slope @ weight if for_inputs else None,
            slope[0].T @ inputs[0] if for_weight else None,
            slope[0].sum(0) if for_bias else None,
            None,
        )


class Products:
    """Every token that is fed has a slot, under which each layer's output for it is kept."""

    def __init__(self, layers: list[nn.Linear], prompt_lengths: Tensor, group_size: int, most_fed: int) -> None:
        in_prompts, rows = int(prompt_lengths.sum()), len(prompt_lengths) * group_size
        slots = torch.arange(in_prompts + rows * most_fed, device=prompt_lengths.device)
        self._of_prompts = slots[:in_prompts].split(prompt_lengths.tolist())
        self._of_rows, self._group_size = slots[in_prompts:].view(rows, most_fed), group_size
        self._slots = slots[None, :in_prompts]  # of the pass under way
        self._layers = layers
        self._kept: dict[nn.Linear, Tensor] = {}
        room = MOST_BYTES
        for layer in layers:
            room -= len(slots) * layer.out_features * layer.weight.element_size()
            if room >= 0:
                self._kept[layer] = layer.weight.new_empty(len(slots), layer.out_features)

    @contextmanager
    def recording(self) -> Iterator[Callable[[Tensor, int], None]]:
        """The first pass is the packed prompts'. Announce each later one, with its rows and its position."""
        called: set[nn.Linear] = set()

        def next_pass(rows: Tensor, position: int) -> None:
            self._slots = self._of_rows[rows, position, None]
            called.clear()

        def forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
            outputs = linear.while_sampling(layer, inputs)
            if layer in called or inputs.shape[:-1] != self._slots.shape:  # as for an expert: not once for each token
                self._kept.pop(layer, None)
            elif layer in self._kept:
                self._kept[layer][self._slots] = outputs
            called.add(layer)
            return outputs

        with _in_place_of_forward(self._layers, forward):
            yield next_pass

    @contextmanager
    def replaying(self, rows: list[int], fed: Tensor) -> Iterator[None]:
        """For one packed pass over the sampler's `rows`, of which `fed` marks the tokens."""
        prompts = dict.fromkeys(row // self._group_size for row in rows)
        slots = torch.cat([*(self._of_prompts[prompt] for prompt in prompts), self._of_rows[rows][fed]])
        last_use = rows[-1] == len(self._of_rows) - 1  # then each layer's memory is freed as its activations come

        def forward(layer: nn.Linear, inputs: Tensor) -> Any:
            kept = self._kept.pop(layer) if last_use else self._kept[layer]
            return _KnownProduct.apply(inputs, layer.weight, layer.bias, lambda: F.embedding(slots[None], kept))  # type: ignore[no-untyped-call]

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
