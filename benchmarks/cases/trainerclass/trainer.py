"""A small RLHF-style framework that runs GRPO. The actor is rewarded for replies made of vowels or of its prompt's letters."""

import copy
import random
from collections import defaultdict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn.utils.rnn import pad_sequence

ALPHABET = "_$aeiobcdlmnst"
PAD_ID, EOS_ID = 0, 1


def masked_mean(tensor: Tensor, mask: Tensor, dim=None) -> Tensor:
    return (tensor * mask).sum(dim=dim) / mask.sum(dim=dim).clamp(min=1)


def zero_pad(tensors, side="left") -> Tensor:
    return pad_sequence(tensors, batch_first=True, padding_side=side)


@dataclass
class Experience:
    """Action tensors line up with the last columns of `sequences`."""

    sequences: Tensor
    attention_mask: Tensor
    action_mask: Tensor
    action_log_probs: Tensor
    base_log_probs: Tensor
    advantages: Tensor


class Actor(nn.Module):
    def __init__(self, width=32, heads=4):
        super().__init__()
        self.heads, self.wte, self.wpe = heads, nn.Embedding(len(ALPHABET), width), nn.Embedding(32, width)
        self.layer = nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0.0, batch_first=True)
        self.lm_head = nn.Linear(width, len(ALPHABET))

    def logits(self, sequences, attention_mask):
        position_ids = (attention_mask.cumsum(-1) - 1).clamp(min=0)
        eye = torch.eye(sequences.size(1), dtype=torch.bool)
        visible = (attention_mask.bool()[:, None, :] | eye).tril()
        hidden = self.layer(
            self.wte(sequences) + self.wpe(position_ids), src_mask=~visible.repeat_interleave(self.heads, 0)
        )
        return self.lm_head(hidden)

    def forward(self, sequences, attention_mask, num_actions):
        log_probs = F.log_softmax(self.logits(sequences, attention_mask)[:, :-1], dim=-1)
        return log_probs.gather(-1, sequences[:, 1:, None]).squeeze(-1)[:, -num_actions:]

    @torch.no_grad()
    def generate(self, sequences, attention_mask, max_new_tokens):
        running = torch.ones(len(sequences), dtype=torch.bool)
        for _ in range(max_new_tokens):
            next_log_probs = F.log_softmax(self.logits(sequences, attention_mask)[:, -1], dim=-1)
            token = Categorical(logits=next_log_probs).sample().masked_fill(~running, PAD_ID)
            sequences = torch.cat([sequences, token[:, None]], dim=1)
            attention_mask = torch.cat([attention_mask, running[:, None].long()], dim=1)
            running = running & (token != EOS_ID)
        return sequences, attention_mask, attention_mask[:, -max_new_tokens:].bool()


class PolicyLoss(nn.Module):
    def __init__(self, clip_eps=0.2):
        super().__init__()
        self.clip_eps = clip_eps

    def forward(self, log_probs, old_log_probs, advantages, action_mask):
        ratio = (log_probs - old_log_probs).exp()
        surr1 = ratio * advantages
        surr2 = ratio.clamp(1 - self.clip_eps, 1 + self.clip_eps) * advantages
        loss = -torch.min(surr1, surr2)
        return masked_mean(loss, action_mask, dim=-1).mean()


class KLLoss(nn.Module):
    def forward(self, log_probs, base_log_probs, action_mask):
        log_ratio = (log_probs - base_log_probs) * action_mask
        kl = (-log_ratio).exp() - 1 + log_ratio
        return masked_mean(kl, action_mask, dim=-1).mean()


