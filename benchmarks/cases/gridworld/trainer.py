"""Critic-free navigation. Each task is a (start, goal) pair; attempts at one task are compared with each other.

Strictly on-policy: log-probs keep their graph from the rollout and are used for one step.
"""

import copy
import math
import random
from collections import defaultdict

import torch
import torch.nn as nn
from torch.distributions import Categorical

SIZE = 4
HORIZON = 8
MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]
TASKS = {
    "near-a": ((2, 2), (3, 3)),
    "far-a": ((0, 0), (3, 3)),
    "side-a": ((0, 3), (3, 3)),
    "near-b": ((1, 2), (0, 3)),
    "far-b": ((3, 0), (0, 3)),
    "side-b": ((0, 0), (0, 3)),
}
HP = dict(updates=20, tasks=4, attempts=6, lr=2e-2, warmup=4, kl=0.02, max_norm=0.1)


class GridWorld:
    def reset(self, task_id):
        self.pos, self.goal = TASKS[task_id]
        self.t = 0
        return self.observe()

    def observe(self):
        return torch.tensor([*self.pos, *self.goal], dtype=torch.float32) / (SIZE - 1) * 2 - 1

    def step(self, action):
        self.pos = tuple(min(max(p + d, 0), SIZE - 1) for p, d in zip(self.pos, MOVES[action]))
        self.t += 1
        arrived = self.pos == self.goal
        done = arrived or self.t == HORIZON
        reward = 1.0 if arrived else -0.02
        if done:
            reward -= 0.1 * math.dist(self.pos, self.goal)
        return self.observe(), reward, done


def mlp():
    return nn.Sequential(nn.Linear(4, 48), nn.Tanh(), nn.Linear(48, len(MOVES)))


def run_episode(env, agent, anchor, task_id):
    obs, done = env.reset(task_id), False
    log_probs, kls, total = [], [], 0.0
    while not done:
        dist = Categorical(logits=agent(obs))
        action = dist.sample()
        log_prob = dist.log_prob(action)
        with torch.no_grad():
            anchor_log_prob = Categorical(logits=anchor(obs)).log_prob(action)
        delta = anchor_log_prob - log_prob
        kls.append(delta.exp() - delta - 1)
        log_probs.append(log_prob)
        obs, reward, done = env.step(action.item())
        total += reward
    return {"task": task_id, "log_probs": torch.stack(log_probs), "kl": torch.stack(kls), "return": total}


def relative_returns(episodes):
    by_task = defaultdict(list)
    for ep in episodes:
        by_task[ep["task"]].append(ep["return"])
    stats = {}
    for key, returns in by_task.items():
        mean = sum(returns) / len(returns)
        var = sum((r - mean) ** 2 for r in returns) / (len(returns) - 1)
        stats[key] = mean, math.sqrt(var + 1e-8)
    advantages = []
    for ep in episodes:
        mean, std = stats[ep["task"]]
        advantages.append((ep["return"] - mean) / std)
    return advantages


def main():
    random.seed(7)
    torch.manual_seed(7)
    env = GridWorld()
    agent = mlp()
    anchor = copy.deepcopy(agent)
    opt = torch.optim.AdamW(agent.parameters(), lr=HP["lr"], weight_decay=0.01, maximize=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: min(1.0, n / HP["warmup"]))

    log = []
    for update in range(HP["updates"]):
        task_ids = random.sample(sorted(TASKS), HP["tasks"])
        episodes = [run_episode(env, agent, anchor, task_id) for _ in range(HP["attempts"]) for task_id in task_ids]
        advantages = relative_returns(episodes)

        terms = []
        for ep, advantage in zip(episodes, advantages):
            gain = advantage * ep["log_probs"]
            terms.append((gain - HP["kl"] * ep["kl"]).mean())
        objective = torch.stack(terms).mean()

        objective.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), HP["max_norm"])
        opt.step()
        schedule.step()
        opt.zero_grad()

        log.append(sum(ep["return"] for ep in episodes) / len(episodes))
        print(f"[{update:02d}] return={log[-1]:+.3f} objective={objective.item():+.4f}")
    print(f"mean reward: first {log[0]:.3f}, last {log[-1]:.3f}")


if __name__ == "__main__":
    main()
