"""How much better than expected a sample was: against its group, or against a critic."""

from __future__ import annotations

import torch
from torch import Tensor

from grpo_debug.core.algorithm import GRPO, PPO, Algorithm


def group_advantages(rewards: Tensor, algorithm: Algorithm = GRPO) -> Tensor:
    """(r - mean(r)) / (std(r) + ε) within each row. [P, G] in and out.

    A NaN is a missing reward: its sample stays out of the baseline and gets 0. The std divides by n - 1.
    """
    if rewards.ndim != 2 or rewards.shape[1] < 2:
        raise ValueError(
            f"rewards must be [prompts, group] with a group of 2 or more, not {list(rewards.shape)}: "
            "a lone sample has nothing to be compared with."
        )
    if algorithm.baseline == "critic":
        raise ValueError("a critic's advantages come from `gae`, not from the group.")
    rewards = rewards.to(torch.promote_types(rewards.dtype, torch.float32))
    known = ~rewards.isnan()
    centred, spread = _centre(rewards, known)
    if algorithm.baseline == "leave_one_out":  # r minus the mean of the other n - 1
        count = known.sum(1, keepdim=True)
        centred = centred * count / (count - 1).clamp(min=1)
    if algorithm.advantage_scale == "none":
        return centred
    if algorithm.advantage_scale == "batch":
        spread = _centre(rewards.reshape(1, -1), known.reshape(1, -1))[1]
    return _divide(centred, spread, algorithm)


def _centre(rows: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's known entries less their mean, with 0 elsewhere; and their std."""
    # The mean of eight 0.7s is not 0.7 in floating point. The mean of eight differences of 0 is 0.
    anchor = rows.masked_fill(~known, -torch.inf).amax(1, keepdim=True)
    shifted = torch.where(known, rows - anchor, 0.0)
    count = known.sum(1, keepdim=True)
    centred = torch.where(known, shifted - shifted.sum(1, keepdim=True) / count.clamp(min=1), 0.0)
    return centred, (centred.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()


def _divide(centred: Tensor, spread: Tensor, algorithm: Algorithm) -> Tensor:
    return torch.where(spread > 0, centred / (spread + algorithm.advantage_epsilon), 0.0)  # safe with ε = 0 too


def gae(rewards: Tensor, values: Tensor, mask: Tensor, algorithm: Algorithm = PPO) -> tuple[Tensor, Tensor]:
    """Advantages, and the returns that the critic is fitted to. [B], [B, T] and [B, T] in; two [B, T] out.

    δ_t = r_t + gamma·V_{t+1} - V_t and A_t = δ_t + gamma·λ·A_{t+1}. The reward comes with the last token, after which
    V is 0. Unless `advantage_scale` is "none", the advantages are then standardised over all the batch's tokens.
    A sample with a NaN reward gets advantages of 0, and its own values as returns.
    """
    mask = mask.bool()
    values = torch.where(mask, values.detach(), 0.0)
    known = mask & ~rewards.isnan()[:, None]
    running, columns = torch.zeros_like(rewards), []
    worth = rewards  # of what follows token t: the reward, or the next value discounted
    for t in reversed(range(mask.shape[1])):
        advantage = worth - values[:, t] + algorithm.gamma * algorithm.gae_lambda * running
        running = torch.where(known[:, t], advantage, running)
        worth = torch.where(known[:, t], algorithm.gamma * values[:, t], worth)
        columns.append(torch.where(known[:, t], advantage, 0.0))
    advantages = torch.stack(columns[::-1], dim=1)
    returns = advantages + values
    if algorithm.advantage_scale != "none":
        advantages = _divide(*_centre(advantages.reshape(1, -1), known.reshape(1, -1)), algorithm).view_as(mask)
    return advantages, returns
