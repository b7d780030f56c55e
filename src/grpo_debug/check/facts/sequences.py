"""The samples of a run as a person would read them: by prompt, each with its tokens up to where it ended."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from grpo_debug.check.facts import endings, groups
from grpo_debug.check.facts.draws import Draws
from grpo_debug.check.facts.run import Rollout, Run
from grpo_debug.check.recording.engines import FINISHES
from grpo_debug.check.recording.schema import DETERMINISTIC, NONE, Array, Slot
from grpo_debug.samples.model import Group, Sample


def stop_tokens(run: Run) -> set[int]:
    """Those that the loss's mask ends on, and those after which the sampler pads."""
    seen, draws = endings.stops(run) if run.rollouts else None, run.draws
    if seen or not draws.autoregressive:
        return seen.tokens if seen else set()
    before = draws.previous[draws.overridden & (draws.previous != NONE)]
    ids, counts = np.unique(draws.token[before[~draws.overridden[before]]], return_counts=True)
    return {int(ids[counts.argmax()])} if len(ids) and counts.max() > max(counts.sum() / 2, 1) else set()


def _never_learns(run: Run) -> bool:
    """It trains on what it draws, or tries to, and gets no gradient. Supervised training draws only to evaluate."""
    later = [step for step in run.recording.steps if run.draws.calls and step.time > run.draws.calls[0].time]
    return bool(later or run.recording.tie_tests) and not any(step.with_gradient for step in later)


def of(run: Run, stops: Collection[int], has_tokenizer: bool) -> tuple[list[Group], dict[Sample, Slot]]:
    """Where no loss was recognised, every batch of text that was drawn at random counts."""
    if run.is_unseen or not (run.rollouts or _never_learns(run)):
        return [], {}
    found: list[Group] = []
    slots: dict[Sample, Slot] = {}
    draws, is_text = run.draws, run.draws.autoregressive or has_tokenizer
    batches: list[tuple[Array, Rollout | None]] = [
        (draws.batch == rollout.updates[0].batch, rollout)
        for rollout in run.rollouts
        if rollout.updates[0].batch != NONE
    ]
    if not batches and is_text:
        is_random = np.array([call.method not in DETERMINISTIC for call in draws.calls], dtype=bool)[draws.call]
        steps_before = np.searchsorted([step.time for step in run.recording.steps], draws.time)
        batches = [(is_random & (steps_before == count), None) for count in np.unique(steps_before[is_random])]
    for step, (batch, rollout) in enumerate(batches, 1):
        found += _groups(draws, batch, rollout, step, stops, slots, is_text)
    is_told = any(call.finishes is not None and call.finishes.any() for call in draws.calls)
    _mark_truncated(run.draws, [sample for group in found for sample in group.samples] if stops and not is_told else [])
    return found, slots


def _groups(
    draws: Draws,
    batch: Array,
    rollout: Rollout | None,
    step: int,
    stops: Collection[int],
    slots: dict[Sample, Slot],
    is_text: bool,
) -> Iterator[Group]:
    trained = {s.first_draw: s for s in groups.of(rollout).samples if s.sure} if rollout else {}
    is_trained = endings.trained_draws(rollout) if rollout else np.zeros(len(draws), dtype=bool)
    starts = np.flatnonzero(batch & (draws.previous == NONE)).tolist() if is_text else []
    # What another line drew is evaluation.
    lines = {draws.calls[draws.call[start]].places.get("at") for start in trained}
    is_whole = all(len(set(draws.start[sample.draws].tolist())) == 1 for sample in trained.values())
    others = [s for s in starts if is_whole and (not lines or draws.calls[draws.call[s]].places.get("at") in lines)]
    found: dict[object, Group] = {}
    pools: dict[object, object] = {}
    for start in sorted({*trained, *others}):
        own, context = trained.get(start), draws.context(start)
        prompt = context.tolist() if context is not None and context.dtype.kind != "f" else []
        drawn = own.draws if own and not (is_text and is_whole) else _ended(draws, start, is_trained, stops)
        sample = Sample(ids=draws.token[drawn].tolist(), draws=drawn.tolist())
        sample.ending = "stop" if sample.ids[-1] in stops else "unknown"
        if (finishes := draws.calls[draws.call[drawn[-1]]].finishes) is not None and sample.ending != "stop":
            sample.ending = FINISHES[finishes[draws.row[drawn[-1]]]]
        key: object = (tuple(prompt), None) if prompt and is_text else own and own.prompt
        if own:
            sample.reward, sample.advantage, slots[sample] = own.slot.given, own.value, own.slot
            if pools.setdefault(key, own.slot.pool) is not own.slot.pool:  # the same prompt, in another group
                key = key, own.slot.pool
        found.setdefault(key, Group(step, [], prompt_ids=prompt)).samples.append(sample)
    yield from found.values()


def _ended(draws: Draws, start: int, is_trained: Array, stops: Collection[int]) -> Array:
    """A sampler draws on for finished rows. No trained token is past the end, whatever came before it."""
    lane = draws.lane(start)
    least = int(np.flatnonzero(is_trained[lane]).max(initial=0))
    ends = np.isin(draws.token[lane], list(stops)) | np.append(draws.overridden[lane[1:]], True)
    return lane[: least + int(ends[least:].argmax()) + 1]


def _mark_truncated(draws: Draws, samples: list[Sample]) -> None:
    """The limit is on the new tokens, or on those and the prompt."""
    sizes = np.array([(len(s.ids), len(s.ids) + _width(draws, s.draws[0])) for s in samples]).reshape(-1, 2)
    for sample, is_longest in zip(samples, (sizes == sizes.max(0, initial=0)).any(1), strict=True):
        if is_longest and sample.ending != "stop" and draws.next[sample.draws[-1]] == NONE:
            sample.ending = "limit"


def _width(draws: Draws, start: int) -> int:
    context = draws.context(start)
    return 0 if context is None else len(context)
