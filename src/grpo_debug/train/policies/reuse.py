"""Spares the first update on a rollout the matrix products that sampling has just done.

Until the weights move, the scoring pass gives each linear layer the very inputs that it had while sampling. So the
outputs are kept, and handed back in place of the product. The backward pass is the usual one.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpo_debug.train.policies import head, linear

MOST_BYTES = 3 << 29  # the layers that do not fit are computed again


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
    """Each layer's outputs, in the order of their making. A token's slot is its place there: as drawn, and as fed."""

    def __init__(
        self, layers: list[nn.Linear], output: nn.Linear, prompt_lengths: Tensor, group_size: int, max_length: int
    ) -> None:
        self._in_prompts, rows = int(prompt_lengths.sum()), len(prompt_lengths) * group_size
        self._of_prompts = torch.arange(self._in_prompts, device=prompt_lengths.device).split(prompt_lengths.tolist())
        self._drawn = prompt_lengths.new_zeros(rows, max_length)
        self._group_size, self._output = group_size, output
        self._layers = [*layers, output] if layers else []
        self._kept: dict[nn.Linear, Tensor] = {}
        room = MOST_BYTES
        for layer in self._layers:
            slots = rows * max_length if layer is output else self._in_prompts + rows * (max_length - 1)
            if (size := slots * layer.out_features * layer.weight.element_size()) <= room:
                room -= size
                self._kept[layer] = layer.weight.new_empty(slots, layer.out_features)

    def _fed(self, drawn: Any) -> Any:
        """The slot of the token whose pass led to a draw, if that is not a row's first."""
        return drawn - len(self._drawn) + self._in_prompts

    @contextmanager
    def recording(self) -> Iterator[Callable[[Tensor, int], None]]:
        """The first pass is the packed prompts'. Announce each later one, with its rows and the position fed."""
        fed, drawn = slice(0, self._in_prompts), slice(0, len(self._drawn))
        shapes = (1, self._in_prompts), (len(self._drawn),)  # of the tokens that the layers get, and the head
        self._drawn[:, 0] = torch.arange(len(self._drawn))
        products = {layer: linear.while_sampling(layer) for layer in self._layers}
        called: set[nn.Linear] = set()
        writes = Counter[nn.Linear]()

        def next_pass(rows: Tensor, position: int) -> None:
            nonlocal fed, drawn, shapes
            drawn, shapes = slice(drawn.stop, drawn.stop + len(rows)), ((len(rows), 1), (len(rows),))
            fed = slice(self._fed(drawn.start), self._fed(drawn.stop))
            self._drawn[rows, position + 1] = torch.arange(drawn.start, drawn.stop, device=rows.device)
            called.clear()

        def forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
            tokens, is_head = inputs.shape[:-1], layer is self._output
            if layer in called or tokens != shapes[is_head]:  # as for an expert: not once for each token
                self._kept.pop(layer, None)
            kept, rows = self._kept.get(layer), inputs.reshape(-1, layer.in_features)
            # The network is handed the kept memory itself, but for the logits, which the sampler may hold on to.
            outputs = rows.new_empty(len(rows), layer.out_features) if kept is None or is_head else kept[fed]
            products[layer](rows, outputs)
            if kept is not None and is_head:
                kept[drawn] = outputs
            writes[layer] += 1
            called.add(layer)
            return outputs.view(*tokens, layer.out_features)

        with _in_place_of_forward(self._layers, forward):
            yield next_pass
        # Any further write was the network's, as by an activation in place.
        self._kept = {layer: kept for layer, kept in self._kept.items() if kept._version == writes[layer]}

    @contextmanager
    def replaying(self, rows: list[int], mask: Tensor) -> Iterator[None]:
        """For one packed pass over the sampler's `rows`, whose drawn tokens `mask` marks."""
        prompts = dict.fromkeys(row // self._group_size for row in rows)
        later = self._fed(self._drawn[rows, 1:][mask[:, 1:]])
        fed, drawn = torch.cat([*(self._of_prompts[prompt] for prompt in prompts), later]), self._drawn[rows][mask]
        last_use = rows[-1] == len(self._drawn) - 1  # then each layer's memory is freed as its activations come
        # A head that is cut into chunks runs twice, and so cannot be replayed.
        is_cut = len(drawn) * self._output.out_features > head.MOST_LOGITS
        layers = [layer for layer in self._kept if not (is_cut and layer is self._output)]
        take = self._kept.pop if last_use else self._kept.__getitem__
        # The head's are copied out first: its pass comes at the peak of memory, and activations can fill the room.
        logits = [F.embedding(drawn, take(self._output))] if self._output in layers else []

        def forward(layer: nn.Linear, inputs: Tensor) -> Any:
            known = logits.pop if layer is self._output else lambda: F.embedding(fed[None], take(layer))
            return _KnownProduct.apply(inputs, layer.weight, layer.bias, known)  # type: ignore[no-untyped-call]

        with _in_place_of_forward(layers, forward):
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
