"""The bench: the real trainer on its built-in tasks, and the real loss on single tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from grpo_debug import core
from grpo_debug.learn.experiments.losses import PolicyLoss
from grpo_debug.train import config, session
from grpo_debug.train import seeds as train_seeds
from grpo_debug.train.loop import Trainer
from grpo_debug.train.policies.base import Batch
from grpo_debug.train.ranks import Ranks

PLAIN = replace(core.GRPO, kl_coef=0.0)
NO_CLIP: dict[str, Any] = {"clip_low": 1.0, "clip_high": 1e9}
_ARMS = 8


def dice(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(train_seeds.stream("experiment", seed).getrandbits(32))


def seeds(seed: int, count: int = 4) -> range:
    """For a comparison of learning. No two values of `seed` share one."""
    return range(seed * 10, seed * 10 + count)


def trainer(seed: int, task: str = "bandit", loss: PolicyLoss = core.policy_loss, **settings: Any) -> Trainer:
    """With no KL term unless one is asked for, so that what is compared is all that differs."""
    made = config.make({"task": task, "seed": seed, "kl_coef": 0.0, **settings})
    return Trainer(session.load_task(made, Ranks()), made, Ranks(), loss)


def rewards(seed: int, steps: int = 25, loss: PolicyLoss = core.policy_loss, **settings: Any) -> list[list[float]]:
    """A curve for each of several seeds."""
    runs = (trainer(each, loss=loss, **settings) for each in seeds(seed))
    return [[run.step()[0]["reward"] for _ in range(steps)] for run in runs]


@torch.no_grad()
def bandit_policy(run: Trainer) -> Tensor:
    """The log-probability of every arm in every context, so that a KL can be summed and not estimated."""
    prompts = [prompt.ids for prompt in run.task.prompts]
    rows = list(range(len(prompts) * _ARMS))
    batch = Batch(prompts, [row // _ARMS for row in rows], torch.tensor(rows)[:, None] % _ARMS, [1] * len(rows), rows)
    return run.policy.score(batch, run.config.temperature).logp.view(-1, _ARMS).double().log_softmax(-1)


def kl(first: Tensor, second: Tensor) -> float:
    """KL(first ‖ second) of two tables of log-probs, averaged over the rows."""
    return float((first.exp() * (first - second)).sum(-1).mean())


def cosine(first: Tensor, second: Tensor) -> float:
    return float(torch.cosine_similarity(first.flatten(), second.flatten(), dim=0, eps=1e-30))


def pull(
    ratios: Sequence[float],
    advantage: float,
    loss: PolicyLoss = core.policy_loss,
    algorithm: core.Algorithm = PLAIN,
    to_reference: float = 0.0,
) -> list[float]:
    """-∂loss/∂log π of a lone token at each ratio: above 0, its probability is pushed up.

    `to_reference` is log π_ref - log π.
    """
    old = torch.full((len(ratios), 1), -2.0, dtype=torch.float64)
    logp = (old + torch.tensor(ratios, dtype=torch.float64)[:, None].log()).requires_grad_()
    given = torch.full_like(old, advantage), torch.ones_like(old), algorithm
    loss(logp, old, *given, ref_logp=logp.detach() + to_reference, totals=core.Totals(1, 1, 1)).value.backward()
    assert logp.grad is not None
    return [0.0 - slope for slope in logp.grad[:, 0].tolist()]


@dataclass(frozen=True)
class Update:
    """The tokens of one update, as its loss saw them."""

    log_ratio: Tensor
    advantage: Tensor
    clipped: Tensor
    policy: Tensor  # the whole table, at that moment


def updates(seed: int, **settings: Any) -> list[Update]:
    """Every update on the bandit's first rollout."""
    seen = []

    def watched(logp: Tensor, old: Tensor, advantages: Tensor, *rest: Any, **named: Any) -> core.Loss:
        loss = core.policy_loss(logp, old, advantages, *rest, **named)
        seen.append(Update((logp.detach() - old)[:, 0], advantages[:, 0], loss.clipped[:, 0], bandit_policy(run)))
        return loss

    run = trainer(seed, loss=watched, **settings)
    run.step()
    return seen


def gradient(
    run: Trainer, batch: Batch, advantages: Tensor, loss: PolicyLoss = core.policy_loss, how: core.Algorithm = PLAIN
) -> Tensor:
    """Of an on-policy loss by the policy's weights, end to end."""
    logp = run.policy.score(batch, run.config.temperature).logp
    value = loss(logp, logp.detach(), advantages, batch.mask, how, totals=None).value
    weights = [weight for name, weight in run.parameters.items() if not name.startswith("critic")]
    return torch.cat([part.flatten() for part in torch.autograd.grad(value, weights)])


def outcome(action: Callable[[], object]) -> str:
    try:
        action()
    except (RuntimeError, ValueError):
        return "raises"
    return "runs"


@contextmanager
def one_thread() -> Iterator[None]:
    """More threads only slow tensors this small, and would make the rounding depend on the machine's cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
