"""Whether each advantage reaches the sample that earned it.

A reward is tied to its sample where the script gave it: by the tokens that the grading line had in hand, or by the
tensor arithmetic that leads to it from the draws. Order alone is never taken as evidence.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from grpo_debug.check.facts import groups, unseen
from grpo_debug.check.facts.groups import Sample
from grpo_debug.check.facts.memory import remembered
from grpo_debug.check.facts.run import Rollout, Run
from grpo_debug.check.recording.schema import DETERMINISTIC, NONE, SAME_NUMBER, Array, Grading, Place

_JUST_DRAWN = "the draws since its last result"
_PROMPT_TAIL = 4  # tokens: a grader may be given a prompt that is padded or cut otherwise


@dataclass(frozen=True)
class Tied:
    """How the rewards stand to the samples that they were given to."""

    samples: int
    misplaced: int
    how: str
    place: Place | None = None


def across_sequences(rollout: Rollout) -> int:
    """Over how many sequences one advantage is typically spread; 0 if it stays in one."""
    if rollout.updates[0].is_unseen:  # the advantages run along the tokens, and not along the rows
        per_row, rows = unseen.layout(rollout.updates[0])
        return round(rows) if min(per_row, rows) > 1.5 else 0
    draws = rollout.draws
    samples = [sample for sample in groups.of(rollout).samples if sample.sure]
    if not draws.autoregressive or not samples:
        return 0
    # Two tokens drawn by one call cannot lie in the same sequence, unless equal turns were shared out that way.
    own = [np.unique(sample.update.join.draw[sample.scored]) for sample in samples]
    reach = [max(Counter(draws.call[reached].tolist()).values()) for reached in own]
    # An episode's turns are several sequences too, but its advantage has each of them to itself.
    lanes = [set(draws.start[reached].tolist()) for reached in own]
    owners: dict[tuple[object, int], set[object]] = defaultdict(set)
    for sample, touched in zip(samples, lanes, strict=True):
        for lane in touched:
            owners[sample.update, lane].add(sample.slot)
    shared = [
        sum(len(owners[s.update, lane]) > 1 for lane in touched) for s, touched in zip(samples, lanes, strict=True)
    ]
    return next((max(counts) for counts in (reach, shared) if np.mean(np.array(counts) > 1) > 0.5), 0)


def older_than_their_samples(rollout: Rollout) -> Tied | None:
    samples = [sample for sample in groups.of(rollout).samples if sample.sure]
    early = sum(sample.slot.time < rollout.draws.time[sample.draws[0]] for sample in samples)
    is_clear = early > len(samples) / 2 and not samples[0].update.measured.guessed
    return Tied(len(samples), early, "they were computed before these samples were drawn") if is_clear else None


def changing_between_updates(rollout: Rollout) -> Tied | None:
    given: dict[int, set[int]] = defaultdict(set)
    updates = [update for update in rollout.updates if update.join.exact.all()]
    for update in updates:
        if update.measured.slots == updates[0].measured.slots:
            for token in update.drawn[update.measured.slot[update.drawn] != NONE]:
                given[int(update.join.draw[token])].add(int(update.measured.slot[token]))
    changed = len({rollout.draws.start[draw] for draw, slots in given.items() if len(slots) > 1})
    has_copies = any(len(np.unique(u.join.draw[u.drawn])) < len(u.drawn) for u in updates)
    total = len(groups.of(rollout).samples)
    return (
        Tied(total, changed, "the same sample gets different ones in different updates")
        if changed and not has_copies
        else None
    )


@remembered
def rewards(run: Run) -> Tied | None:
    """None if nothing ties them."""
    samples = [sample for rollout in run.rollouts for sample in groups.of(rollout).samples]
    if not samples or run.is_unseen:
        return None
    found = [
        (grading, tied)
        for grading in sorted(run.recording.gradings, key=lambda grading: grading.times[0])
        for tied in _by_line(run, grading)
    ]
    right = next((tied for _, tied in found if not tied.misplaced), None)
    # A later line may only file the rewards beside the wrong samples.
    wrong = next((tied for grading, tied in found if tied.misplaced and (grading.feeds_rewards or not right)), None)
    if wrong or right:
        return wrong or right
    moved_by = Counter(sample.slot.moved_by for sample in samples)
    if moved_by["others"] > len(samples) / 2:
        return Tied(len(samples), moved_by["others"], "their rewards follow the tokens of other samples")
    # A mask or a length in the reward follows its own tokens, whoever's the grade from Python is.
    is_all_tensors = not any(grading.feeds_rewards for grading in run.recording.gradings)
    if is_all_tensors and moved_by["own"] + moved_by["group"] > len(samples) / 2:
        return Tied(len(samples), 0, "redrawing a sample's tokens changes its own reward")
    return None


def _by_line(run: Run, grading: Grading) -> Iterator[Tied]:
    """A verdict for the rewards, or for each term of them, that the line can account for."""
    every = [groups.of(rollout).samples for rollout in run.rollouts]
    times, values = np.array(grading.times), np.array(grading.values)
    columns = [*dict.fromkeys(name for clues in grading.clues for name in clues), _JUST_DRAWN]
    about = [[_candidates(run, grading, times, samples, column) for samples in every] for column in columns]
    about = [column for column in about if all(found is not None for found in column)]
    total, wrong = sum(map(len, every)), []
    for term in dict.fromkeys(["", *(name for samples in every for sample in samples for name in sample.slot.terms)]):
        given = [
            np.array([s.slot.terms.get(term, np.nan) if term else s.slot.given for s in samples]) for samples in every
        ]

        def misplaced(column: list[list[Array] | None], given: list[Array]) -> int:
            return sum(_unmatched(found or [], numbers, values) for found, numbers in zip(column, given, strict=True))

        counts = [misplaced(column, given) for column in about]
        if 0 in counts:
            # It is evidence only if it would have told a shuffle.
            rolled = [np.roll(numbers, 1) for numbers in given]
            if any(misplaced(column, rolled) for column, count in zip(about, counts, strict=True) if not count):
                yield Tied(
                    total, 0, "each is the number that was given with its sample's tokens in hand", grading.place
                )
                return
        elif counts and any(map(np.ptp, filter(len, given))):
            numbers = [_of_all(rollout, term, own) for rollout, own in zip(run.rollouts, given, strict=True)]
            if not _are_its_results(numbers, values, [_window(run, times, samples) for samples in every]):
                continue
            wrong.append(min(counts))
    # Only now, as a rare reward looks like a shuffle of any other term that is nearly always 0.
    for count in wrong[:1]:
        yield Tied(total, count, "that is not the reward that was given for their tokens", grading.place)


def _of_all(rollout: Rollout, term: str, sampled: Array) -> Array:
    """Past the budget, also the rewards of the groups that were left out."""
    if not any(update.measured.whole for update in rollout.updates):
        return sampled
    slots = dict.fromkeys(slot.first or slot for slot in rollout.updates[0].measured.slots)
    return np.array([slot.terms.get(term, np.nan) if term else slot.given for slot in slots])


def _same(first: Array, second: Array | float) -> Array:
    return np.asarray(np.abs(first - second) <= SAME_NUMBER * (1 + np.abs(first)))


def _unmatched(candidates: list[Array], numbers: Array, values: Array) -> int:
    """How many samples have no result of their own that equals their number. The choosiest choose first."""
    free, count = np.ones(len(values), dtype=bool), 0
    for position in sorted(np.flatnonzero(np.isfinite(numbers)), key=lambda position: len(candidates[position])):
        equal = candidates[position][_same(values[candidates[position]], numbers[position])]
        count += not len(equal)
        free[equal[free[equal]][:1]] = False
    return count


def _are_its_results(numbers: list[Array], values: Array, windows: list[list[int]]) -> bool:
    """Each rollout's, in some order. With only two values, some stretch of any line has as many of each."""
    if len(np.unique(np.concatenate(numbers))) > 2:
        return all(_is_permuted(own, values) for own in numbers)
    own_or_stale = (windows, [windows[0], *windows[:-1]], windows[:1] * len(windows))
    return any(
        all(_is_permuted(own, values[window]) for own, window in zip(numbers, chosen, strict=True) if len(own))
        for chosen in own_or_stale
    )


