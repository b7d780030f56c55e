# Single-file GRPO for a vectorised docking task, laid out like CleanRL's ppo.py but with no critic.
import copy
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn as nn
import torch.optim as optim
from torch.distributions.categorical import Categorical


@dataclass
class Args:
    seed: int = 1
    num_iterations: int = 14
    num_groups: int = 4
    """the number of start states per iteration"""
    group_size: int = 6
    """the number of environments that share a start state"""
    num_steps: int = 8
    learning_rate: float = 8e-3
    update_epochs: int = 3
    num_minibatches: int = 2
    clip_coef: float = 0.2
    kl_coef: float = 0.02
    max_grad_norm: float = 0.1


class DockingVecEnv:
    """Carts on a rail. Actions: brake, coast, push. An episode ends at the dock; the cart then resets itself."""

    def reset(self, starts):
        self.starts = starts
        self.x, self.v = starts.copy(), np.zeros_like(starts)
        return np.stack([self.x, self.v], axis=1)

    def step(self, action):
        self.v = 0.7 * self.v + 0.25 * (action - 1)
        before, self.x = self.x, self.x + self.v
        terminated = np.abs(self.x) < 0.2
        reward = np.abs(before) - np.abs(self.x) + terminated - 0.02
        self.x, self.v = np.where(terminated, self.starts, self.x), np.where(terminated, 0.0, self.v)
        return np.stack([self.x, self.v], axis=1), reward, terminated


def layer_init(layer, std=np.sqrt(2)):
    nn.init.orthogonal_(layer.weight, std)
    nn.init.constant_(layer.bias, 0.0)
    return layer


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = layer_init(nn.Linear(2, 32))
        self.fc2 = layer_init(nn.Linear(32, 32))
        self.actor = layer_init(nn.Linear(32, 3), std=0.5)

    def get_action(self, x, action=None):
        hidden = torch.tanh(self.fc2(torch.tanh(self.fc1(x))))
        probs = Categorical(logits=self.actor(hidden))
        if action is None:
            action = probs.sample()
        return action, probs.log_prob(action), probs.entropy()


if __name__ == "__main__":
    args = Args()
    num_envs = args.num_groups * args.group_size
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)

    envs = DockingVecEnv()
    agent = Agent()
    ref_agent = copy.deepcopy(agent).requires_grad_(False)
    optimizer = optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5)

    # ALGO Logic: storage setup, time-major
    obs = torch.zeros((args.num_steps, num_envs, 2))
    actions = torch.zeros((args.num_steps, num_envs))
    logprobs = torch.zeros((args.num_steps, num_envs))
    rewards = torch.zeros((args.num_steps, num_envs))
    alive = torch.zeros((args.num_steps, num_envs))

    for iteration in range(1, args.num_iterations + 1):
        starts = np.random.uniform(0.6, 1.5, args.num_groups) * np.random.choice([-1, 1], args.num_groups)
        next_obs = torch.Tensor(envs.reset(np.repeat(starts, args.group_size)))
        next_done = torch.zeros(num_envs)

        for step in range(args.num_steps):
            obs[step] = next_obs
            alive[step] = 1.0 - next_done
            with torch.no_grad():
                action, logprob, _ = agent.get_action(next_obs)
            actions[step] = action
            logprobs[step] = logprob

            next_obs, reward, terminated = envs.step(action.cpu().numpy())
            rewards[step] = torch.tensor(reward)
            next_obs, next_done = torch.Tensor(next_obs), torch.maximum(next_done, torch.Tensor(terminated))

        # only each environment's first episode counts
        returns = (rewards * alive).sum(0).view(args.num_groups, args.group_size)
        centered = returns - returns.mean(1, keepdim=True)
        episode_advantages = (centered / (returns.std(1, keepdim=True) + 1e-4)).reshape(-1)
        advantages = episode_advantages.expand(args.num_steps, num_envs)

        # flatten the batch
        b_obs = obs.reshape(-1, 2)
        b_actions = actions.reshape(-1).long()
        b_logprobs = logprobs.reshape(-1)
        b_advantages = advantages.reshape(-1)
        b_inds = np.flatnonzero(alive.reshape(-1).numpy())

        for epoch in range(args.update_epochs):
            np.random.shuffle(b_inds)
            for mb_inds in np.array_split(b_inds, args.num_minibatches):
                _, newlogprob, entropy = agent.get_action(b_obs[mb_inds], b_actions[mb_inds])
                _, reflogprob, _ = ref_agent.get_action(b_obs[mb_inds], b_actions[mb_inds])
                logratio = newlogprob - b_logprobs[mb_inds]
                ratio = logratio.exp()
                with torch.no_grad():
                    approx_kl = ((ratio - 1) - logratio).mean()

                mb_advantages = b_advantages[mb_inds]
                pg_loss1 = -mb_advantages * ratio
                pg_loss2 = -mb_advantages * torch.clamp(ratio, 1 - args.clip_coef, 1 + args.clip_coef)
                pg_loss = torch.max(pg_loss1, pg_loss2).mean()
                kl_loss = 0.5 * ((newlogprob - reflogprob) ** 2).mean()
                loss = pg_loss + args.kl_coef * kl_loss

                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
                optimizer.step()

        print(
            f"iteration={iteration}, episodic_return={returns.mean():.3f}, approx_kl={approx_kl:.4f}, entropy={entropy.mean():.3f}"
        )
