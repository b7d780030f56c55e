"""Reads the real gradient where it enters a network. The hooks return nothing, so they change nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from grpo_debug.check.capture.tape import LARGEST_WIDE_KEPT, Backward, Peaks, Value, ancestors


def listen(tensor: Tensor, value: Value) -> None:
    if tensor.grad_fn is None:
        return
    # A write in place takes a view out of the graph, with its hooks, and leaves its base in.
    base = tensor._base
    is_whole = base is not None and base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous()
    hooked = base if is_whole and base is not None and base.grad_fn is not None else tensor
    hooked.register_hook(lambda gradient: _keep(value, gradient))


def _keep(value: Value, gradient: Tensor | None) -> None:
    if value.awaited_by is None or gradient is None or gradient.layout != torch.strided:
        return
    with torch._C.DisableTorchFunction():
        gradient = gradient.detach().reshape(value.shape)
        value.awaited_by.gradients[value] = gradient.clone() if value.size <= LARGEST_WIDE_KEPT else Peaks.of(gradient)


def flow(losses: list[Value]) -> list[Value]:
    """Everything on the tape that their gradient passes through."""
    return [value for value in ancestors(losses, lambda value: not value.requires_grad) if value.requires_grad]


@contextmanager
def awaited(events: list[Backward]) -> Iterator[None]:
    """Around a backward pass: what reaches the networks behind its losses is kept with the first of them."""
    values = flow([event.loss for event in events])
    with ExitStack() as undo:
        for value in values:
            value.awaited_by = events[0]
            undo.callback(setattr, value, "awaited_by", None)
            if value.op is None and value.live and (leaf := value.live()) is not None and leaf.requires_grad:
                undo.callback(leaf.register_hook(lambda gradient, value=value: _keep(value, gradient)).remove)
        yield
