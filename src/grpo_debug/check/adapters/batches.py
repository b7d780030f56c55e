"""What an adapter is given. B is the number of sequences, T of tokens, P of prompts and G of samples for each."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LossBatch:
    logp: Tensor  # [B, T], with a gradient
    old_logp: Tensor  # [B, T]
    ref_logp: Tensor  # [B, T]
    advantages: Tensor  # [B]
    _mask: Callable[[], Tensor]  # so that we know whether the loss takes one
    _scored: tuple[Tensor, Tensor] | None = None  # the logits and the tokens that `logp` was picked by

    @property
    def mask(self) -> Tensor:
        """[B, T], 1.0 on the drawn tokens and 0.0 on the padding after them."""
        return self._mask()

    @property
    def token_advantages(self) -> Tensor:
        """[B, T]"""
        return self.advantages[:, None] * self.mask

    @property
    def tokens(self) -> Tensor:
        """[B, T]"""
        return self._scored[1] if self._scored else torch.zeros_like(self.logp, dtype=torch.long)

    @property
    def logits(self) -> Tensor:
        """[B, T, 2], which give each of `tokens` its `logp`. They are shifted already, and the temperature is 1."""
        return self._scored[0] if self._scored else torch.stack([self.logp, (-self.logp.expm1()).log()], dim=-1)


@dataclass(frozen=True)
class RewardBatch:
    grouped: Tensor  # [P, G]

    @property
    def rewards(self) -> Tensor:
        """[P * G], with each prompt's samples side by side."""
        return self.grouped.flatten()

    @property
    def group_size(self) -> int:
        return self.grouped.shape[1]

    @property
    def group_ids(self) -> Tensor:
        """[P * G]"""
        return torch.arange(len(self.grouped)).repeat_interleave(self.group_size)

    @property
    def mask(self) -> Tensor:
        """[P * G, T], of equal lengths."""
        return torch.ones(self.grouped.numel(), 2)

    @property
    def token_rewards(self) -> Tensor:
        """[P * G, T], with the reward on the last token."""
        return torch.stack([torch.zeros_like(self.rewards), self.rewards], dim=1)
