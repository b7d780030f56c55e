#!/usr/bin/env python
# Which subject line should the newsletter use? GRPO on one vector of logits.
# I wrote it out one sample at a time so that it can be read next to the paper.

import math

import numpy as np
import torch

OPEN_RATE = [0.15, 0.30, 0.20, 0.70, 0.45, 0.10]
K = len(OPEN_RATE)
READERS = 10  # readers per send
G = 8  # sends per group
GROUPS_PER_ROUND = 3
ROUNDS = 15
MU = 3
EPS = 0.2
BETA = 0.05

rng = np.random.default_rng(7)

theta = torch.tensor([0.9, 0.3, 1.2, 0.2, 0.6, 1.5], requires_grad=True)  # the editor's hunch
theta_ref = theta.detach().clone()
opt = torch.optim.SGD([theta], lr=0.6)


def send(arm):
    return int(rng.binomial(READERS, OPEN_RATE[arm])) / READERS


def log_prob(logits, arm):
    return logits[arm] - torch.logsumexp(logits, 0)


def draw_group(logits):
    p = torch.softmax(logits, 0).numpy().astype(np.float64)
    return [int(rng.choice(K, p=p / p.sum())) for _ in range(G)]


def standardize(rs):
    m = sum(rs) / len(rs)
    s = math.sqrt(sum((r - m) ** 2 for r in rs) / (len(rs) - 1))
    return [(r - m) / (s + 1e-6) for r in rs]


for t in range(ROUNDS):
    theta_old = theta.detach().clone()

    data, seen = [], []
    for _ in range(GROUPS_PER_ROUND):
        arms = draw_group(theta_old)
        rs = [send(a) for a in arms]
        data += zip(arms, standardize(rs))
        seen += rs

    for _ in range(MU):
        J = 0.0
        for a, A in data:
            lp = log_prob(theta, a)
            lp_old = log_prob(theta_old, a).item()
            rho = torch.exp(lp - lp_old)
            gain = min(rho * A, rho.clamp(1 - EPS, 1 + EPS) * A)
            u = torch.exp(log_prob(theta_ref, a) - lp)
            kl = u - torch.log(u) - 1
            J = J + (gain - BETA * kl) / len(data)
        opt.zero_grad()
        (-J).backward()
        opt.step()

    best = torch.softmax(theta, 0)[int(np.argmax(OPEN_RATE))].item()
    print("round %2d  open rate %.3f  P(best) %.3f" % (t, np.mean(seen), best))
