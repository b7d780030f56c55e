"""What the sampler draws when it is not given probabilities."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.distributions import Categorical

from grpo_debug import core
from grpo_debug.figures.model import Figure, Plot, Series, Table
from grpo_debug.learn.experiments import lab
from grpo_debug.learn.experiments.base import Claim, Experiment, Measurements

_ARMS, _GROUPS, _GROUP = 8, 8000, 8
_RIGHT, _RAW, _SHIFTED, _LOG = "softmax(logits)", "raw logits", "raw logits + 20", "Categorical(log_probs)"


def _estimate(logits: Tensor, arms: Tensor, pay: Tensor) -> Tensor:
    """The policy gradient that the loss computes from these draws."""
    weights = logits.clone().requires_grad_()
    logp = weights.log_softmax(-1)[arms][:, None]
    advantages = core.group_advantages(pay[arms].view(-1, _GROUP), core.RLOO).view(-1, 1)
    loss = core.policy_loss(logp, logp.detach(), advantages, torch.ones_like(logp), lab.PLAIN)
    return -torch.autograd.grad(loss.value, weights)[0]


def _measure(seed: int) -> Measurements:
    dice = lab.dice(seed)
    logits = (torch.linspace(4, 0.3, _ARMS) + 0.4 * torch.rand(_ARMS, generator=dice)).requires_grad_()
    pay, policy = torch.rand(_ARMS, generator=dice), logits.softmax(-1)
    true = torch.autograd.grad(policy @ pay, logits)[0]
    logits, policy = logits.detach(), policy.detach()
    samplers = {}
    for name, weights in {
        _RIGHT: policy,
        _RAW: logits,
        _SHIFTED: logits + 20,
        _LOG: Categorical(policy.log()).probs,
    }.items():
        arms = torch.multinomial(weights, _GROUPS * _GROUP, replacement=True, generator=dice)
        shares = arms.bincount(minlength=_ARMS) / len(arms)
        samplers[name] = {
            "shares": shares.tolist(),
            "misplaced": float((shares - policy).abs().sum() / 2),
            "gradient_error": float((_estimate(logits, arms, pay) - true).norm() / true.norm()),
        }
    return {
        "logits": logits.tolist(),
        "policy": policy.tolist(),
        "samplers": samplers,
        "double_softmax_odds": float((twice := policy.softmax(-1)).max() / twice.min()),
        "with_a_negative_logit": lab.outcome(lambda: torch.multinomial(logits - logits.mean(), 1, generator=dice)),
    }


def _figures(m: Measurements) -> list[Figure]:
    rows = [(name, f"{s['misplaced']:.1%}", f"{s['gradient_error']:.0%}") for name, s in m["samplers"].items()]
    arms = range(1, _ARMS + 1)
    return [
        Plot(
            "Share of the draws",
            "arm, from the likeliest",
            [Series(name, arms, sampler["shares"]) for name, sampler in m["samplers"].items()],
        ),
        Table(
            "Against the policy that the loss scores",
            ("the sampler is given", "draws misplaced", "error of the gradient"),
            [*rows, ("raw logits, some negative", m["with_a_negative_logit"], None)],
        ),
    ]


EXPERIMENTS = [
    Experiment(
        "sampling",
        f"One policy over {_ARMS} arms, with positive logits. Each sampler draws {_GROUPS * _GROUP:,} times, and the "
        "loss turns the draws into a gradient, which is compared with the exact one.",
        _measure,
        _figures,
        {
            "negative-raises": Claim(
                "A negative logit raises an error.", lambda m: m["with_a_negative_logit"] == "raises"
            ),
            "silent": Claim(
                "Positive logits run, and over 15% of the draws are not the policy's; with the softmax, under 2%.",
                lambda m: m["samplers"][_RAW]["misplaced"] > 0.15 > 0.02 > m["samplers"][_RIGHT]["misplaced"],
            ),
            "biased": Claim(
                "The gradient is biased: its error is over three times the sampling noise.",
                lambda m: m["samplers"][_RAW]["gradient_error"] > 3 * m["samplers"][_RIGHT]["gradient_error"],
            ),
            "shift": Claim(
                "Adding 20 to every logit leaves the policy alone, and makes the raw sampler almost uniform.",
                lambda m: all(abs(share - 1 / _ARMS) < 0.02 for share in m["samplers"][_SHIFTED]["shares"]),
            ),
            "double-softmax": Claim(
                "After a second softmax, no arm is e times as likely as another.",
                lambda m: m["double_softmax_odds"] < math.e,
            ),
            "reversed": Claim(
                "`Categorical(log_probs)` runs, and draws the least likely arm most often.",
                lambda m: (shares := m["samplers"][_LOG]["shares"])[-1] == max(shares) and shares[0] == min(shares),
            ),
        },
    )
]
