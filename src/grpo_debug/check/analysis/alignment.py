"""Whether each advantage reaches the sample that earned it."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from grpo_debug.check.analysis import advantages, groups, structure, unseen
from grpo_debug.check.analysis.advantages import Advantage
from grpo_debug.check.analysis.groups import Sample
from grpo_debug.check.analysis.replay import as_array, at_start
from grpo_debug.check.analysis.run import Rollout, Run, Update
from grpo_debug.check.capture.tape import Value, ancestors, descendants


@dataclass(frozen=True)
class Misplaced:
    count: int
    total: int
    sign: str  # what gives it away


def prompts_in(samples: list[Sample]) -> set[int]:
    return {sample.prompt for sample in samples if sample.prompt is not None}


def has_prompts(rollout: Rollout) -> bool:
    """Whether the samples answer prompts at all, rather than being steps in an environment."""
    sizes = [len(members) for members in groups.of(rollout).by_prompt.values()]
    repeated = min(sizes, default=0) > 1 and all(size % min(sizes) == 0 for size in sizes)
    if rollout.updates[0].is_unseen:
        return repeated
    reads_tokens = (context := rollout.sequences.context(0)) is None or context.dtype.kind != "f"
    calls = {call for update in rollout.updates for call in update.calls}
    return repeated or len(calls) == 1 or (rollout.sequences.autoregressive and reads_tokens)


def per_token(rollout: Rollout) -> bool:
    """The tokens of one sequence get advantages of their own."""
    samples, sequences = groups.of(rollout).samples, rollout.sequences
    if rollout.updates[0].is_unseen:
        return unseen.layout(rollout.updates[0])[0] > 1.1 and not has_prompts(rollout)
    if sequences.autoregressive:
        return len({sequences.first_of(sample.draws[0]) for sample in samples}) < 0.9 * len(samples)
    return all(len(sample.draws) == 1 for sample in samples) and not has_prompts(rollout)


def has_critic(run: Run, advantage: Advantage) -> bool:
    trained = {address for step in run.steps for address in step.moved}
    behind = ancestors([advantage.value], lambda value: at_start(value) or value.picked or not value.floating)
    return any(value.wide and not trained.isdisjoint(structure.addresses(value)) for value in behind)


def outer_product(update: Update) -> Value | None:
    """The multiplication that gives each token a blend of advantages, as [B, 1] times [B] does."""
    if np.mean(update.probe.slots[update.trained] == -2) < 0.5:
        return None
    grown = (
        value for value in update.structure.products if all(value.size > parent.size > 1 for parent in value.inputs)
    )
    return next(grown, None)


def across_sequences(rollout: Rollout) -> int:
    """Over how many sequences one advantage is typically spread; 0 if it stays in one."""
    if rollout.updates[0].is_unseen:  # the advantages run along the tokens, and not along the rows
        per_row, rows = unseen.layout(rollout.updates[0])
        return round(rows) if min(per_row, rows) > 1.5 else 0
    sequences = rollout.sequences
    samples = [sample for sample in groups.of(rollout).samples if sample.sure]
    if not sequences.autoregressive or not samples:
        return 0
    # Two tokens drawn by one call cannot lie in the same sequence, whatever else is unsure.
    reach = [max(Counter(sequences.call[sorted(set(sample.draws))].tolist()).values()) for sample in samples]
    return max(reach) if np.mean(np.array(reach) > 1) > 0.5 else 0


def last_move(update: Update) -> Value | None:
    """The last thing done to the advantages before they meet the scores."""
    found = update.structure
    weighted = descendants(found.values, [advantage.value for advantage in found.advantages])
    met = (parent for product in found.products for parent in product.inputs if parent in weighted)
    moved = (value for value in reversed(ancestors(met, lambda v: v not in weighted)) if value in weighted)
    lines = {place.line for product in found.products[:2] if product.site for place in product.site.locations()[:1]}
    return next((v for v in moved if v.site and not lines & {place.line for place in v.site.locations()[:1]}), None)


def lone_shuffle(update: Update) -> Value | None:
    """A random order, made after the rewards, that is applied to the samples or to the advantages but not to both."""
    found = update.structure
    since = min(advantage.rewards.time for advantage in found.advantages)
    scored = descendants(found.values, found.scores)
    weights = [parent for product in found.products for parent in product.inputs if parent not in scored]

    def orders(roots: list[Value]) -> set[Value]:
        return {
            value
            for value in ancestors(roots, lambda v: v.time < since)
            if value.name == "randperm" and value.time > since
        }

    ids = [score.pick.index for score in found.scores if score.pick and score.pick.index]
    return (
        max(orders(ids) ^ orders(weights), key=lambda value: value.time, default=None)
        if update.matches.exact.all()
        else None
    )


def out_of_order(rollout: Rollout) -> Misplaced | None:
    """Rewards are computed out of our sight, so try the plain reading: the n-th reward is the n-th sample's."""
    samples = groups.of(rollout).samples
    if (
        rollout.updates[0].is_unseen
        or len(samples) < 4
        or any(sample.prompt is None for sample in samples)
        or per_token(rollout)
    ):
        return None
    if changed := _changes_between_updates(rollout):
        return Misplaced(changed, len(samples), "the same sample gets different ones in different updates")
    if _reordered_before_rewards(rollout.updates[0]):
        return None
    by_reward = sorted(samples, key=lambda sample: sample.rank)
    actual = _consistency(by_reward, by_reward)
    for order in _plain_orders(rollout, samples):
        moved = sum(_content(ours) != _content(theirs) for ours, theirs in zip(order, by_reward, strict=True))
        plain = _consistency(order, by_reward)
        if not moved:
            return None
        if plain.pure and not actual.pure:
            return Misplaced(
                moved,
                len(samples),
                "in the order drawn, the rewards are grouped by prompt, and in the loss they are not",
            )
        if plain.pure and plain.twins > 2 and not plain.torn and actual.torn > 1:
            return Misplaced(
                moved,
                len(samples),
                "identical completions have equal rewards in the order drawn, and unequal ones in the loss",
            )
        if plain.pure and lone_shuffle(rollout.updates[0]):
            return Misplaced(moved, len(samples), "one of the two is shuffled, and the other is not")
    return None