def _window(run: Run, times: Array, samples: list[Sample]) -> list[int]:
    """The results that came between the samples' first draw and their advantages."""
    began = min((run.draws.time[sample.draws[0]] for sample in samples), default=0)
    return list(np.flatnonzero((times > began) & (times < max((sample.slot.time for sample in samples), default=0))))


def _is_permuted(numbers: Array, values: Array) -> bool:
    """Whether some stretch of the line's results holds exactly these numbers."""
    if len(numbers) > len(values) or not np.isfinite(numbers).all():
        return False
    sums = np.convolve(np.nan_to_num(values), np.ones(len(numbers)), "valid")
    starts = np.flatnonzero(np.abs(sums - numbers.sum()) <= SAME_NUMBER * (len(numbers) + np.abs(numbers).sum()))
    return any(_same(np.sort(values[at : at + len(numbers)]), np.sort(numbers)).all() for at in starts)


def _candidates(run: Run, grading: Grading, times: Array, samples: list[Sample], column: str) -> list[Array] | None:
    """For each sample, the results that may be about it. None if the column does not show every sample."""
    if not samples:
        return []
    draws = run.draws
    began = min(draws.time[sample.draws[0]] for sample in samples)
    window = _window(run, times, samples)
    if column == _JUST_DRAWN:
        is_random = np.array([call.method not in DETERMINISTIC for call in draws.calls])[draws.call]
        since = [max(times[n - 1] if n else 0, began - 1) for n in window]
        shown = [
            [draws.token[is_random & (draws.time > after) & (draws.time < times[n])]]
            for after, n in zip(since, window, strict=True)
        ]
    else:
        shown = [grading.clues[number].get(column, []) for number in window]
    by_clue: dict[bytes, list[int]] = defaultdict(list)
    for number, clues in zip(window, shown, strict=True):
        for clue in clues:
            by_clue[_spelt(clue)].append(number)
    contents = [_content(sample) for sample in samples]
    for shows in _WAYS[:1] if column == _JUST_DRAWN else _WAYS:
        found = {}
        for content, count in Counter(contents).items():
            found[content] = np.array(
                sorted({n for clue, numbers in by_clue.items() if shows(clue, *content) for n in numbers}), dtype=int
            )
            if len(found[content]) < count:
                break
        else:
            return [found[content] for content in contents]
    return None


