"""GRPO on a contextual bandit: learn which offer to show each kind of visitor.

Intended algorithm
- Draw a group of offers for each visitor from the policy, at TEMPERATURE.
- Standardise the rewards within each group to get the advantages.
- Minimise the clipped surrogate plus a KL penalty to the frozen starting policy, with the gradient's norm clipped.
- Strictly on-policy: each rollout gets exactly one optimizer step.
"""

import copy

import torch
from torch import Tensor, nn

SEED = 0
ROLLOUTS = 60
PROMPTS = 8
GROUP = 8
MICRO_BATCHES = 2
TEMPERATURE = 0.8
CLIP = 0.2
KL_COEF = 0.04
LEARNING_RATE = 5e-3
MAX_GRAD_NORM = 1.0

VISITORS, OFFERS = 6, 12
BEST_OFFER = [3, 10, 0, 7, 5, 8]
WIDTH, LOGIT_CAP = 32, 8.0


def reward(visitors: Tensor, offers: Tensor) -> Tensor:
    """1 for the visitor's best offer, halved for each step away from it."""
    return 0.5 ** (offers - torch.tensor(BEST_OFFER)[visitors]).abs()


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VISITORS, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(WIDTH, OFFERS)

    def forward(self, visitors: Tensor) -> Tensor:
        hidden = self.mlp(self.embed(visitors))
        return LOGIT_CAP * self.head(hidden).sigmoid()  # capped, so that no offer is ever ruled out


@torch.no_grad()
def sample(model: Policy, visitors: Tensor) -> Tensor:
    """[PROMPTS] in, [PROMPTS * GROUP] out."""
    logits = model(visitors) / TEMPERATURE
    offers = torch.multinomial(logits.softmax(dim=-1), GROUP, replacement=True)
    return offers.flatten()


def log_probs(model: Policy, visitors: Tensor, offers: Tensor) -> Tensor:
    scores = model(visitors) / TEMPERATURE
    table = scores.log_softmax(dim=-1)
    return table.gather(-1, offers.unsqueeze(-1)).squeeze(-1)


def group_advantages(rewards: Tensor) -> Tensor:
    groups = rewards.view(PROMPTS, GROUP)
    centred = groups - groups.mean(dim=1, keepdim=True)
    spread = groups.std(dim=1, keepdim=True)
    advantages = centred / (spread + 1e-4)
    return advantages.view(-1)


@torch.no_grad()
def collect(policy: Policy, reference: Policy) -> dict[str, Tensor]:
    visitors = torch.randint(VISITORS, (PROMPTS,))
    offers = sample(policy, visitors)
    visitors = visitors.repeat_interleave(GROUP)
    rewards = reward(visitors, offers)
    return {
        "visitors": visitors,
        "offers": offers,
        "rewards": rewards,
        "advantages": group_advantages(rewards),
        "old_logp": log_probs(policy, visitors, offers),
        "ref_logp": log_probs(reference, visitors, offers),
    }


def grpo_loss(policy: Policy, batch: dict[str, Tensor], count: int) -> Tensor:
    logp = log_probs(policy, batch["visitors"], batch["offers"])
    advantages = batch["advantages"]

    ratio = torch.exp(logp - batch["old_logp"])
    clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
    surrogate = torch.min(ratio * advantages, clipped * advantages)

    gap = batch["ref_logp"] - logp
    kl = gap.exp() - gap - 1

    losses = -surrogate + KL_COEF * kl
    return losses.sum() / count


def apply_gradients(policy: Policy, optimizer: torch.optim.Optimizer) -> None:
    nn.utils.clip_grad_norm_(policy.parameters(), MAX_GRAD_NORM)
    if all(p.grad is None or p.grad.isfinite().all() for p in policy.parameters()):
        optimizer.step()
    optimizer.zero_grad()


def update(policy: Policy, optimizer: torch.optim.Optimizer, rollout: dict[str, Tensor]) -> None:
    count = len(rollout["offers"])
    for rows in torch.arange(PROMPTS * GROUP).chunk(MICRO_BATCHES):
        batch = {name: column[rows] for name, column in rollout.items()}
        grpo_loss(policy, batch, count).backward()
    apply_gradients(policy, optimizer)


def main() -> list[float]:
    torch.manual_seed(SEED)
    policy = Policy().eval()
    reference = copy.deepcopy(policy)
    optimizer = torch.optim.Adam(policy.parameters(), lr=LEARNING_RATE)

    history = []
    for step in range(1, ROLLOUTS + 1):
        rollout = collect(policy, reference)
        update(policy, optimizer, rollout)
        history.append(rollout["rewards"].mean().item())
        if step == 1 or step % 10 == 0:
            print(f"rollout {step:3d}  mean reward {history[-1]:.3f}")
    return history


if __name__ == "__main__":
    main()
