"""Which prompts a step takes, and how its samples are cut up."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from grpo_debug.train import seeds
from grpo_debug.train.config import Config
from grpo_debug.train.policies.base import Batch, Policy


@functools.lru_cache(2)
def _shuffled(count: int, *key: object) -> list[int]:
    return seeds.stream(*key).sample(range(count), count)


def prompts_of_step(count: int, config: Config, step: int) -> list[int]:
    """Every prompt is taken once before any is taken again."""
    places = range(step * config.prompts_per_step, (step + 1) * config.prompts_per_step)
    return [_shuffled(count, config.seed, "prompts", place // count)[place % count] for place in places]


def minibatches(config: Config, step: int) -> Iterator[list[int]]:
    """The samples of each optimizer step. Groups are shuffled whole, so that their members can share a prompt."""
    size, count = config.group_size, config.minibatches
    for epoch in range(config.epochs):
        groups = seeds.stream(config.seed, "minibatches", step, epoch).sample(
            range(config.prompts_per_step), config.prompts_per_step
        )
        order = [group * size + member for group in groups for member in range(size)]
        for number in range(count):
            yield sorted(order[len(order) * number // count : len(order) * (number + 1) // count])


def micro_batches(rows: list[int], batch: Batch, policy: Policy, config: Config) -> Iterator[list[int]]:
    """Runs of `rows` within the budget of tokens; a row that is over it goes alone."""
    part: list[int] = []
    used = 0
    for row in rows:
        sizes = len(batch.prompts[batch.owners[row]]), batch.lengths[row]
        cost = policy.tokens_computed(*sizes, first_of_prompt=not part or batch.owners[part[-1]] != batch.owners[row])
        if part and used + cost > config.micro_batch_tokens:
            yield part
            part, used, cost = [], 0, policy.tokens_computed(*sizes, first_of_prompt=True)
        part.append(row)
        used += cost
    if part:
        yield part
