"""GRPO on a tiny transformer: translate a prompt's last letter, write it once for each letter, and stop.

Intended algorithm
- Draw a group of completions for each prompt from the policy, at TEMPERATURE.
- Standardise the rewards within each group to get the advantages.
- Minimise the clipped surrogate plus a KL penalty to the frozen starting policy, with the gradient's norm clipped.
  Both are per token, and averaged over all the tokens drawn, the stop token among them.
- Strictly on-policy: each rollout gets exactly one optimizer step.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SEED = 0
ROLLOUTS = 60
PROMPTS = 16
GROUP = 8
MICRO_BATCHES = 2
TEMPERATURE = 0.8
CLIP = 0.2
KL_COEF = 0.04
LEARNING_RATE = 5e-3
MAX_GRAD_NORM = 1.0

LETTERS, STOP, PAD = 3, 3, 3  # the stop token doubles as padding
TRANSLATION = [2, 0, 1]
PROMPT_LENGTH, MAX_NEW_TOKENS = 3, 4
WIDTH, HEADS, LOGIT_CAP = 32, 2, 8.0


def make_prompts() -> Tensor:
    """One to three letters each, padded on the left."""
    letters = torch.randint(LETTERS, (PROMPTS, PROMPT_LENGTH))
    padding = torch.arange(PROMPT_LENGTH) < torch.randint(PROMPT_LENGTH, (PROMPTS, 1))
    return letters.masked_fill(padding, PAD)


def reward(prompt: list[int], completion: list[int]) -> float:
    """Three quarters for the right tokens, and a quarter for the right length."""
    target = [TRANSLATION[prompt[-1]]] * sum(token != PAD for token in prompt) + [STOP]
    answer = completion[: completion.index(STOP) + 1] if STOP in completion else completion
    right = sum(answer[i] == target[i] for i in range(min(len(answer), len(target))))
    return 0.75 * right / len(target) + 0.25 * 0.5 ** abs(len(answer) - len(target))


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.token = nn.Embedding(LETTERS + 1, WIDTH)
        self.position = nn.Embedding(PROMPT_LENGTH + MAX_NEW_TOKENS, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(2 * WIDTH, LETTERS + 1)

    def forward(self, ids: Tensor, prompt_mask: Tensor | None = None) -> Tensor:
        length = ids.shape[1]
        real = torch.ones_like(ids, dtype=torch.bool)
        if prompt_mask is not None:
            real[:, :PROMPT_LENGTH] = prompt_mask
        positions = (real.cumsum(dim=1) - 1).clamp(min=0)
        itself = torch.eye(length, dtype=torch.bool)
        visible = (real[:, None, None, :] | itself).tril()

        x = self.token(ids) + self.position(positions)
        q, k, v = self.qkv(x).view(len(ids), length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2)
        return LOGIT_CAP * self.head(self.mlp(x)).sigmoid()  # capped, so that no token is ever ruled out


@torch.no_grad()
def sample(model: Policy, prompts: Tensor) -> Tensor:
    ids = prompts
    finished = torch.zeros(len(prompts), 1, dtype=torch.bool)
    for _ in range(MAX_NEW_TOKENS):
        logits = model(ids, prompts != PAD)[:, -1] / TEMPERATURE
        token = torch.multinomial(logits.softmax(dim=-1), 1)
        ids = torch.cat([ids, token.masked_fill(finished, PAD)], dim=1)
        finished = finished | (token == STOP)
    return ids[:, PROMPT_LENGTH:]


def completion_mask(completions: Tensor) -> Tensor:
    stops = (completions == STOP).long()
    return (stops.cumsum(dim=1) - stops == 0).float()


def log_probs(model: Policy, prompts: Tensor, completions: Tensor) -> Tensor:
    ids = torch.cat([prompts, completions], dim=1)
    output = model(ids, prompts != PAD)
    scores = output[:, PROMPT_LENGTH - 1 : -1] / TEMPERATURE
    table = scores.log_softmax(dim=-1)
    return table.gather(-1, completions.unsqueeze(-1)).squeeze(-1)


def group_advantages(rewards: Tensor) -> Tensor:
    groups = rewards.view(PROMPTS, GROUP)
    centred = groups - groups.mean(dim=1, keepdim=True)
    spread = groups.std(dim=1, keepdim=True)
    advantages = centred / (spread + 1e-4)
    return advantages.view(-1)


@torch.no_grad()
def collect(policy: Policy, reference: Policy) -> dict[str, Tensor]:
    prompts = make_prompts().repeat_interleave(GROUP, dim=0)
    completions = sample(policy, prompts)
    rewards = torch.tensor(list(map(reward, prompts.tolist(), completions.tolist())))
    return {
        "prompts": prompts,
        "completions": completions,
        "mask": completion_mask(completions),
        "rewards": rewards,
        "advantages": group_advantages(rewards),
        "old_logp": log_probs(policy, prompts, completions),
        "ref_logp": log_probs(reference, prompts, completions),
    }


def grpo_loss(policy: Policy, batch: dict[str, Tensor], count: int) -> Tensor:
    logp = log_probs(policy, batch["prompts"], batch["completions"])
    advantages = batch["advantages"].unsqueeze(-1)

    ratio = torch.exp(logp - batch["old_logp"])
    clipped = ratio.clamp(1 - CLIP, 1 + CLIP)
    surrogate = torch.min(ratio * advantages, clipped * advantages)

    gap = batch["ref_logp"] - logp
    kl = gap.exp() - gap - 1

    losses = -surrogate + KL_COEF * kl
    return (losses * batch["mask"]).sum() / count


def apply_gradients(policy: Policy, optimizer: torch.optim.Optimizer) -> None:
    nn.utils.clip_grad_norm_(policy.parameters(), MAX_GRAD_NORM)
    if all(p.grad is None or p.grad.isfinite().all() for p in policy.parameters()):
        optimizer.step()
    optimizer.zero_grad()


def update(policy: Policy, optimizer: torch.optim.Optimizer, rollout: dict[str, Tensor]) -> None:
    count = int(rollout["mask"].sum())
    for rows in rollout["mask"].sum(dim=1).argsort().chunk(MICRO_BATCHES):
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
