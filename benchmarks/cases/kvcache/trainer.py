# Single-file GRPO with the DAPO loss on a small RoPE decoder. Task: continue with digits that stay close to the last one.
import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

EOS, PAD, BOS, V = 10, 11, 12, 13  # ids 0-9 are the digits
DIM, HEADS, LAYERS = 32, 2, 2
ITERS, N_PROMPTS, G, MAX_NEW = 12, 4, 8, 10
EPOCHS, MINI_BS, MICRO_BS, CHUNK = 2, 16, 8, 4
TEMP, CLIP_LO, CLIP_HI, KL_COEF, LR = 1.3, 0.2, 0.28, 0.02, 2e-3


def amp():
    return torch.autocast("cpu", dtype=torch.bfloat16)


def rope(x, pos):
    half = x.size(-1) // 2
    ang = pos[:, None].float() * 1000.0 ** (-torch.arange(half) / half)
    a, b = x.float().chunk(2, dim=-1)
    return torch.cat([a * ang.cos() - b * ang.sin(), a * ang.sin() + b * ang.cos()], -1).type_as(x)


class KVCache:
    def __init__(self):
        self.kv, self.length = {}, 0

    def extend(self, layer, k, v):
        if layer in self.kv:
            k, v = (torch.cat(pair, dim=2) for pair in zip(self.kv[layer], (k, v)))
        self.kv[layer] = (k, v)
        return k, v

    def keep_rows(self, keep):
        self.kv = {layer: (k[keep], v[keep]) for layer, (k, v) in self.kv.items()}


class Block(nn.Module):
    def __init__(self, idx):
        super().__init__()
        self.idx, self.n1, self.n2 = idx, nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.qkv, self.proj = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM, bias=False)
        self.mlp = nn.Sequential(nn.Linear(DIM, 4 * DIM), nn.SiLU(), nn.Linear(4 * DIM, DIM))

    def forward(self, x, pos, allowed, cache):
        B, T, _ = x.shape
        q, k, v = self.qkv(self.n1(x)).view(B, T, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        q, k = rope(q, pos), rope(k, pos)
        if cache is not None:
            k, v = cache.extend(self.idx, k, v)
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=allowed)
        x = x + self.proj(y.transpose(1, 2).reshape(B, T, DIM))
        return x + self.mlp(self.n2(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.norm, self.head = nn.Embedding(V, DIM), nn.LayerNorm(DIM), nn.Linear(DIM, V, bias=False)
        self.blocks = nn.ModuleList(Block(i) for i in range(LAYERS))
        for block in self.blocks:
            nn.init.normal_(block.qkv.weight, std=0.25)

    def forward(self, ids, n_pad, cache=None):
        """Hidden states. n_pad is each row's left padding; a pad attends only to itself."""
        past = cache.length if cache is not None else 0
        keys = torch.arange(past + ids.size(1))
        pos = keys[past:]
        allowed = (keys <= pos[:, None]) & (keys >= n_pad[:, None, None]) | (keys == pos[:, None])
        x = self.emb(ids)
        for block in self.blocks:
            x = block(x, pos, allowed[:, None], cache)
        if cache is not None:
            cache.length = len(keys)
        return self.norm(x)


def token_logprobs(net, seqs, n_pad):
    """Log-probs of the last MAX_NEW tokens. The head runs CHUNK positions at a time to bound the size of the logits."""
    out = []
    with amp():
        hidden = net(seqs[:, :-1], n_pad)[:, -MAX_NEW:]
        for h, tgt in zip(hidden.split(CHUNK, dim=1), seqs[:, -MAX_NEW:].split(CHUNK, dim=1)):
            z = net.head(h).float() / TEMP
            out.append(z.gather(-1, tgt[..., None])[..., 0] - z.logsumexp(-1))
    return torch.cat(out, dim=1)


def score(last_digit, reply):
    digits = [t for t in reply if t < 10]
    near = sum(abs(d - last_digit) <= 2 for d in digits) / max(len(digits), 1)
    return near - 0.3 * (EOS not in reply)


torch.manual_seed(1337)
policy = Decoder()
ref = copy.deepcopy(policy).requires_grad_(False)
opt = torch.optim.AdamW(policy.parameters(), lr=LR, betas=(0.9, 0.95), weight_decay=0.01)
N = N_PROMPTS * G

for it in range(ITERS):
    pads, cols = torch.randint(0, 4, (N_PROMPTS, 1)), torch.arange(6)
    prompts = torch.randint(0, 10, (N_PROMPTS, 6)).masked_fill(cols == pads, BOS).masked_fill(cols < pads, PAD)
    prompts, n_pad = prompts.repeat_interleave(G, dim=0), pads[:, 0].repeat_interleave(G)

    # Rollout. `live` maps the rows still decoding to their rows in the full batch.
    replies, mask = torch.full((N, MAX_NEW), PAD), torch.zeros(N, MAX_NEW)
    live, feed, cache = torch.arange(N), prompts, KVCache()
    with torch.no_grad(), amp():
        for t in range(MAX_NEW):
            logits = policy.head(policy(feed, n_pad[live], cache)[:, -1]).float()
            probs = F.softmax(logits / TEMP, dim=-1)
            tok = torch.multinomial(probs, 1)[:, 0]
            replies[live, t] = tok
            mask[live, t] = 1
            going = tok != EOS
            if not going.any():
                break
            live, feed = live[going], tok[going, None]
            cache.keep_rows(going)

    seqs = torch.cat([prompts, replies], dim=1)
    with torch.no_grad():
        old_lp = token_logprobs(policy, seqs, n_pad)
        ref_lp = token_logprobs(ref, seqs, n_pad)
    R = torch.tensor([score(p[-1], r) for p, r in zip(prompts.tolist(), replies.tolist())]).view(N_PROMPTS, G)
    adv = ((R - R.mean(1, keepdim=True)) / (R.std(1, keepdim=True) + 1e-5)).view(N, 1)

    for epoch in range(EPOCHS):
        for mini in torch.randperm(N).split(MINI_BS):
            opt.zero_grad(set_to_none=True)
            n_tokens = mask[mini].sum()
            for rows in mini.split(MICRO_BS):
                lp = token_logprobs(policy, seqs[rows], n_pad[rows])
                ratio = (lp - old_lp[rows]).exp()
                A = adv[rows]
                gain = torch.minimum(ratio * A, ratio.clamp(1 - CLIP_LO, 1 + CLIP_HI) * A)
                delta = ref_lp[rows] - lp
                kl = delta.exp() - delta - 1
                loss = ((KL_COEF * kl - gain) * mask[rows]).sum() / n_tokens
                loss.backward()
            gnorm = nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            if gnorm.isfinite():
                opt.step()

    print(f"it {it:02d}  R {R.mean():.3f}  len {mask.sum(1).mean():.1f}  gnorm {gnorm:.3f}")
