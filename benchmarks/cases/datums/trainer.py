"""Two-turn RL loop: answer a sum, hear "higher" or "lower", answer again."""

import random
import statistics
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

END, USER, ASSISTANT, HIGHER, LOWER, CORRECT, INVALID = range(10, 17)  # ids 0-9 are the digits
VOCAB_SIZE = 17


@dataclass(frozen=True)
class Config:
    num_batches: int = 14
    groups_per_batch: int = 4
    group_size: int = 6
    max_tokens: int = 4
    temperature: float = 0.7
    num_substeps: int = 2
    micro_batch_size: int = 5
    learning_rate: float = 2e-3


@dataclass
class Transition:
    observation: list[int]
    action: list[int]
    logprobs: list[float]
    reward: float


@dataclass
class TrajectoryGroup:
    trajectories: list[list[Transition]]

    def total_rewards(self) -> list[float]:
        return [sum(t.reward for t in trajectory) for trajectory in self.trajectories]


@dataclass
class Datum:
    model_input: list[int]
    target_tokens: list[int]
    logprobs: list[float]
    advantages: list[float]


class Decoder(nn.Module):
    def __init__(self, width: int = 32):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB_SIZE, width), nn.Embedding(32, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        self.unembed = nn.Linear(width, VOCAB_SIZE)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        causal = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.unembed(self.layer(x, src_mask=causal))


class SamplingClient:
    def __init__(self, cfg: Config):
        self.cfg, self.model = cfg, Decoder().eval()

    def update_weights(self, state_dict: dict) -> None:
        self.model.load_state_dict(state_dict)

    @torch.inference_mode()
    def sample(self, prompt: list[int]) -> tuple[list[int], list[float]]:
        tokens, logprobs = [], []
        for _ in range(self.cfg.max_tokens):
            logits = self.model(torch.tensor([prompt + tokens]))[0, -1]
            next_logprobs = torch.log_softmax(logits / self.cfg.temperature, dim=-1)
            token = torch.multinomial(next_logprobs.exp(), 1).item()
            tokens.append(token)
            logprobs.append(next_logprobs[token].item())
            if token == END:
                break
        return tokens, logprobs


def collate(rows: list[list]) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)


class TrainingClient:
    def __init__(self, cfg: Config):
        self.cfg, self.model = cfg, Decoder()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=cfg.learning_rate, betas=(0.9, 0.95))

    def forward_backward(self, data: list[Datum]) -> None:
        for start in range(0, len(data), self.cfg.micro_batch_size):
            chunk = data[start : start + self.cfg.micro_batch_size]
            targets = collate([d.target_tokens for d in chunk])
            sampling_logprobs = collate([d.logprobs for d in chunk])
            advantages = collate([d.advantages for d in chunk])
            logits = self.model(collate([d.model_input for d in chunk])) / self.cfg.temperature
            target_logprobs = -nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
            prob_ratio = torch.exp(target_logprobs - sampling_logprobs)
            objective = torch.minimum(prob_ratio * advantages, prob_ratio.clamp(0.8, 1.2) * advantages)
            loss = -objective.sum() / len(data)
            loss.backward()

    def optim_step(self) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), max_norm=1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def env_step(answer: int, action: list[int]) -> tuple[float, list[int]]:
    guess = next((token for token in action if token < 10), None)
    if guess is None:
        return -0.5, [USER, INVALID, ASSISTANT]
    hint = CORRECT if guess == answer else HIGHER if guess < answer else LOWER
    return 1 - abs(guess - answer) / 8 + 0.25 * (action[-1] == END), [USER, hint, ASSISTANT]


def do_rollout(sampler: SamplingClient, a: int, b: int) -> list[Transition]:
    history, observation, transitions = [], [USER, a, b, ASSISTANT], []
    for _ in range(2):
        action, logprobs = sampler.sample(history + observation)
        reward, next_observation = env_step(a + b, action)
        transitions.append(Transition(observation, action, logprobs, reward))
        history, observation = history + observation + action, next_observation
    return transitions


def compute_advantages(groups: list[TrajectoryGroup]) -> list[list[float]]:
    advantages_P = []
    for group in groups:
        rewards_G = group.total_rewards()
        baseline = statistics.fmean(rewards_G)
        advantages_P.append([reward - baseline for reward in rewards_G])
    return advantages_P


def trajectory_to_datum(trajectory: list[Transition], advantage: float) -> Datum:
    tokens, logprobs, advantages = [], [], []
    for t in trajectory:
        tokens += t.observation + t.action
        logprobs += [0.0] * len(t.observation) + t.logprobs
        advantages += [0.0] * len(t.observation) + [advantage] * len(t.action)
    return Datum(model_input=tokens[:-1], target_tokens=tokens[1:], logprobs=logprobs[1:], advantages=advantages[1:])


def main(cfg: Config) -> None:
    torch.manual_seed(7)
    rng = random.Random(7)
    dataset = [(a, b) for a in range(5) for b in range(6)]
    trainer, sampler = TrainingClient(cfg), SamplingClient(cfg)

    for batch in range(cfg.num_batches):
        sampler.update_weights(trainer.model.state_dict())
        problems = rng.sample(dataset, cfg.groups_per_batch)
        groups = [TrajectoryGroup([do_rollout(sampler, a, b) for _ in range(cfg.group_size)]) for a, b in problems]
        data = []
        for group, advantages_G in zip(groups, compute_advantages(groups)):
            data += [trajectory_to_datum(traj, adv) for traj, adv in zip(group.trajectories, advantages_G)]
        rng.shuffle(data)
        for substep in range(cfg.num_substeps):
            trainer.forward_backward(data[substep :: cfg.num_substeps])
            trainer.optim_step()
        print({"batch": batch, "reward/mean": statistics.fmean(r for g in groups for r in g.total_rewards())})


if __name__ == "__main__":
    main(Config())
