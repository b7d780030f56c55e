"""Measures the gradient that a loss function gives each token."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from grpo_debug.check.capture.tape import Array
from grpo_debug.check.functions.batches import LossBatch
from grpo_debug.check.functions.subject import Subject, UnusableError

# No two sizes are equal, so that a wrong broadcast cannot pass by luck.
LENGTHS, WIDTH = (9, 2, 4, 7, 3, 5), 9
ADVANTAGES = np.array([1.3, -0.7, 0.6, -1.1, 1.7, -0.9])  # not centred, or their outer product would be 0
# With those of ADVANTAGES, no two rows have the same signs throughout, so any swap of two shows.
_SIGNS = np.array([[1, 1, -1, -1, 1, -1], [-1, 1, 1, 1, 1, -1]])
_FOOTINGS = (0.0, -2.0, 0.3, 1.0, -0.3)


@dataclass(frozen=True)
class Reading:
    weights: Array  # for each token, minus the derivative of the loss by its log-prob
    loss: float


class LossProbe:
    """Tokens are the entries of [B, T], row by row. It has the parts that `response.measure` asks for."""

    def __init__(self, subject: Subject, width: int = WIDTH) -> None:
        self._subject, self.width = subject, width
        self.mask = np.arange(width) < np.minimum(LENGTHS, width)[:, None]
        self.token_count, self.slot_values = self.mask.size, ADVANTAGES
        self.rows = np.repeat(np.arange(len(LENGTHS)), width)
        self.logp = np.random.default_rng(0).uniform(-3.5, -2.5, self.mask.shape)
        self.is_per_token = False  # it returns a loss for each token, and leaves the mask to its caller
        self.takes_mask, self._dtype = False, torch.float64
        try:
            self.read(ADVANTAGES)
        except RuntimeError:  # such as a product with a float32 tensor of its own
            self._dtype = torch.float32
            self.read(ADVANTAGES)

    def read(
        self,
        advantages: Array | float,
        log_ratio: Array | float = 0.0,
        over_reference: Array | float = 1e-12,  # not quite 0: some distances have no derivative there
        mask: Array | None = None,
        dtype: torch.dtype | None = None,
    ) -> Reading:
        def tensor(entries: Array) -> torch.Tensor:
            return torch.tensor(entries, dtype=dtype or self._dtype)

        def less(gap: Array | float) -> torch.Tensor:
            return tensor(self.logp - np.broadcast_to(gap, self.token_count).reshape(self.logp.shape))

        logp, mask = tensor(self.logp).requires_grad_(), self.mask if mask is None else mask
        gains = tensor(np.broadcast_to(advantages, len(LENGTHS)))

        def given_mask() -> torch.Tensor:
            self.takes_mask = True
            return tensor(mask)

        loss = self._subject(LossBatch(logp.clone(), less(log_ratio), less(over_reference), gains, given_mask))
        if not isinstance(loss, torch.Tensor):
            raise UnusableError(f"it returned a {type(loss).__name__}. Let the adapter return the loss as a tensor.")
        self.is_per_token = loss.ndim > 1 and loss.numel() >= logp.numel()
        total = (loss * tensor(mask) if self.is_per_token else loss).sum()
        slope = torch.autograd.grad(total, logp, allow_unused=True)[0] if total.requires_grad else None
        return Reading(np.zeros(self.token_count) if slope is None else -slope.double().numpy().ravel(), total.item())

    def surrogate(self, slots: Array, log_ratio: Array | float = 0.0) -> Array:
        """The part of each token's weight that its advantage causes."""
        return np.asarray(self.read(slots, log_ratio).weights - np.nan_to_num(self.read(0.0, log_ratio).weights))

    @cached_property
    def _footing(self) -> tuple[float, Array]:
        """A log-ratio at which gradient flows. A broken clip may let none through at 0, or none for one sign."""
        for log_ratio in _FOOTINGS:
            one, other = (np.nan_to_num(self.surrogate(a, log_ratio) / a[self.rows]) for a in (ADVANTAGES, -ADVANTAGES))
            unit = np.where(np.abs(one) > 1e-7, one, np.where(np.abs(other) > 1e-7, other, 0.0))
            if unit.any():
                return log_ratio, unit
        return 0.0, np.zeros(self.token_count)

    @property
    def footing(self) -> float:
        return self._footing[0]

    @property
    def unit(self) -> Array:
        """Each token's weight for an advantage of 1."""
        return self._footing[1]

    @property
    def slots(self) -> Array:
        return np.where((self.unit != 0) & self.mask.ravel(), self.rows, -1)

    @property
    def why_unmasked(self) -> str | None:
        if self.is_per_token:
            return "it returns a loss for each token, and leaves the mask to its caller"
        return None if self.takes_mask else "it takes no mask"

    @property
    def is_aligned(self) -> bool:
        """Whether every token moves the way of its own advantage, or every token the other way."""
        signs = set(np.sign(self.unit[self.slots >= 0]).tolist())
        for pattern in _SIGNS * np.abs(ADVANTAGES):
            weights = np.nan_to_num(self.surrogate(pattern, self.footing) / pattern[self.rows])[self.slots >= 0]
            signs |= set(np.sign(weights[np.abs(weights) > 1e-7]).tolist())
        return len(signs) < 2
