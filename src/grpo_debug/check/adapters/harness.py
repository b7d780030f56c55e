"""Two tiny, correct training runs with a hole for one function: its loss, or its advantages.

They are recorded and judged as any script is. They draw from a generator of their own, and update by hand.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from grpo_debug.check.adapters.batches import LossBatch, RewardBatch
from grpo_debug.check.adapters.subject import Subject, UnusableError
from grpo_debug.check.capture import kinds
from grpo_debug.check.capture.recorder import Recorder
from grpo_debug.check.measure.replay import as_array

ROLLOUTS = 3
PROMPTS, GROUP, WIDTH = 3, 4, 9  # no two sizes are equal, so that a wrong broadcast cannot pass by luck
REWARDS = np.random.default_rng(0).uniform(0, 1, (PROMPTS, 8)) * [[1.0], [0.4], [2.0]] + [[0.0], [0.5], [0.2]]
_STOP, _STOP_LOGIT = 1, -1.2  # it ends about one completion in four at each token
_FAINT = 1e-3  # rewards this small let an epsilon show
_ROUNDED_TIES = ((0.1, 0.3, 0.7), (0.9, 1.1, 0.7))  # whose float32 mean may not be exact
_STRIDE = 0.1  # of the logit that a step moves most


def _logp(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


class _Policy(nn.Module):
    """Two logits at each position, from the sum of the embeddings so far. The prompts are the ids from 2 on."""

    def __init__(self) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.from_numpy(np.random.default_rng(0).normal(0, 0.1, (2 + PROMPTS, 2))).float())

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.rows).cumsum(1).tanh() + torch.tensor([0.0, _STOP_LOGIT])

    def logp(self, ids: Tensor) -> Tensor:
        return _logp(self(ids[:, :-1]), ids[:, 1:])

    @torch.no_grad()
    def sample(self, group: int, width: int, stops: bool, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        ids = torch.arange(2, 2 + PROMPTS).repeat_interleave(group)[:, None]
        alive = [torch.ones_like(ids, dtype=torch.bool)]
        for _ in range(width):
            token = torch.multinomial(self(ids)[:, -1].softmax(-1), 1, generator=generator).masked_fill(~alive[-1], 0)
            alive.append(alive[-1] & (token != _STOP) if stops else alive[-1])
            ids = torch.cat([ids, token], 1)
        return ids, torch.cat(alive[:-1], 1).float()

    def learn(self, loss: Tensor) -> None:
        (loss + 0 * self.rows.sum()).backward()  # so that a loss with no gradient is seen too
        with torch.no_grad():
            assert self.rows.grad is not None
            self.rows.sub_(_STRIDE * (self.rows.grad / self.rows.grad.abs().max()).nan_to_num(0.0, 0.0, 0.0))
        self.zero_grad()


def loss_of(
    subject: Subject,
    logp: Tensor,
    old: Tensor,
    reference: Tensor,
    advantages: Tensor,
    mask: Tensor,
    scored: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """A function that returns a loss for each token leaves the mask and the mean to us."""

    def given_mask() -> Tensor:
        subject.takes_mask = True
        return mask

    loss = subject(LossBatch(logp, old, reference, advantages, given_mask, scored))
    if not isinstance(loss, Tensor):
        raise UnusableError(f"it returned a {type(loss).__name__}. Let the adapter return the loss as a tensor.")
    subject.is_per_token = loss.ndim > 1 and loss.numel() >= logp.numel()
    return (loss * mask).sum() / mask.sum() if subject.is_per_token else loss.sum()


def train_with_loss(subject: Subject, width: int) -> None:
    policy, reference, generator = _Policy(), _Policy().requires_grad_(False), torch.Generator().manual_seed(0)
    for _ in range(ROLLOUTS):
        ids, mask = policy.sample(GROUP, width, subject.takes_mask or subject.is_per_token, generator)
        rewards = (ids[:, 1:] * torch.arange(1, width + 1)).sum(1).view(PROMPTS, GROUP) + torch.tensor(
            REWARDS[:, :GROUP]
        ).float()
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        with torch.no_grad():
            old, anchor = policy.logp(ids), reference.logp(ids)
        logits, tokens = policy(ids[:, :-1]), ids[:, 1:]
        policy.learn(loss_of(subject, _logp(logits, tokens), old, anchor, advantages.flatten(), mask, (logits, tokens)))


def advantages_of(subject: Subject, rewards: Tensor) -> Tensor:
    """[P, G] in and out."""
    result = subject(RewardBatch(rewards.float().clone()))
    try:
        found = as_array([as_array(part) for part in result] if isinstance(result, list) else result)
    except (TypeError, ValueError):
        found = np.zeros(0)
    if found.ndim == 2 and len(found) == rewards.numel():  # one for each token
        found = found[:, -1]
    if found.size != rewards.numel():
        raise UnusableError(
            f"it did not return one advantage for each of the {rewards.numel()} rewards. Mend the adapter."
        )
    return torch.tensor(found, dtype=rewards.dtype).view(rewards.shape)


def train_with_advantages(subject: Subject, recorder: Recorder) -> None:
    policy, generator = _Policy(), torch.Generator().manual_seed(0)
    tables = [(torch.tensor(REWARDS * scale).float(), scale / 100) for scale in (1.0, 1.0, _FAINT)]
    with recorder.pause():
        tied = [torch.tensor(row)[:, None].expand(REWARDS.shape) for row in _ROUNDED_TIES]
        tables += [(table, 0.0) for table in tied if _survives(subject, table)]
    for table, for_token in tables:
        ids, _ = policy.sample(REWARDS.shape[1], 1, False, generator)
        rewards = table + for_token * ids[:, 1].view(REWARDS.shape)
        # The function may compute in any way at all, so it goes on the tape whole.
        with recorder.pause():
            op = recorder.tracker.begin(kinds.OPAQUE, lambda rewards: advantages_of(subject, rewards), (rewards,), {})
            advantages = advantages_of(subject, rewards)
            recorder.tracker.finish(op, advantages)
        policy.learn(-(advantages.view(-1, 1) * policy.logp(ids)).mean())


def _survives(subject: Subject, rewards: Tensor) -> bool:
    """If not, the replay of a tie will say so, and the run is spared the NaN."""
    try:
        return bool(advantages_of(subject, rewards).isfinite().all())
    except (ArithmeticError, UnusableError):
        return False
