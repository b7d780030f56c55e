# GRPO on a char-level GRU. Task: "abc=" -> "cba."
# B = prompts, G = samples per prompt, T = completion length
import copy
import itertools
import random

import torch
import torch.nn as nn
from torch.distributions import Categorical

random.seed(1)
torch.manual_seed(1)

chars = "abcde=."
stoi = {c: i for i, c in enumerate(chars)}
STOP = stoi["."]
WORDS = ["".join(w) for w in itertools.product("abcde", repeat=3)]

B, G, MAX_LEN = 4, 8, 6
STEPS, INNER_EPOCHS = 20, 3
TEMP, EPS, BETA = 0.8, 0.2, 0.04


class CharLM(nn.Module):
    def __init__(self, vocab, d=48):
        super().__init__()
        self.emb = nn.Embedding(vocab, d)
        self.rnn = nn.GRU(d, d, batch_first=True)
        self.head = nn.Linear(d, vocab)

    def forward(self, x, h=None):
        b, g, t = x.shape
        out, h = self.rnn(self.emb(x).flatten(0, 1), h)
        return self.head(out).view(b, g, t, -1), h


@torch.no_grad()
def sample(model, prompts):
    done = torch.zeros(prompts.shape[:2], dtype=torch.bool)
    toks, live = [], []
    logits, h = model(prompts)
    for _ in range(MAX_LEN):
        last = logits[:, :, -1] / TEMP
        tok = Categorical(logits=last).sample()
        tok = tok.masked_fill(done, STOP)  # finished rows just repeat the stop char
        toks.append(tok)
        live.append(~done)
        done = done | (tok == STOP)
        if done.all():
            break
        logits, h = model(tok.unsqueeze(-1), h)
    return torch.stack(toks, -1), torch.stack(live, -1).float()  # both [B, G, T]


def char_dist(model, prompts, comp):
    seq = torch.cat([prompts, comp], dim=-1)
    logits, _ = model(seq[..., :-1])
    logits = logits[:, :, prompts.size(-1) - 1 :]  # [B, G, T, V]
    return Categorical(logits=logits / TEMP)


def reward_fn(word, ids):
    text = "".join(chars[i] for i in ids).split(".")[0]
    hits = sum(a == b for a, b in zip(text, word[::-1]))
    return hits - 0.25 * abs(len(text) - len(word))


def get_advantages(r):  # r: [B, G]
    mu = r.mean(dim=1, keepdim=True)
    sigma = r.std(dim=1, keepdim=True)
    return (r - mu) / (sigma + 1e-5)


def grpo_loss(logp, old_logp, ref_logp, adv, mask):
    adv = adv.unsqueeze(-1)
    ratio = (logp - old_logp).exp()
    surr1 = ratio * adv
    surr2 = ratio.clamp(1 - EPS, 1 + EPS) * adv
    pg = torch.min(surr1, surr2)
    d = ref_logp - logp
    kl = d.exp() - d - 1
    obj = ((pg - BETA * kl) * mask).sum(-1) / mask.sum(-1).clamp(min=1)
    return -obj.mean()


policy = CharLM(len(chars))
old_policy = copy.deepcopy(policy)
ref = copy.deepcopy(policy)
opt = torch.optim.Adam(policy.parameters(), lr=5e-3)

for step in range(STEPS):
    old_policy.load_state_dict(policy.state_dict())

    words = random.sample(WORDS, B)
    prompts = torch.tensor([[stoi[c] for c in w + "="] for w in words])
    prompts = prompts.unsqueeze(1).expand(B, G, -1)
    comp, mask = sample(old_policy, prompts)

    rewards = torch.tensor([[reward_fn(w, ids) for ids in group] for w, group in zip(words, comp.tolist())])
    adv = get_advantages(rewards)

    with torch.no_grad():
        old_logp = char_dist(old_policy, prompts, comp).log_prob(comp)
        ref_logp = char_dist(ref, prompts, comp).log_prob(comp)

    for _ in range(INNER_EPOCHS):
        dist = char_dist(policy, prompts, comp)
        logp = dist.log_prob(comp)
        loss = grpo_loss(logp, old_logp, ref_logp, adv, mask)
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        opt.step()

    print(f"step {step:2d}  reward {rewards.mean():.3f}  loss {loss.item():.4f}")
