"""
RL on modular addition. "GRPO" cut down to what is needed on-policy:
no reference model, no ratio, no clip, and the advantage is just (r - mu).
"""

import random
import re

import torch
import torch.nn as nn
import torch.nn.functional as F

# -----------------------------------------------------------------------------
num_steps = 12
examples_per_step = 4
num_samples = 8  # per example
device_batch_size = 4  # rows per forward pass
max_new_tokens = 5
temperature = 1.0
matrix_lr, embedding_lr = 0.05, 0.01
n_embd, n_head, block_size = 32, 2, 16
# -----------------------------------------------------------------------------
random.seed(1337)
torch.manual_seed(1337)

itos = ["<|bos|>", "<|end|>", "00", "11", "22", "33", "0", "1", "2", "3", "+", "="]
stoi = {s: i for i, s in enumerate(itos)}
bos, end = stoi["<|bos|>"], stoi["<|end|>"]
encode = lambda s: [stoi[p] for p in re.findall("|".join(map(re.escape, itos)), s)]
decode = lambda l: "".join(itos[i] for i in l)


def norm(x):
    return F.rms_norm(x, (x.size(-1),))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(len(itos), n_embd)
        self.wpe = nn.Embedding(block_size, n_embd)
        self.h = nn.ModuleDict(
            dict(
                c_attn=nn.Linear(n_embd, 3 * n_embd, bias=False),
                c_proj=nn.Linear(n_embd, n_embd, bias=False),
                c_fc=nn.Linear(n_embd, 2 * n_embd, bias=False),
                c_out=nn.Linear(2 * n_embd, n_embd, bias=False),
            )
        )
        self.lm_head = nn.Linear(n_embd, len(itos), bias=False)

    def forward(self, idx, targets=None, loss_reduction="mean"):
        B, T = idx.size()
        x = self.wte(idx) + self.wpe(torch.arange(T))
        q, k, v = self.h.c_attn(norm(x)).view(B, T, 3, n_head, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.h.c_proj(y.transpose(1, 2).reshape(B, T, -1))
        x = x + self.h.c_out(F.relu(self.h.c_fc(norm(x))).square())
        logits = 15 * torch.tanh(self.lm_head(norm(x)) / 15)  # softcap
        if targets is None:
            return logits
        return F.cross_entropy(logits.view(B * T, -1), targets.reshape(-1), ignore_index=-1, reduction=loss_reduction)


@torch.inference_mode()
def generate(model, tokens, n, seed, temperature=1.0):
    """Stream one column of n tokens at a time, for as long as the caller asks."""
    rng = torch.Generator().manual_seed(seed)
    ids = torch.tensor([tokens] * n)
    for _ in range(max_new_tokens):
        logits = model.forward(ids)[:, -1, :] / temperature
        next_ids = torch.multinomial(F.softmax(logits, dim=-1), num_samples=1, generator=rng)
        ids = torch.cat((ids, next_ids), dim=1)
        yield next_ids[:, 0].tolist()


def generate_batch(model, tokens, n, **kwargs):
    results = [tokens.copy() for _ in range(n)]
    masks = [[0] * len(tokens) for _ in range(n)]
    completed = [False] * n
    for column in generate(model, tokens, n, **kwargs):
        for i, token in enumerate(column):
            if completed[i]:
                continue
            results[i].append(token)
            masks[i].append(1)
            completed[i] = token == end
        if all(completed):
            break
    return results, masks


def get_example():
    a, b = random.randrange(4), random.randrange(4)
    return encode(f"<|bos|>{a}+{b}="), str((a + b) % 4)


def is_correct(text, answer):
    digits = re.findall(r"\d", text)
    return int(bool(digits) and digits[-1] == answer)


def get_batch():
    while True:
        tokens, answer = get_example()
        seqs, masks = generate_batch(model, tokens, num_samples, seed=random.getrandbits(31), temperature=temperature)
        rewards = [is_correct(decode(seq[len(tokens) :]), answer) for seq in seqs]
        width = max(len(seq) for seq in seqs)
        ids = torch.tensor([seq + [end] * (width - len(seq)) for seq in seqs])
        mask_ids = torch.tensor([mask + [0] * (width - len(mask)) for mask in masks])
        inputs, targets = ids[:, :-1], ids[:, 1:].clone()
        targets[mask_ids[:, 1:] == 0] = -1
        rewards = torch.tensor(rewards, dtype=torch.float)
        advantages = rewards - rewards.mean()
        yield inputs, targets, rewards, advantages


model = GPT()
embedding_params = [model.wte.weight, model.wpe.weight, model.lm_head.weight]
adamw = torch.optim.AdamW(embedding_params, lr=embedding_lr, betas=(0.8, 0.95), weight_decay=0.0)
sgd = torch.optim.SGD(model.h.parameters(), lr=matrix_lr, momentum=0.9, nesterov=True)
optimizers = [adamw, sgd]
for opt in optimizers:
    for group in opt.param_groups:
        group["initial_lr"] = group["lr"]

batch_iterator = get_batch()
for step in range(num_steps):
    lrm = 1.0 - step / num_steps
    for opt in optimizers:
        for group in opt.param_groups:
            group["lr"] = group["initial_lr"] * lrm
    rewards_list = []
    for example_step in range(examples_per_step):
        inputs_all, targets_all, rewards_all, advantages_all = next(batch_iterator)
        rewards_list.append(rewards_all.mean().item())
        for b0 in range(0, num_samples, device_batch_size):
            b1 = b0 + device_batch_size
            inputs, targets, advantages = inputs_all[b0:b1], targets_all[b0:b1], advantages_all[b0:b1]
            logp = -model(inputs, targets, loss_reduction="none").view_as(inputs)  # (B, T)
            pg_obj = (logp * advantages.unsqueeze(-1)).sum()
            loss = -pg_obj / (examples_per_step * num_samples * max_new_tokens)
            loss.backward()
    for opt in optimizers:
        opt.step()
    model.zero_grad(set_to_none=True)
    print(f"step {step:02d}/{num_steps} | lrm {lrm:.2f} | reward {sum(rewards_list) / len(rewards_list):.3f}")