class ExperienceMaker:
    def __init__(self, actor, initial_model, n_samples=7, max_new_tokens=8):
        self.actor, self.initial_model, self.n_samples, self.max_new_tokens = (
            actor,
            initial_model,
            n_samples,
            max_new_tokens,
        )

    def reward(self, prompt: str, reply: str) -> float:
        return sum(0.2 if char in prompt else 0.1 if char in "aeio" else -0.1 for char in reply.split("$")[0])

    def compute_advantages(self, rewards: Tensor) -> Tensor:
        rewards = rewards.reshape(-1, self.n_samples)
        centered = rewards - rewards.mean(-1, keepdim=True)
        return (centered / (rewards.std(-1, keepdim=True) + 1e-4)).flatten()

    @torch.no_grad()
    def make_experience(self, prompts):
        prompts = sum(([prompt] * self.n_samples for prompt in prompts), [])
        input_ids = zero_pad([torch.tensor([ALPHABET.index(char) for char in prompt]) for prompt in prompts])
        sequences, attention_mask, action_mask = self.actor.generate(
            input_ids, (input_ids != PAD_ID).long(), self.max_new_tokens
        )
        replies = ["".join(ALPHABET[i] for i in row) for row in sequences[:, input_ids.size(1) :].tolist()]
        rewards = torch.tensor([self.reward(prompt, reply) for prompt, reply in zip(prompts, replies)])
        action_log_probs = self.actor(sequences, attention_mask, action_mask.size(1))
        base_log_probs = self.initial_model(sequences, attention_mask, action_mask.size(1))
        advantages = self.compute_advantages(rewards)[:, None] * action_mask
        info = {"reward": rewards.mean().item(), "response_length": action_mask.sum(-1).float().mean().item()}
        return Experience(sequences, attention_mask, action_mask, action_log_probs, base_log_probs, advantages), info


class ReplayBuffer(list):
    """Holds single samples with their padding removed."""

    def add(self, batch: Experience):
        for seq, attention, actions, *per_action in zip(*(tensor.unbind() for tensor in vars(batch).values())):
            keep = attention.bool()
            self.append(
                Experience(seq[keep], attention[keep], actions[actions], *(values[actions] for values in per_action))
            )

    def collate_fn(self, items) -> Experience:
        return Experience(**{key: zero_pad([getattr(item, key) for item in items]) for key in vars(items[0])})


class GRPOTrainer:
    def __init__(self, actor, lr=3e-3, kl_coef=0.05, micro_batch_size=7, accumulation=2, episodes=14, warmup_steps=3):
        self.actor, self.kl_coef, self.episodes = actor, kl_coef, episodes
        self.micro_batch_size, self.accumulation = micro_batch_size, accumulation
        self.maker = ExperienceMaker(actor, copy.deepcopy(actor))
        self.buffer, self.policy_loss_fn, self.kl_loss_fn = ReplayBuffer(), PolicyLoss(), KLLoss()
        self.optimizer = torch.optim.Adam(actor.parameters(), lr=lr)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min(step / warmup_steps, 0.98**step)
        )

    def training_step(self, exp: Experience, batch_idx: int) -> dict:
        log_probs = self.actor(exp.sequences, exp.attention_mask, exp.action_mask.size(1))
        policy_loss = self.policy_loss_fn(log_probs, exp.action_log_probs, exp.advantages, exp.action_mask)
        kl_loss = self.kl_loss_fn(log_probs, exp.base_log_probs, exp.action_mask)
        ((policy_loss + self.kl_coef * kl_loss) / self.accumulation).backward()
        if (batch_idx + 1) % self.accumulation == 0:
            nn.utils.clip_grad_norm_(self.actor.parameters(), max_norm=0.5)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return {"policy_loss": policy_loss.item(), "kl": kl_loss.item(), "lr": self.scheduler.get_last_lr()[0]}

    def fit(self, dataset, rollout_batch_size=4):
        for episode in range(self.episodes):
            experience, info = self.maker.make_experience(random.sample(dataset, rollout_batch_size))
            self.buffer.add(experience)
            loader = torch.utils.data.DataLoader(
                self.buffer, self.micro_batch_size, shuffle=True, collate_fn=self.buffer.collate_fn
            )
            status = defaultdict(float, info)
            for batch_idx, exp in enumerate(loader):
                for key, value in self.training_step(exp, batch_idx).items():
                    status[key] += value / len(loader)
            self.buffer.clear()
            print(episode, {key: round(value, 4) for key, value in status.items()})


if __name__ == "__main__":
    random.seed(7)
    torch.manual_seed(7)
    GRPOTrainer(Actor()).fit(["at", "cob", "mild", "stone", "candle", "in", "sled", "almost", "ten", "climb"])
