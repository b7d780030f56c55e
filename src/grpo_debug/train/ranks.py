"""The processes of a run. Each takes an equal share of every step's prompts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_debug.train.errors import TrainError, summary


class SharedError(TrainError):
    """Raised on every rank at the same point, so they can still wait for each other."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def share(self, total: int) -> slice:
        return slice(total * self.rank // self.count, total * (self.rank + 1) // self.count)

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, end to end along the first axis. They must have one shape."""
        if self.count == 1:
            return tensor
        own = tensor.to(self.device).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.count)]
        dist.all_gather(parts, own)
        return torch.cat(parts).to(tensor.device)

    @contextmanager
    def failing_together(self, message: str) -> Iterator[None]:
        """If the block raises a TrainError on one rank, it raises a SharedError on all."""
        try:
            yield
        except TrainError as error:
            self.gather(torch.ones(1))
            raise SharedError(str(error)) from error.__cause__
        if self.gather(torch.zeros(1)).any():
            raise SharedError(message)

    def wait_for_all(self) -> None:
        self.gather(torch.zeros(1))

    def add_up(self, tensors: list[Tensor]) -> None:
        """In place. A sum, not a mean: each rank's loss is already divided by the totals of all."""
        if self.count > 1:
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()


@contextmanager
def join(device_name: str) -> Iterator[Ranks]:
    """Under `torchrun`, joins the others."""
    device = _device(device_name)
    starts = int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if starts:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        joined = dist.is_available() and dist.is_initialized()
        yield Ranks(dist.get_rank(), dist.get_world_size(), device) if joined else Ranks(device=device)
    finally:
        if starts:
            dist.destroy_process_group()


def _device(name: str) -> torch.device:
    if name == "auto":
        alone = "LOCAL_RANK" not in os.environ  # MPS has no backend for several processes
        name = "cuda" if torch.cuda.is_available() else "mps" if alone and torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if name == "cuda" else name)
        torch.zeros(1, device=device).item()
    except Exception as error:  # torch raises several kinds here, assertions among them
        raise TrainError(
            f"The device {name!r} cannot be used ({summary(error):.120}). Choose auto, cpu, cuda or mps."
        ) from None
    return device
