import torch
from torch import Tensor, nn


def grpo_step(policy: nn.Module, frozen: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, pay: Tensor) -> None:
    with torch.no_grad():
        table = policy(x).log_softmax(-1)
        actions = torch.multinomial(table.exp(), 8, replacement=True)
        first = table.gather(-1, actions)
        second = frozen(x).log_softmax(-1).gather(-1, actions)
    r = pay.gather(-1, actions)
    centred = r - r.mean(-1, keepdim=True)
    weights = centred / (r.std(-1, keepdim=True) + 1e-4)
    for _ in range(2):
        logp = policy(x).log_softmax(-1).gather(-1, actions)
        u = (logp - first).exp()
        gain = torch.min(u * weights, u.clamp(0.8, 1.2) * weights)
        v = second - logp
        loss = (0.04 * (v.exp() - v - 1) - gain).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
