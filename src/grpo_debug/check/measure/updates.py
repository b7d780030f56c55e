"""Measures one update: the weight of each token, taken apart into its factors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from grpo_debug.check.capture.grades import Line
from grpo_debug.check.capture.sites import Frame
from grpo_debug.check.capture.tape import Backward, Value, ancestors
from grpo_debug.check.measure import (
    gradient,
    lineage,
    numerics,
    penalties,
    places,
    response,
    rewards,
    structure,
    suspects,
    ties,
    tokens,
)
from grpo_debug.check.measure.advantages import has_arrived
from grpo_debug.check.measure.notes import Notes
from grpo_debug.check.measure.probe import Probe
from grpo_debug.check.measure.replay import as_array, at_start
from grpo_debug.check.measure.slots import SlotBook
from grpo_debug.check.measure.structure import Structure
from grpo_debug.check.model import TensorRole, statistic
from grpo_debug.check.recording import schema
from grpo_debug.check.recording.schema import NONE, Array, Grading, Ratio, Step, Update, excuse

T = TypeVar("T")


class UpdateMeter:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self.slots = SlotBook(notes)
        self.feeding: set[Line] = set()  # the lines whose floats were followed into rewards
        self.landmarks: dict[Frame, str] = {}  # for the sentinel
        self.by_row: list[Grading] = []
        self._traced: set[int] = set()  # advantages whose rewards were followed back, by their times
        self._penalties: dict[object, schema.Penalty | None] = {}
        self._probed_in_depth: set[object] = set()  # forms of loss

    def measure(self, found: Structure, backwards: list[Backward], steps: list[Step], guards: list[Value]) -> Update:
        notes, probe = self._notes, Probe(found, backwards)
        unknown: dict[str, str] = {}

        def attempt(part: str, find: Callable[[], T]) -> T | None:
            try:
                return find()
            except Exception as error:
                unknown[part] = excuse(error)
                return None

        marked = {"centring": [a.centring.result for a in found.advantages[:1] if a.centring]}
        marked["ratio"] = [ratio.result for ratio in found.ratios[:1] if not ratio.with_itself]
        for role, values in marked.items():
            self.landmarks |= {frame: role for value in values if value.site and (frame := value.site.innermost)}
        draw, traced = lineage.trace(found.scores)
        update = Update(
            backwards=[
                schema.Backward(notes.at(b.site), b.time, b.ran and b.finite_gradients, b.stale) for b in backwards
            ],
            steps=steps,
            scores=[tokens.score(score, notes, found.normalised) for score in found.scores],
            slots=self.slots.of(found.advantages),
            guessed=found.guessed,
            is_weighted=bool(found.products),
            weight=probe.read({}).weights,
            idle=probe.read(probe.advantages(0.0)).weights,
            resting=probe.idle.weights,
            unit=probe.unit,
            advantage=probe.advantage,
            slot=probe.slots,
            blended=probe.blended,
            micro_batch=_micro_batches(found, backwards),
            draw=draw,
            traced=traced,
            places=notes.places(**places.in_loss(found, backwards[0].loss), **suspects.in_loss(found)),
            selection=_selection(found),
            broadcast=_outer_product(found),
            unknown=unknown,
            arrived=found.guessed and all(map(has_arrived, found.advantages)),
        )
        update.correction = attempt("correction", probe.correction)
        ids = found.scores[0].pick.index if found.scores[0].pick else None
        update.places |= notes.places(
            correction=places.first(found.corrections), replaced=ids and places.replacement(ids)
        )
        update.ratio = attempt("ratio", lambda: self._ratio(probe)) if found.ratios else None
        update.penalties = attempt("penalties", lambda: penalties.find(probe, notes, self._penalties)) or []
        update.gradient = attempt("gradient", lambda: gradient.account(probe, update.scores, update.weight, notes))
        update.blowup = attempt("blowup", lambda: numerics.blowup(found, backwards, notes))
        attempt("rewards", lambda: self._follow_rewards(found, update))
        form = (backwards[0].site, len(found.ratios) > 0, any(slot.formula.divides for slot in update.slots))
        if form not in self._probed_in_depth:
            update.response = attempt("response", lambda: response.measure(probe, guards)) if found.ratios else None
            update.correction_has_floor = bool(attempt("floor", probe.correction_has_floor))
            update.tie = attempt("tie", lambda: ties.probe(found, guards, self.slots.formula))
            update.roles = list(self._roles(found, backwards[0].loss))
            if update.has_both_signs:
                self._probed_in_depth.add(form)
        return update

    def _ratio(self, probe: Probe) -> Ratio:
        found = probe.structure
        ratios = found.ratios
        # With two denominators, the one nearest the loss is the ratio's; the other is an importance weight's.
        ratio = [c for c in ratios if c.result.site == ratios[-1].result.site] if found.factors > 1 else ratios
        log_ratio = probe.log_ratios(ratio)
        differs = bool(np.abs(np.nan_to_num(log_ratio[probe.unit != 0])).max(initial=0) > schema.SAME_LOGP)
        old = ratio[0].theirs
        is_own = not structure.addresses(structure.origin(old)).isdisjoint(found.policy) or not found.policy
        return Ratio(
            old=penalties.other_policy(
                found, old, differs and not ratio[0].with_itself, self._notes, ratio[0].with_itself
            ),
            log_ratio=log_ratio,
            with_itself=ratio[0].with_itself,
            attached=old.requires_grad and is_own,
            of_probabilities=ratio[0].of_probabilities,
            is_quotient=ratio[0].result.name == "div",
            per_token=sum(comparison.ours.size for comparison in ratio) >= int(np.count_nonzero(probe.unit)),
            factors=found.factors,
        )

    def _follow_rewards(self, found: Structure, update: Update) -> None:
        staged = all(advantage.earlier for advantage in found.advantages) and any(s.first for s in update.slots)
        advantages = [e for advantage in found.advantages for e in advantage.earlier] if staged else found.advantages
        slots = self.slots.of(advantages)
        position = {slot: number for number, slot in enumerate(slots)}
        owner = np.array([position.get(slot.first or slot, NONE) for slot in update.slots] + [NONE])[update.slot]
        known = (owner != NONE) & (update.draw != NONE)
        is_new = any(slots[number].moved_by is None for number in np.unique(owner[known]))
        if is_new and any(advantage.rewards.last_draw for advantage in advantages):
            rewards.note_dependence(advantages, slots, owner[known], update.draw[known])
        if not {advantage.value.time for advantage in advantages} <= self._traced:
            self._traced.update(advantage.value.time for advantage in advantages)
            if not known.any() or all(slot.moved_by is None for slot in slots):
                self.by_row += rewards.graded_by_row(advantages, self._notes)
            rewards.note_shifts(advantages, slots)
            behind = rewards.behind(advantages)
            self.feeding.update(line for value in behind for line in value.graded)
            moved = places.first(v for v in reversed(behind) if v.name in ("sort", "roll", "flip") and v.floating)
            update.places |= self._notes.places(rewards_moved=moved, samples_moved=places.samples_reordered(found))
            update.places |= self._notes.places(
                erased=rewards.note_terms(advantages, slots), filled=rewards.note_missing(advantages, slots)
            )

    def _roles(self, found: Structure, loss: Value) -> Iterator[TensorRole]:
        advantage, ratio = found.advantages[0], next(iter(found.ratios), None)
        references = [c.theirs for c in found.comparisons if c not in found.ratios][:1]
        roles: list[tuple[str, Value | None]] = [
            ("rewards", advantage.rewards if advantage.centring or advantage.divisor else None),
            ("baseline", advantage.centring.average if advantage.centring else None),
            ("divisor", advantage.divisor),
            ("advantages", advantage.value),
            ("new scores", found.scores[0]),
            ("old scores", ratio.theirs if ratio else None),
            ("new against old", ratio.result if ratio else None),
            *(("reference", structure.origin(reference)) for reference in references),
            ("surrogate", places.first(found.products)),
            ("loss", loss),
        ]
        return (role_of(role, value) for role, value in roles if value is not None)


def role_of(role: str, value: Value) -> TensorRole:
    entries = np.zeros(0) if value.data is None else as_array(value.data).ravel()
    low, mean, high = (statistic(function, entries[np.isfinite(entries)]) for function in (np.min, np.mean, np.max))
    return TensorRole(
        role, list(value.shape), low, mean, high, next(iter(value.site.locations() if value.site else ()), None)
    )


def _micro_batches(found: Structure, backwards: list[Backward]) -> Array:
    """One for each backward pass; under a single one, one for each pass of the network."""
    batch = np.arange(len(found.scores))
    for number, backward in enumerate(backwards if len(backwards) > 1 else ()):
        reached = set(ancestors([backward.loss], lambda value: value.pick is not None))
        batch[[score in reached for score in found.scores]] = number
    return np.repeat(batch, [score.size for score in found.scores])


def _selection(found: Structure) -> schema.Selection | None:
    """What a mask looks at, beside the tokens themselves."""
    masks = [mask for _, mask, is_mask in places.multipliers(found) if is_mask]
    since = min(advantage.rewards.time for advantage in found.advantages)
    behind = ancestors(masks, lambda value: at_start(value) or value.source is not None)
    if any(value.source is not None and value.draw is None and value.time > since for value in behind):
        return "the policy's own probabilities"
    return "chance" if any(value.noisy and value.floating and value.time > since for value in behind) else None


def _outer_product(found: Structure) -> list[tuple[int, ...]]:
    grown = places.first(v for v in found.products if all(v.size > parent.size > 1 for parent in v.inputs))
    return [*(parent.shape for parent in grown.inputs), grown.shape] if grown else []
