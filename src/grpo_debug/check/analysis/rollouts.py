"""Cuts a period into updates, and decides which rollout they belong to and whether its sampler was seen."""

from __future__ import annotations

import numpy as np

from grpo_debug.check.analysis import structure
from grpo_debug.check.analysis.replay import as_array
from grpo_debug.check.analysis.run import Rollout, Run, Update
from grpo_debug.check.analysis.sequences import Sequences
from grpo_debug.check.analysis.structure import Structure
from grpo_debug.check.capture import kinds
from grpo_debug.check.capture.draws import RANKED
from grpo_debug.check.capture.tape import Backward, Draw, Period, Step, Value

_PERIODS_RECALLED = 20  # whose draws a replay buffer may still hold
_MOST_UPDATES = 32  # analysed in each rollout

Batch = tuple[list[Backward], list[Step]]


def add(run: Run, period: Period) -> None:
    batches = _batches(period)
    updates = _updates(run, period, batches[:_MOST_UPDATES])
    if period.draws and (not run.rollouts or run.is_unseen) and _came_from_elsewhere(updates):
        period.draws, run.has_other_draws = [], True
        updates = _updates(run, period, batches[:_MOST_UPDATES])
    if period.draws:
        # Weighted supervised training looks the same, except that its tokens were never drawn.
        updates = [update for update in updates if not update.structure.guessed or _share_drawn([update]) > 0.3]
        if updates and run.is_unseen:  # that was a warm-up, and the run begins here
            run.rollouts, run.steps[:] = [], []
    else:
        updates = [update for update in updates if _needs_no_draws(update.structure)]
    if period.draws or updates:
        run.periods = [*run.periods[-_PERIODS_RECALLED:], period]
        run.steps += period.steps
    if period.draws and updates:
        run.rollouts.append(Rollout(period, updates, len(updates) + max(len(batches) - _MOST_UPDATES, 0)))
    for update in updates if not period.draws else ():
        _add_unseen(run, update)


def trains_on_other_samples(run: Run, period: Period) -> bool:
    """For a period that is still open: whether its draws were only an evaluation, or a sample to print."""
    return (not run.rollouts or run.is_unseen) and _came_from_elsewhere(_updates(run, period, _batches(period)[:1]))


def _updates(run: Run, period: Period, batches: list[Batch]) -> list[Update]:
    ends = period.draws[:1] + period.draws[-1:]
    sampling = {address for call in ends for address in structure.addresses(call.weights)}
    losses = []
    for backwards, steps in batches:
        stepped = {address for step in steps for address in step.with_gradient}
        if found := structure.read([backward.loss for backward in backwards], stepped, sampling):
            losses.append((backwards, found, steps))

    def matched_with(calls: list[Draw]) -> list[Update]:
        sequences = Sequences(calls if losses else [])
        return [Update(period, *loss, run.steps, sequences) for loss in losses]

    updates, earlier = matched_with(period.draws), [call for past in run.periods for call in past.draws]
    if updates and earlier and period.draws and period.draws[0].method != RANKED and _share_drawn(updates) < 0.98:
        recalled = matched_with(earlier + period.draws)  # a replay buffer, or an evaluation between epochs
        return recalled if _share_drawn(recalled) > max(_share_drawn(updates) + 0.05, 0.9) else updates
    return updates


def _came_from_elsewhere(updates: list[Update]) -> bool:
    """Whether the draws cannot be where a policy gradient's samples came from, however faulty the script."""
    if not updates or not _needs_no_draws(updates[0].structure) or updates[0].period.draws[0].method == RANKED:
        return False
    update = updates[0]
    drawn, draws, trained = update.drawn, update.matches.draw[update.drawn], max(int(update.trained.sum()), 1)
    values = update.logp[drawn], update.logp[drawn] - update.log_ratio[drawn]
    agrees = np.any([np.abs(value - update.sequences.logp[draws]) < update.tolerance for value in values], axis=0)
    if update.matches.exact[drawn].any() or agrees.sum() > trained / 2:
        return False
    distinct, samples = len(np.unique(draws)), len(np.unique(update.probe.slots[update.probe.slots >= 0]))
    is_chance = len(drawn) < 0.3 * trained and distinct < 0.3 * len(update.sequences)
    return distinct < max(samples, len(drawn)) / 2 or is_chance


def _add_unseen(run: Run, update: Update) -> None:
    """With no draws to go by, a rollout lasts until rewards are used that were made after its first update."""
    last = run.rollouts[-1] if run.rollouts else None
    made = max(_unshaped(advantage.rewards).time for advantage in update.structure.advantages)
    if last and last.update_count < _MOST_UPDATES and made < last.updates[0].backwards[-1].time:
        run.rollouts[-1] = Rollout(last.period, [*last.updates, update], last.update_count + 1)
    else:
        run.rollouts.append(Rollout(update.period, [update], 1))


def _unshaped(value: Value) -> Value:
    while value.name in kinds.COPIES and len(value.inputs) == 1 and value.inputs[0].size == value.size:
        value = value.inputs[0]
    return value


def _needs_no_draws(found: Structure) -> bool:
    """Whether a loss is a policy gradient by its own form. A supervised loss has no weights below 0."""
    weights = (as_array(advantage.value.data) for advantage in found.advantages)
    return bool(found.products) and (not found.guessed or bool(found.ratios) or any((w < 0).any() for w in weights))


def _share_drawn(updates: list[Update]) -> float:
    """Over the first and the last update, which is enough to tell and spares measuring the rest yet."""
    ends = {updates[0], updates[-1]}
    sure = sum(int(update.matches.sure[update.drawn].sum()) for update in ends)
    return sure / max(sum(int(update.trained.sum()) for update in ends), 1)


def _batches(period: Period) -> list[Batch]:
    batches: list[Batch] = []
    events: list[Backward | Step] = [*period.backwards, *period.steps]
    for event in sorted(events, key=lambda event: event.time):
        if isinstance(event, Step):
            if batches:
                batches[-1][1].append(event)
        elif batches and not batches[-1][1] and not _starts_over(batches[-1][0][-1], event):
            batches[-1][0].append(event)
        else:
            batches.append(([event], []))
    return batches


def _starts_over(last: Backward, backward: Backward) -> bool:
    """A skipped step leaves two updates side by side; the gradients were cleared between them."""
    return backward.after_clearing or not last.ran
