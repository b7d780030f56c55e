"""GRPO on a toy task: given two digits, write the larger one twice.

Strictly on-policy: each rollout is used for exactly one optimizer step.
"""

import copy

import torch
from torch import nn

DIGITS, ANSWER_LENGTH = 6, 2
ROLLOUTS, PROMPTS, GROUP, MICRO_BATCHES = 60, 8, 8, 2
CLIP, KL_COEF = 0.2, 0.02


class Policy(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Embedding(DIGITS, width)
        self.rnn = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, DIGITS)

    def forward(self, ids):
        hidden, _ = self.rnn(self.embed(ids))
        return 5 * self.head(hidden).sigmoid()  # capped, so that no token is ever ruled out


@torch.no_grad()
def sample(policy, ids):
    for _ in range(ANSWER_LENGTH):
        logits = policy(ids)[:, -1]
        token = torch.multinomial(logits, num_samples=1)
        ids = torch.cat([ids, token], dim=1)
    return ids


def log_probs(policy, ids):
    logits = policy(ids[:, :-1])[:, -ANSWER_LENGTH:]
    return logits.log_softmax(dim=-1).gather(-1, ids[:, -ANSWER_LENGTH:, None]).squeeze(-1)


def reward(ids):
    larger = ids[:, :2].amax(dim=1, keepdim=True)
    return (ids[:, 2:] == larger).float().mean(dim=1)


def group_advantages(rewards):
    groups = rewards.view(PROMPTS, GROUP)
    centred = groups - groups.mean(dim=1, keepdim=True)
    return (centred / groups.std(dim=1, keepdim=True)).view(-1, 1)


def grpo_loss(logp, old_logp, ref_logp, advantages):
    ratio = torch.exp(logp - old_logp)
    surrogate = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
    gap = ref_logp - logp
    return (KL_COEF * (gap.exp() - gap - 1) - surrogate).mean()


def step(policy, optimizer):
    if nn.utils.clip_grad_norm_(policy.parameters(), 1.0).isfinite():
        optimizer.step()
    optimizer.zero_grad()


def main():
    torch.manual_seed(0)
    policy = Policy()
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)

    for rollout in range(ROLLOUTS):
        prompts = torch.randint(DIGITS, (PROMPTS, 2)).repeat_interleave(GROUP, dim=0)
        ids = sample(policy, prompts)
        rewards = reward(ids)
        advantages = group_advantages(rewards)
        with torch.no_grad():
            old_logp, ref_logp = log_probs(policy, ids), log_probs(reference, ids)

        for rows in torch.arange(len(ids)).chunk(MICRO_BATCHES):
            loss = grpo_loss(log_probs(policy, ids[rows]), old_logp[rows], ref_logp[rows], advantages[rows])
            (loss / MICRO_BATCHES).backward()
            step(policy, optimizer)

        if rollout % 10 == 0 or rollout == ROLLOUTS - 1:
            print(f"rollout {rollout:2d}  reward {rewards.mean():.2f}")


if __name__ == "__main__":
    main()
