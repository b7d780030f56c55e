"""Inputs that a run may meet one day. What a function makes of them is only ever a note."""

from __future__ import annotations

import torch

from grpo_debug.check.adapters import harness
from grpo_debug.check.adapters.subject import Subject
from grpo_debug.check.rules.base import Failed

_OVERFLOW = 100.0  # exp(100) is beyond float32


def loss_on(
    subject: Subject, width: int, old_gap: float = 0.0, reference_gap: float = 0.0, shortest: int = 2
) -> list[bool]:
    """Whether the loss and its gradient are finite, with other policies that far off on padding alone."""
    rows = harness.PROMPTS * harness.GROUP
    mask = (torch.arange(width) < torch.linspace(shortest, width, rows)[:, None]).float()
    logp = torch.full(mask.shape, -3.0, requires_grad=True)
    old, reference = (logp.detach() + gap * (1 - mask) for gap in (-old_gap, reference_gap))
    loss = harness.loss_of(subject, logp.clone(), old, reference, torch.linspace(-1, 1.5, rows), mask)
    slope = torch.autograd.grad(loss, logp, allow_unused=True)[0] if loss.requires_grad else None
    return [bool(loss.isfinite()), slope is None or bool(slope.isfinite().all())]


def overflow_on_padding(subject: Subject, width: int) -> Failed | None:
    for name, gaps in (("old", (_OVERFLOW, 0.0)), ("reference's", (0.0, _OVERFLOW))):
        in_loss, in_gradient = loss_on(subject, width, *gaps)
        if not (in_loss and in_gradient):
            return Failed(
                f"an overflow on padding would reach {'the gradient, under a finite loss' if in_loss else 'the loss'}",
                f"With the {name} log-probs {_OVERFLOW:g} away from the new ones on padding alone, the result was "
                "NaN. It takes a gap of 89 in float32, and of 12 in float16.",
                {"gap": _OVERFLOW, "pass": "backward" if in_loss else "forward"},
                [],
                level="note",  # the textbook loss has it, and it may never happen
                fix="Set the difference of log-probs to 0 on padding, or clamp it, before the `exp`.",
            )
    return None


def missing_reward(subject: Subject) -> Failed | None:
    rewards = torch.tensor(harness.REWARDS)
    rewards[0, 0] = torch.nan
    try:
        spoiled = int((~harness.advantages_of(subject, rewards).isfinite()).sum())
    except Exception:  # to refuse a NaN is a fair answer to it
        return None
    if not spoiled:
        return None
    return Failed(
        "a missing reward would reach the loss",
        f"One NaN among the rewards left {spoiled} of the advantages not finite. It matters only if a reward "
        "function can fail.",
        {"advantages_not_finite": spoiled},
        [],
        level="note",
        fix="Leave such a sample out of the mean and the std, and give it an advantage of 0.",
    )