def _reordered_before_rewards(update: Update) -> bool:
    """Then the rewards follow the new order, as when a batch is sorted by length."""
    rewards = advantages.first_rewards(update.structure.advantages)
    since = min((value.time for value in rewards), default=0)
    ids = [score.pick.index for score in update.structure.scores if score.pick and score.pick.index]
    return any(
        value.name in ("getitem", "index_select") and value.time < since and _permutes(value)
        for value in ancestors(ids, at_start)
        if value.last_draw
    )


def _permutes(value: Value) -> bool:
    table, *indices = value.inputs
    if value.shape != table.shape or len(indices) != 1 or len(indices[0].shape) != 1:
        return False
    order = as_array(indices[0].data)
    return np.array_equal(np.sort(order), np.arange(len(order))) and bool((np.diff(order) < 0).any())


def _content(sample: Sample) -> tuple[int | None, tuple[int, ...]]:
    return sample.prompt, sample.tokens


def _plain_orders(rollout: Rollout, samples: list[Sample]) -> list[list[Sample]]:
    """As drawn; and prompt by prompt, as after a transpose."""
    drawn = sorted(samples, key=lambda sample: rollout.sequences.first_of(sample.draws[0]))
    met = {sample.prompt: position for position, sample in reversed(list(enumerate(drawn)))}
    same_call = len({int(rollout.sequences.call[sample.draws[0]]) for sample in samples}) == 1
    one_step = all(len(sample.draws) == 1 for sample in samples)
    by_prompt = sorted(drawn, key=lambda sample: met[sample.prompt])
    return [drawn, by_prompt] if same_call and one_step and _transposed(rollout) else [drawn]


def _transposed(rollout: Rollout) -> bool:
    rewards = rollout.updates[0].structure.advantages[0].rewards
    return any(value.name in ("T", "t", "transpose") and value.last_draw for value in ancestors([rewards], at_start))


@dataclass(frozen=True)
class _Consistency:
    pure: bool  # no baseline mixes prompts
    twins: int  # pairs of identical completions
    torn: int  # those of them with unequal rewards


def _consistency(owners: list[Sample], rewards: list[Sample]) -> _Consistency:
    """If the n-th of `rewards` was earned by the n-th of `owners`."""
    prompts, earned = defaultdict(set), defaultdict(list)
    for owner, slot in zip(owners, rewards, strict=True):
        prompts[slot.pool].add(owner.prompt)
        earned[_content(owner)].append(slot.reward)
    pure = all(len(found) == 1 for pool, found in prompts.items() if pool is not None)
    twins = sum(len(found) - 1 for found in earned.values())
    return _Consistency(pure, twins, sum(len(set(found)) - 1 for found in earned.values()))


def _changes_between_updates(rollout: Rollout) -> int:
    given: dict[int, set[float]] = defaultdict(set)
    updates = [update for update in rollout.updates if update.matches.exact.all()]
    for update in updates:
        if [a.value for a in update.structure.advantages] == [a.value for a in updates[0].structure.advantages]:
            for token in update.drawn[update.probe.slots[update.drawn] >= 0]:
                given[int(update.matches.draw[token])].add(int(update.probe.slots[token]))
    reused = len({rollout.sequences.first_of(draw) for draw, slots in given.items() if len(slots) > 1})
    copies = any(len(np.unique(u.matches.draw[u.drawn])) < len(u.drawn) for u in updates)
    return 0 if copies else reused
