"""How many of the weights an optimizer's step really changes."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from grpo_debug.check.capture.handover import gradient_samples
from grpo_debug.check.capture.weights import samples
from grpo_debug.check.recording.schema import Movement

_ENTRIES = 256  # of each parameter


class BeforeStep:
    def __init__(self, held: dict[int, Tensor], optimizer: torch.optim.Optimizer) -> None:
        gradients = gradient_samples(held, _ENTRIES)
        self._held = {address: held[address] for address, entries in gradients.items() if entries.any()}
        self._pushed = {address: gradients[address] != 0 for address in self._held}
        self._weights = samples(self._held, _ENTRIES)
        # A schedule leaves the rate that it began with, or is warming up to, in each group.
        self._peak_rate = max(float(group.get("initial_lr", group.get("lr")) or 0) for group in optimizer.param_groups)

    def movement(self) -> Movement | None:
        """Over the entries that had a gradient."""
        now, counts, largest = samples(self._held, _ENTRIES), np.zeros(3), 0.0
        for address, parameter in self._held.items():
            before, pushed = self._weights[address], self._pushed[address]
            change = np.abs(now[address] - before)[pushed]
            is_fine_enough = np.abs(before[pushed]) * torch.finfo(parameter.dtype).eps / 4 < self._peak_rate
            counts += (
                np.array([len(change), np.count_nonzero(change), is_fine_enough.sum()])
                * parameter.numel()
                / len(before)
            )
            largest = max(largest, float(change.max()))
        if not self._held:
            return None
        kind = str(max(self._held.values(), key=Tensor.numel).dtype).removeprefix("torch.")
        is_fresh = all(weight.dim() == 2 and not self._weights[address].any() for address, weight in self._held.items())
        return Movement(counts[1] / counts[0], counts[2] / counts[0], largest, self._peak_rate, kind, is_fresh)
