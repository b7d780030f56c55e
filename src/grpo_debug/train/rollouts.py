"""Draws completions and has them rewarded, for training and for evaluation."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_debug.train import batching, seeds
from grpo_debug.train.config import Config
from grpo_debug.train.policies.base import Batch, Sampler
from grpo_debug.train.policies.reuse import Products
from grpo_debug.train.ranks import Ranks
from grpo_debug.train.rewards import Judged
from grpo_debug.train.tasks.base import Prompt, Task


@dataclass(frozen=True)
class Rollout:
    """This rank's samples. What begins with `all_` covers every rank's, and lies on the CPU."""

    prompts: list[Prompt]
    batch: Batch
    logp: Tensor  # [B, T], as drawn
    products: Products | None
    texts: list[str]
    judged: Judged
    first: int  # where this rank's rows begin among all
    all_parts: Tensor  # [samples, reward functions]
    all_rewards: Tensor
    all_lengths: Tensor
    all_stopped: Tensor  # ended on a stop token
    all_entropy: Tensor  # summed over each sample's tokens

    def own(self, samples: list[int]) -> list[int]:
        """The rows of `batch` that are among `samples`."""
        return [sample - self.first for sample in samples if 0 <= sample - self.first < len(self.texts)]


def precision(config: Config, ranks: Ranks) -> torch.autocast:
    """The weights stay in float32 either way."""
    reduced = config.precision == "bfloat16"
    return torch.autocast(ranks.device.type if reduced else "cpu", torch.bfloat16, enabled=reduced)


def collect(task: Task, config: Config, ranks: Ranks, step: int) -> Rollout:
    prompts = [task.prompts[number] for number in batching.prompts_of_step(len(task.prompts), config, step)]
    noise = seeds.uniform(len(prompts) * config.group_size, config.max_new_tokens, config.seed, "draws", step)
    return _roll_out(task, config, ranks, step, prompts, noise, keep=config.precision == "float32")


def evaluate(task: Task, config: Config, ranks: Ranks, step: int) -> tuple[Tensor, Tensor]:
    """The reward functions' parts, and the lengths, for each held-out sample.

    Every evaluation draws with the same random numbers, so that a change in the result is the policy's.
    """
    count, each = len(task.held_out), config.eval_samples
    noise = seeds.uniform(count, each * config.max_new_tokens, config.seed, "evaluation")
    # As many rows at once as in training, with the last batch filled up to give each rank an equal share.
    at_once = ranks.count * max(config.prompts_per_step * config.group_size // (each * ranks.count), 1)
    numbers = torch.arange(count + -count % ranks.count) % count
    found = [
        _roll_out(
            task, config, ranks, step, [task.held_out[n] for n in part], noise[part].view(-1, config.max_new_tokens)
        )
        for part in numbers.split(at_once)
    ]
    parts, lengths = torch.cat([r.all_parts for r in found]), torch.cat([r.all_lengths for r in found])
    return parts[: count * each], lengths[: count * each]


@torch.no_grad()
def _roll_out(
    task: Task, config: Config, ranks: Ranks, step: int, prompts: list[Prompt], noise: Tensor, keep: bool = False
) -> Rollout:
    each, rows = len(noise) // len(prompts), ranks.share(len(noise))
    prompts = prompts[ranks.share(len(prompts))]
    sampler = Sampler(noise[rows].to(ranks.device), config.temperature, task.stop_ids)
    with precision(config, ranks):
        products = task.policy.generate([prompt.ids for prompt in prompts], each, sampler, keep)
    owners = [row // each for row in range(len(prompts) * each)]
    batch = Batch(
        [prompt.ids for prompt in prompts], owners, sampler.tokens, sampler.lengths.tolist(), list(range(len(owners)))
    )

    ids = [tokens[:length] for tokens, length in zip(batch.tokens.tolist(), batch.lengths, strict=True)]
    texts = [task.decode(tokens) for tokens in ids]  # for the reward only: what is scored is the ids that were drawn
    seeds.reset_globals(config.seed, "rewards", step, ranks.rank)
    with ranks.failing_together("A reward failed in another process, whose message says why."):
        asked = [prompts[owner].row for owner in owners]
        judged = task.rewards.judge(asked, texts, ids, task.columns, step, config.steps)
    parts = ranks.gather(judged.parts)
    return Rollout(
        prompts,
        batch,
        sampler.logp,
        products,
        texts,
        judged,
        rows.start,
        parts,
        task.rewards.total(parts),
        ranks.gather(sampler.lengths).cpu(),
        ranks.gather(torch.tensor([int(tokens[-1] in task.stop_ids) for tokens in ids])),
        ranks.gather(sampler.entropy.sum(1)).cpu(),
    )
