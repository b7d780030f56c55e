"""Samples, and the groups that share a baseline, as found by changing one reward at a time."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from grpo_debug.check.analysis import advantages, unseen
from grpo_debug.check.analysis.advantages import Advantage
from grpo_debug.check.analysis.memory import remembered
from grpo_debug.check.analysis.replay import Replay, UnknownError, as_array, like
from grpo_debug.check.analysis.run import Rollout
from grpo_debug.check.capture.tape import Array, Value


@dataclass(eq=False)
class Sample:
    """The tokens that get one advantage: as a rule, one completion."""

    advantage: Advantage
    element: int
    value: float
    reward: float
    draws: list[int]
    tokens: tuple[int, ...]
    sure: bool
    exact: bool
    pool: Hashable | None = None  # equal among samples that share a baseline
    rank: tuple[int, int] = (0, 0)  # where its reward stands among all the rewards
    prompt: int | None = None


@dataclass(eq=False)
class Groups:
    samples: list[Sample]
    unweighted: int  # prompts whose scored samples all got a constant 0, by a branch of the script
    by_pool: dict[Hashable, list[Sample]] = field(default_factory=dict)
    by_prompt: dict[int, list[Sample]] = field(default_factory=dict)

    @property
    def baselines(self) -> list[list[Sample]]:
        """The groups as the script sees them, or by prompt where it takes no baseline."""
        return list((self.by_pool or self.by_prompt).values())

    @property
    def size(self) -> int:
        return Counter(map(len, self.baselines)).most_common(1)[0][0] if self.baselines else 0


def tied(members: list[Sample]) -> bool:
    first = members[0]
    if any(member.reward != first.reward for member in members):
        return False
    centring = first.advantage.centring
    if centring is None or centring.result.size != first.advantage.value.size:
        return True
    # Only the trained members are known, so see that the baseline agrees.
    return bool(abs(as_array(centring.result.data).ravel()[first.element]) <= 0.02 * abs(first.reward) + 1e-9)


@remembered
def of(rollout: Rollout) -> Groups:
    found: dict[tuple[Value, int], Sample] = {}
    constant: list[int] = []
    scored_after: dict[Sample, Array] = {}  # prompts, where no draw shows them
    sequences = rollout.sequences
    for update in rollout.updates:
        probe, matches = update.probe, update.matches
        owners = [owner for advantage in update.structure.advantages for owner in _owners(advantage)]
        members: dict[tuple[Advantage, int], list[int]] = defaultdict(list)
        known_tokens = np.flatnonzero(update.trained) if update.is_unseen else update.drawn
        for token in known_tokens[probe.slots[known_tokens] >= 0].tolist():
            members[owners[probe.slots[token]]].append(token)
        for (advantage, element), tokens in members.items():
            if (advantage.value, element) in found:
                continue
            final = advantage in update.structure.advantages
            value = probe.advantage[tokens[0]] if final else as_array(advantage.value.data).ravel()[element]
            draws = matches.draw[tokens].tolist()
            found[advantage.value, element] = Sample(
                advantage,
                element,
                float(value),
                _reward(advantage, element),
                draws,
                tuple((update.token[tokens] if update.is_unseen else sequences.token[draws]).tolist()),
                bool(matches.sure[tokens[0]]),
                bool(matches.exact[tokens].all()),
            )
            if update.is_unseen and (prompt := unseen.prompt_of(update, tokens)) is not None:
                scored_after[found[advantage.value, element]] = prompt
        if update.structure.guessed or probe.unit.any() or not update.has_signal:
            constant += matches.draw[(matches.draw >= 0) & (probe.slots == -1)].tolist()

    samples = sorted(found.values(), key=lambda sample: (sample.advantage.value.time, sample.element))
    _assign_pools(samples)
    _rank_by_first_appearance(samples)
    known = [sample for sample in samples if sample.sure and sequences.knows_prompt(sample.draws[0])]
    others = sorted({sequences.first_of(draw) for draw in constant}) if sequences.autoregressive else []
    labels = sequences.prompts([sequences.first_of(sample.draws[0]) for sample in known] + others)
    if scored_after:
        known, labels = list(scored_after), unseen.labels(list(scored_after.values()))
    groups = Groups(samples, len(set(labels[len(known) :]) - set(labels[: len(known)])))
    for sample, label in zip(known, labels, strict=False):
        sample.prompt = label
        groups.by_prompt.setdefault(label, []).append(sample)
    for sample in samples:
        if sample.pool is not None:
            groups.by_pool.setdefault(sample.pool, []).append(sample)
    return groups


def _owners(advantage: Advantage) -> list[tuple[Advantage, int]]:
    """For each entry, the advantage that defines its group: the earlier one, if this only whitens the batch."""
    own = [(advantage, element) for element in range(advantage.value.size)]
    if not advantage.earlier or not advantage.centring or advantage.centring.average.size > 1:
        return own
    if advantage.rewards.size != len(own):
        return own
    stages = advantage.earlier
    serial = np.arange(1.0, sum(stage.value.size for stage in stages) + 1)
    parts = np.split(serial, np.cumsum([stage.value.size for stage in stages])[:-1])
    trial = Replay([advantage.rewards]).run(
        {stage.value: like(stage.value, part) for stage, part in zip(stages, parts, strict=True)}
    )
    seen = as_array(trial[advantage.rewards]).ravel()
    if not np.isin(seen, [0, *serial]).all():
        return own
    earlier = [(stage, element) for stage in stages for element in range(stage.value.size)]
    return [earlier[int(number) - 1] if number else fallback for number, fallback in zip(seen, own, strict=True)]


def _reward(advantage: Advantage, element: int) -> float:
    rewards = as_array(advantage.rewards.data)
    shape = advantage.centring.result.shape if advantage.centring else advantage.value.shape
    if rewards.size != advantage.value.size:
        rewards = np.broadcast_to(rewards, shape if np.prod(shape) == advantage.value.size else advantage.value.shape)
    return float(rewards.ravel()[element])


def _assign_pools(samples: list[Sample]) -> None:
    by_rewards: dict[Value, list[Sample]] = defaultdict(list)
    for sample in samples:
        centring = sample.advantage.centring
        sample.rank = (sample.advantage.value.time, sample.element)
        if centring is None or centring.result.size != sample.advantage.value.size:
            continue
        rewards = max(centring.shared, key=lambda value: (value.size, value.time))
        if rewards.size > 1 and rewards.floating:
            by_rewards[rewards].append(sample)
        elif centring.average.size == 1:
            sample.pool = centring.average
        else:
            by_rewards[centring.average].append(sample)
    for rewards, members in by_rewards.items():
        _probe_pools(rewards, members)
    _join_recomputed([sample for sample in samples if isinstance(sample.pool, Value)])


def _join_recomputed(samples: list[Sample]) -> None:
    """Among floats, one mean may be computed several times over; or each sample's from the others' rewards."""
    for with_own in (False, True):
        by_inputs: dict[tuple[int, ...], list[Sample]] = defaultdict(list)
        for sample in samples:
            centring = sample.advantage.centring
            if centring and centring.average is sample.pool and all(not part.shape for part in centring.average.inputs):
                averaged = [*centring.average.inputs, *([centring.rewards] if with_own else [])]
                by_inputs[tuple(sorted(map(id, averaged)))].append(sample)
        # Equal constants are one object, so two true groups of them can have the same inputs. Those stay apart.
        for inputs, members in by_inputs.items():
            if len(set(inputs)) == len(inputs) >= max(len(members), 4):
                for member in members:
                    member.pool = members[0].pool


def _rank_by_first_appearance(samples: list[Sample]) -> None:
    """The rewards may have been transposed or regrouped before they were centred."""
    centred = list(dict.fromkeys(sample.advantage for sample in samples if sample.advantage.centring))
    roots = sorted(advantages.first_rewards(centred), key=lambda value: value.time)
    if not roots or any(
        s.advantage.rewards.size != s.advantage.value.size or not s.advantage.centring for s in samples
    ):
        return
    serial = np.arange(1.0, sum(root.size for root in roots) + 1)
    parts = np.split(serial, np.cumsum([root.size for root in roots])[:-1])
    replay = Replay([advantage.rewards for advantage in centred], lambda value: value.time < roots[0].time)
    try:
        trial = replay.run({root: like(root, part) for root, part in zip(roots, parts, strict=True)})
    except UnknownError:  # they are filtered by value on the way
        return
    seen = [float(as_array(trial[sample.advantage.rewards]).ravel()[sample.element]) for sample in samples]
    if np.isin(seen, serial).all() and len(set(seen)) == len(seen):
        for sample, number in zip(samples, seen, strict=True):
            sample.rank = (0, int(number))


def _probe_pools(rewards: Value, samples: list[Sample]) -> None:
    centrings = [sample.advantage.centring for sample in samples if sample.advantage.centring]
    replay = Replay({centring.result for centring in centrings}, lambda value: value.time <= rewards.time)

    def read(entries: Array, own: bool = False) -> Array:
        trial = replay.run({rewards: like(rewards, entries)})
        tables = {
            c.result: np.broadcast_to(as_array(trial[c.rewards if own else c.result]), c.result.shape).ravel()
            for c in centrings
        }
        return np.array([tables[c.result][sample.element] for c, sample in zip(centrings, samples, strict=True)])

    serial = np.arange(1.0, rewards.size + 1)
    entry = read(serial, own=True) / read(np.ones(rewards.size), own=True) - 1
    traced = np.isfinite(entry).all() and np.abs(entry - np.rint(entry)).max() < 1e-3 and np.ptp(entry) > 0
    entry = np.rint(entry) if traced else np.full(len(samples), -1)
    base = np.random.default_rng(0).uniform(0.1, 0.9, rewards.size)
    before = read(base)
    covered = np.zeros(rewards.size, dtype=bool)
    for index in np.unique(entry).astype(int) if traced else range(rewards.size):
        if covered[index]:
            continue
        changed = (
            np.abs(read(base + np.where(serial == index + 1, 0.5 * (base < 0.5) - 0.5 * (base >= 0.5), 0)) - before)
            > 1e-6
        )
        for position in np.flatnonzero(changed | (entry == index)):
            samples[position].pool = (rewards, int(index))
            if traced:
                covered[int(entry[position])] = True
    for sample, index in zip(samples, entry.astype(int).tolist(), strict=True):
        if traced:
            sample.rank = (rewards.time, index)
