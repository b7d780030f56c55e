"""A from-scratch decoder learns to sort digits. Rollouts go into a replay buffer that a DataLoader serves."""

from __future__ import annotations

import math
import random
from copy import deepcopy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

PAD_ID, EOS_ID, SEP_ID = 0, 1, 2
DIGIT_IDS = range(3, 9)
VOCAB_SIZE, BLOCK_SIZE = 9, 12
MAX_ANSWER = 5


class SelfAttention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.proj = nn.Linear(dim, dim)

    def forward(self, x: Tensor, start: int, cache: Tensor | None) -> Tensor:
        b, t, c = x.shape
        q, k, v = self.qkv(x).view(b, t, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        if cache is not None:
            cache[0, :, :, start : start + t] = k
            cache[1, :, :, start : start + t] = v
            k, v = cache[:, :, :, : start + t]
        visible = torch.ones(t, k.size(2), dtype=torch.bool).tril(start)
        att = (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).masked_fill(~visible, -math.inf)
        att = att.softmax(-1)
        return self.proj((att @ v).transpose(1, 2).reshape(b, t, c))


class Decoder(nn.Module):
    def __init__(self, dim: int = 32, heads: int = 4) -> None:
        super().__init__()
        self.dim, self.heads = dim, heads
        self.wte = nn.Embedding(VOCAB_SIZE, dim)
        self.wpe = nn.Embedding(BLOCK_SIZE, dim)
        self.ln1, self.ln2 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.attn = SelfAttention(dim, heads)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))
        self.lm_head = nn.Linear(dim, VOCAB_SIZE, bias=False)

    def new_cache(self, rows: int) -> Tensor:
        return torch.zeros(2, rows, self.heads, BLOCK_SIZE, self.dim // self.heads)

    def forward(self, idx: Tensor, start: int = 0, cache: Tensor | None = None) -> Tensor:
        x = self.wte(idx) + self.wpe(torch.arange(start, start + idx.size(1)))
        x = x + self.attn(self.ln1(x), start, cache)
        x = x + self.mlp(self.ln2(x))
        return self.lm_head(x)


@dataclass
class Experience:
    tokens: Tensor
    action_mask: Tensor  # this and the log-probs are aligned with tokens[1:]
    old_log_probs: Tensor
    ref_log_probs: Tensor
    advantage: Tensor


def collate(items: list[Experience]) -> Experience:
    def padded(name: str) -> Tensor:
        return pad_sequence([getattr(item, name) for item in items], batch_first=True)

    return Experience(
        tokens=padded("tokens"),
        action_mask=padded("action_mask"),
        old_log_probs=padded("old_log_probs"),
        ref_log_probs=padded("ref_log_probs"),
        advantage=torch.stack([item.advantage for item in items]),
    )


class GRPOLoss(nn.Module):
    def __init__(self, clip_eps: float, kl_weight: float) -> None:
        super().__init__()
        self.clip_eps, self.kl_weight = clip_eps, kl_weight

    def forward(self, log_probs: Tensor, batch: Experience) -> Tensor:
        mask = batch.action_mask
        ratio = (log_probs - batch.old_log_probs).exp()
        surr1 = ratio * batch.advantage
        surr2 = ratio.clamp(1 - self.clip_eps, 1 + self.clip_eps) * batch.advantage
        log_q = batch.ref_log_probs - log_probs
        kl = log_q.exp() - log_q - 1
        losses = -torch.min(surr1, surr2) + self.kl_weight * kl
        return ((losses * mask).sum(-1) / mask.sum(-1)).mean()


def sequence_log_probs(model: Decoder, tokens: Tensor) -> Tensor:
    log_p = model(tokens)[:, :-1].log_softmax(-1)
    nll = F.nll_loss(log_p.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    return -nll.view(len(tokens), -1)


@torch.no_grad()
def generate(model: Decoder, prompts: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Right-padded decoding: a row that is still inside its prompt keeps the prompt's token."""
    starts = torch.tensor([len(p) for p in prompts])
    ends = starts + MAX_ANSWER
    tokens = torch.full((len(prompts), int(ends.max())), PAD_ID)
    for row, prompt in enumerate(prompts):
        tokens[row, : len(prompt)] = torch.tensor(prompt)

    cache, prev = model.new_cache(len(prompts)), 0
    for cur in range(int(starts.min()), tokens.size(1)):
        logits = model(tokens[:, prev:cur], prev, cache)[:, -1]
        probs = logits.softmax(-1)
        drawn = torch.multinomial(probs, num_samples=1)[:, 0]
        writing = (starts <= cur) & (cur < ends)
        tokens[writing, cur] = drawn[writing]
        ends[writing & (drawn == EOS_ID)] = cur + 1
        prev = cur
    return tokens, ends


def sorting_reward(prompt: list[int], answer: list[int]) -> float:
    target = sorted(prompt[:-1]) + [EOS_ID]
    in_place = sum(a == b for a, b in zip(answer, target))
    shared = len(set(answer) & set(target))
    return (in_place + 0.5 * shared) / max(len(target), len(answer))


@torch.no_grad()
def make_experience(model: Decoder, ref_model: Decoder, questions: list[list[int]], n: int):
    prompts = [q for q in questions for _ in range(n)]
    tokens, ends = generate(model, prompts)
    old_log_probs = sequence_log_probs(model, tokens)
    ref_log_probs = sequence_log_probs(ref_model, tokens)

    scores = [sorting_reward(p, row[len(p) : end].tolist()) for p, row, end in zip(prompts, tokens, ends)]
    rewards = torch.tensor(scores).unflatten(0, (-1, n))
    std, mean = torch.std_mean(rewards, dim=1, keepdim=True)
    advantages = ((rewards - mean) / std.clamp_min(1e-3)).reshape(-1, 1)

    items = []
    for i, (prompt, end) in enumerate(zip(prompts, ends.tolist())):
        action_mask = torch.zeros(end - 1)
        action_mask[len(prompt) - 1 :] = 1
        items.append(
            Experience(
                tokens[i, :end], action_mask, old_log_probs[i, : end - 1], ref_log_probs[i, : end - 1], advantages[i]
            )
        )
    return items, rewards.mean().item()


def train(steps: int = 14, questions_per_step: int = 6, group_size: int = 8, epochs: int = 2) -> list[float]:
    model = Decoder()
    ref_model = deepcopy(model).eval()
    criterion = GRPOLoss(clip_eps=0.2, kl_weight=0.02)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    buffer: list[Experience] = []
    history = []

    for step in range(steps):
        questions = [random.sample(DIGIT_IDS, 2 + i % 3) + [SEP_ID] for i in range(questions_per_step)]
        buffer.clear()
        model.eval()
        items, mean_reward = make_experience(model, ref_model, questions, group_size)
        buffer.extend(items)

        loader = DataLoader(buffer, batch_size=16, shuffle=True, collate_fn=collate)
        for _ in range(epochs):
            for batch in loader:
                log_probs = sequence_log_probs(model, batch.tokens)
                loss = criterion(log_probs, batch)
                optimizer.zero_grad(set_to_none=True)
                loss.backward()
                optimizer.step()

        history.append(mean_reward)
        print(f"step={step} reward={mean_reward:.3f} loss={loss.item():.4f}")
    return history


if __name__ == "__main__":
    random.seed(11)
    torch.manual_seed(11)
    history = train()
    print(f"mean reward: first {history[0]:.3f}, last {history[-1]:.3f}")
