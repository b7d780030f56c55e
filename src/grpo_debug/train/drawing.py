"""Draws one rank's completions, and has them rewarded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpo_debug.train import seeds
from grpo_debug.train.config import Config
from grpo_debug.train.policies.base import Sampler
from grpo_debug.train.policies.reuse import Products
from grpo_debug.train.ranks import Ranks
from grpo_debug.train.rewards import Judged
from grpo_debug.train.tasks.base import Prompt, Task


@dataclass(frozen=True)
class Drawn:
    """A group for each prompt, one after another."""

    prompts: list[Prompt]
    tokens: Tensor  # [B, T]
    logp: Tensor  # [B, T], as drawn
    lengths: Tensor
    stopped: Tensor  # ended on a stop token
    entropy: Tensor  # summed over each sample's tokens
    texts: list[str]
    judged: Judged
    products: Products | None

    def with_groups(self, places: list[int], other: Drawn) -> Drawn:
        """With the groups of `other` in these places."""
        size = len(self.texts) // len(self.prompts)
        rows = [place * size + member for place in places for member in range(size)]

        def tensor(own: Tensor, new: Tensor) -> Tensor:
            return own.index_copy(0, torch.tensor(rows, device=own.device), new)

        extra = {name: _put(own, rows, other.judged.extra.get(name, [])) for name, own in self.judged.extra.items()}
        return Drawn(
            _put(self.prompts, places, other.prompts),
            tensor(self.tokens, other.tokens),
            tensor(self.logp, other.logp),
            tensor(self.lengths, other.lengths),
            tensor(self.stopped, other.stopped),
            tensor(self.entropy, other.entropy),
            _put(self.texts, rows, other.texts),
            Judged(tensor(self.judged.parts, other.judged.parts), self.judged.logged, extra),
            products=None,
        )


def _put(items: list[Any], places: list[int], new: list[Any]) -> list[Any]:
    changed = dict.fromkeys(places) | dict(zip(places, new, strict=False))
    return [changed.get(place, item) for place, item in enumerate(items)]


def precision(config: Config, ranks: Ranks) -> torch.autocast:
    """The weights stay in float32 either way."""
    reduced = config.precision == "bfloat16"
    return torch.autocast(ranks.device.type if reduced else "cpu", torch.bfloat16, enabled=reduced)


@torch.no_grad()
def draw(
    task: Task,
    config: Config,
    ranks: Ranks,
    step: int,
    prompts: list[Prompt],
    noise: Tensor,
    keep: bool = False,
    attempt: int = 0,
) -> Drawn:
    each = len(noise) // len(prompts)
    sampler = Sampler(noise.to(ranks.device), config.temperature, task.stop_ids)
    with precision(config, ranks):
        products = task.policy.generate([prompt.ids for prompt in prompts], each, sampler, keep)
    ids = [tokens[:length] for tokens, length in zip(sampler.tokens.tolist(), sampler.lengths.tolist(), strict=True)]
    texts = [task.decode(tokens) for tokens in ids]  # for the reward only: what is scored is the ids that were drawn
    asked = [prompt for prompt in prompts for _ in range(each)]
    completions = list(map(task.completion, asked, ids, texts))
    seeds.reset_globals(config.seed, "rewards", step, ranks.rank, *[attempt] * bool(attempt))
    epoch = step * config.prompts_per_step / len(task.prompts)
    state = {"global_step": step, "max_steps": config.steps, "epoch": epoch}
    judged = task.rewards.judge([prompt.row for prompt in asked], completions, ids, task.columns, state)
    stopped = torch.tensor([int(tokens[-1] in task.stop_ids) for tokens in ids])
    return Drawn(
        prompts, sampler.tokens, sampler.logp, sampler.lengths, stopped, sampler.entropy.sum(1), texts, judged, products
    )