def _spelt(ids: Array) -> bytes:
    return b"".join(b"<%d>" % token for token in ids.tolist())


def _content(sample: Sample) -> tuple[bytes, bytes, bytes]:
    """The end of its prompt; its tokens; and those without the last, which may be a stop token that graders drop."""
    draws, tokens = sample.update.draws, np.array(sample.tokens)
    prompt = draws.context(sample.first_draw) if draws.autoregressive else None
    before = draws.lane(sample.first_draw)[: draws.position[sample.draws[0]]]  # drawn, and not trained
    tokens = np.concatenate([draws.kept_as[before], tokens])
    return _spelt(prompt[-_PROMPT_TAIL:]) if prompt is not None else b"", _spelt(tokens), _spelt(tokens[:-1])


def _in_order(clue: bytes, whole: bytes) -> bool:
    remaining = iter(clue.split(b">"))
    return all(token in remaining for token in whole.split(b">")[:-1])


# From the strictest: the tokens alone; after their prompt; before padding; anywhere; with other text in between.
_WAYS: tuple[Callable[[bytes, bytes, bytes, bytes], bool], ...] = (
    lambda clue, prompt, whole, most: clue == whole,
    lambda clue, prompt, whole, most: bool(prompt) and (prompt + whole in clue or clue.endswith(prompt + most)),
    lambda clue, prompt, whole, most: clue.startswith(whole) or clue == most,
    lambda clue, prompt, whole, most: whole in clue or (bool(most) and clue.endswith(most)),
    lambda clue, prompt, whole, most: _in_order(clue, most or whole),
)
