"""GRPO on a bandit, with a bare table, NumPy's sampler, float arithmetic and a hand-written update."""

import numpy as np
import torch

PAYOUT = [[0.0, 0.5, 1.0, 0.2, 0.0, 0.7], [1.0, 0.0, 0.5, 0.0, 0.2, 0.2], [0.5, 0.2, 0.0, 1.0, 0.7, 0.0]]
GROUP = 5

torch.manual_seed(0)
rng = np.random.default_rng(0)
table = torch.randn(len(PAYOUT), 6, requires_grad=True)


def pull(context, arm):
    return float(rng.normal(PAYOUT[context][arm], 0.1))


for _ in range(8):
    groups = []
    for context in range(len(PAYOUT)):
        chances = table[context].softmax(0).detach().numpy()
        arms = rng.choice(6, size=GROUP, p=chances).tolist()
        groups.append((context, arms, [pull(context, arm) for arm in arms]))

    loss = 0.0
    for context, arms, rewards in groups:
        mean = np.mean(rewards)
        spread = np.std(rewards)
        logp = table[context].log_softmax(0)
        for arm, reward in zip(arms, rewards, strict=True):
            advantage = (reward - mean) / (spread + 1e-6)
            loss -= logp[arm] * advantage / GROUP
    loss.backward()
    with torch.no_grad():
        table -= 0.5 * table.grad
    table.grad = None
