"""LoRA fine-tuning with dynamic sampling and sequence packing.

The task is to continue a run of notes upwards and then rest. Only the adapters train, so the reference policy is the
same network with the adapters switched off. Groups without variance are dropped and replaced. There is no padding
anywhere: finished rows leave the sampling batch, and the training batch is a few long rows with a block mask.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

REST, BAR, VOCAB, DIM = 0, 1, 9, 32
MAX_NOTES, GROUP_SIZE, GROUPS_PER_BATCH, MAX_ATTEMPTS = 5, 6, 4, 12
PACK_BUDGET, N_BATCHES, N_PASSES = 64, 10, 2
CLIP_LOW, CLIP_HIGH, KL_WEIGHT = 0.2, 0.28, 0.05


class LoRALinear(nn.Module):
    def __init__(self, n_in: int, n_out: int, rank: int = 4) -> None:
        super().__init__()
        self.base = nn.Linear(n_in, n_out)
        self.lora_a = nn.Parameter(torch.randn(n_in, rank) / n_in**0.5)
        self.lora_b = nn.Parameter(torch.zeros(rank, n_out))
        self.enabled = True

    def forward(self, x: Tensor) -> Tensor:
        out = self.base(x)
        return out + x @ self.lora_a @ self.lora_b if self.enabled else out


class Composer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.note, self.place = nn.Embedding(VOCAB, DIM), nn.Embedding(PACK_BUDGET, DIM)
        self.qkv, self.mix, self.head = LoRALinear(DIM, 3 * DIM), LoRALinear(DIM, DIM), LoRALinear(DIM, VOCAB)

    def forward(self, ids: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        x = self.note(ids) + self.place(positions)
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = torch.einsum("...id,...jd->...ij", q, k) / DIM**0.5
        x = x + self.mix(scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v)
        return self.head(torch.tanh(x))

    @contextlib.contextmanager
    def adapters_off(self) -> Iterator[None]:
        layers = [m for m in self.modules() if isinstance(m, LoRALinear)]
        for layer in layers:
            layer.enabled = False
        yield
        for layer in layers:
            layer.enabled = True


class Sample(NamedTuple):
    prompt: list[int]
    notes: list[int]
    advantage: float


class Pack(NamedTuple):
    ids: Tensor
    positions: Tensor
    document: Tensor
    trained: Tensor  # indices of the drawn tokens
    advantages: Tensor  # one per drawn token


def causal(n: int) -> Tensor:
    return torch.ones(n, n, dtype=torch.bool).tril()


@torch.no_grad()
def improvise(model: Composer, prompt: list[int]) -> list[list[int]]:
    takes: list[list[int]] = [[] for _ in range(GROUP_SIZE)]
    rows, active = torch.tensor(prompt).expand(GROUP_SIZE, -1), torch.arange(GROUP_SIZE)
    while len(active) and rows.size(1) < len(prompt) + MAX_NOTES:
        next_logits = model(rows, torch.arange(rows.size(1)), causal(rows.size(1)))[:, -1]
        drawn = next_logits.softmax(-1).multinomial(1)
        for slot, token in zip(active.tolist(), drawn.flatten().tolist()):
            takes[slot].append(token)
        going = drawn.flatten() != REST
        rows, active = torch.cat([rows, drawn], 1)[going], active[going]
    return takes


def rate(prompt: list[int], notes: list[int]) -> int:
    rises = sum(b > a for a, b in itertools.pairwise(prompt[-1:] + notes))
    return rises + (notes[-1] == REST)


def collect(model: Composer) -> tuple[list[Sample], float]:
    kept: list[Sample] = []
    ratings = []
    for _ in range(MAX_ATTEMPTS):
        prompt = [BAR, *torch.randint(2, 6, (int(torch.randint(1, 4, ())),)).tolist()]
        takes = improvise(model, prompt)
        rewards = torch.tensor([rate(prompt, take) for take in takes], dtype=torch.float32)
        ratings.append(rewards.mean().item())
        std, mean = torch.std_mean(rewards)
        if std == 0:
            continue
        kept += [Sample(prompt, take, z) for take, z in zip(takes, ((rewards - mean) / std).tolist())]
        if len(kept) == GROUPS_PER_BATCH * GROUP_SIZE:
            break
    return kept, sum(ratings) / len(ratings)


def first_fit(samples: list[Sample]) -> list[list[Sample]]:
    bins: list[list[Sample]] = []
    for sample in sorted(samples, key=lambda s: -len(s.prompt + s.notes)):
        for members in bins:
            if sum(len(s.prompt + s.notes) for s in [*members, sample]) <= PACK_BUDGET:
                members.append(sample)
                break
        else:
            bins.append([sample])
    return bins


def pack(members: list[Sample]) -> Pack:
    ids, positions, document, trained, advantages = [], [], [], [], []
    for number, (prompt, notes, advantage) in enumerate(members):
        first = len(ids) + len(prompt)
        trained += range(first, first + len(notes))
        advantages += [advantage] * len(notes)
        positions += range(len(prompt + notes))
        document += [number] * len(prompt + notes)
        ids += prompt + notes
    return Pack(*map(torch.tensor, (ids, positions, document, trained, advantages)))


def score(model: Composer, row: Pack) -> Tensor:
    visible = causal(len(row.ids)) & (row.document[:, None] == row.document[None, :])
    logits = model(row.ids[None], row.positions[None], visible)[0, row.trained - 1]
    return logits.log_softmax(-1).take_along_dim(row.ids[row.trained, None], dim=-1).flatten()


def optimise(model: Composer, optimiser: torch.optim.Optimizer, rows: list[Pack]) -> None:
    with torch.no_grad():
        behaviour = [score(model, row) for row in rows]
        with model.adapters_off():
            anchors = [score(model, row) for row in rows]
    n_tokens = sum(len(row.trained) for row in rows)
    for _ in range(N_PASSES):
        for row, old, anchor in zip(rows, behaviour, anchors):
            new = score(model, row)
            weight = (new - old).exp()
            gain = torch.minimum(weight * row.advantages, weight.clip(1 - CLIP_LOW, 1 + CLIP_HIGH) * row.advantages)
            drift = (anchor - new).exp() - (anchor - new) - 1
            ((KL_WEIGHT * drift - gain).sum() / n_tokens).backward()
        optimiser.step()
        optimiser.zero_grad()


def main() -> None:
    torch.manual_seed(5)
    model = Composer()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora_" in name)
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-2)
    for batch in range(N_BATCHES):
        samples, rating = collect(model)
        if samples:
            optimise(model, optimiser, [pack(members) for members in first_fit(samples)])
        print(f"[{batch + 1}/{N_BATCHES}] kept {len(samples)} samples, mean rating {rating:.2f}")


if __name__ == "__main__":
    main()
