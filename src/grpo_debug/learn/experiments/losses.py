"""Faulty losses with the signature of `core.policy_loss`, to put into the real trainer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from grpo_debug import core
from grpo_debug.core.loss import aggregate

PolicyLoss = Callable[..., core.Loss]
Surrogate = Callable[[Tensor, Tensor, float, float], Tensor]  # of the log-ratio, the advantage and the clip's bounds


def _with_surrogate(surrogate: Surrogate) -> PolicyLoss:
    def loss(
        logp: Tensor, old: Tensor, advantages: Tensor, mask: Tensor, how: core.Algorithm, **named: Any
    ) -> core.Loss:
        only_kl = core.policy_loss(logp, old, torch.zeros_like(advantages), mask, how, **named)
        gains = surrogate(logp - old, advantages, 1 - how.clip_low, 1 + how.clip_high)
        return replace(only_kl, value=only_kl.value - aggregate(gains, mask.bool(), how.aggregation, named["totals"]))

    return loss


no_exp = _with_surrogate(lambda gap, a, low, high: torch.minimum(gap * a, gap.clamp(low, high) * a))
no_exp_no_clip = _with_surrogate(lambda gap, a, low, high: gap * a)
bare_clamp = _with_surrogate(lambda gap, a, low, high: gap.exp().clamp(low, high) * a)
max_for_min = _with_surrogate(lambda gap, a, low, high: torch.maximum(gap.exp() * a, gap.exp().clamp(low, high) * a))
# A [B, 1] ratio times a [B] advantage is [B, B]: every sample meets every advantage.
outer_product = _with_surrogate(lambda gap, a, low, high: (gap.exp()[..., None] * a[:, 0]).mean(-1))


def old_recomputed(logp: Tensor, old: Tensor, *rest: Any, **named: Any) -> core.Loss:
    return core.policy_loss(logp, logp.detach(), *rest, **named)


def kl_to_old(logp: Tensor, old: Tensor, *rest: Any, **named: Any) -> core.Loss:
    return core.policy_loss(logp, old, *rest, **{**named, "ref_logp": old})
