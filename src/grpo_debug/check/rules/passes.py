"""Shared by the sampling and scoring rules: do the sampler, the scorer, the old and the reference policy agree?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from grpo_debug.check.analysis import agreement, structure
from grpo_debug.check.analysis.agreement import Agreement, Cause, Likeness
from grpo_debug.check.analysis.memory import remembered
from grpo_debug.check.analysis.run import Run, Update
from grpo_debug.check.capture.tape import Value, same_weights
from grpo_debug.check.rules.base import require


@dataclass(frozen=True)
class OtherPass:
    """Old or reference scores that differ from the policy's, though no step lies between them."""

    update: Update
    role: str
    origin: Value
    gap: float
    likeness: Likeness
    same_weights: bool | None

    @property
    def has_dropout(self) -> bool:
        return any(value.source and value.source.dropout for value in (self.origin, self.update.score))


def agreements(run: Run) -> list[tuple[Update, Agreement]]:
    if run.is_unseen:
        return []
    require(any(len(update.drawn) for update in run.leading), "the scored tokens could not be matched with any draw")
    found = [(update, match) for update in run.leading if (match := agreement.of(update))]
    require(found, "no token was scored with the same weights that drew it")
    return found


def with_cause(run: Run, *causes: Cause) -> tuple[Update, Agreement] | None:
    """The first rollout that shows one of `causes`. Raises if they could not have been seen."""
    found = agreements(run)
    shown = next(((update, match) for update, match in found if not match.causes.isdisjoint(causes)), None)
    hidden = any(match.causes and not match.visible for _, match in found)
    require(shown or not hidden, "sampler and scorer differ, and the scorer does not show its logits")
    return shown


def drawn_and_scored(match: Agreement) -> tuple[str, dict[str, float]]:
    words = f"A token drawn with probability {match.drawn:.3g} was scored as {match.scored:.3g}"
    evidence = {"drawn_probability": match.drawn, "scored_probability": match.scored}
    return words, {**evidence, "tokens_differing": match.differing, "tokens_compared": match.compared}


@remembered
def other_passes(run: Run) -> list[OtherPass]:
    return [found for update in run.leading for found in (*_old(update), *_references(run, update))]


def old_gap(update: Update) -> float:
    """How far the ratio's denominator is from both the sampler and the scorer, on unchanged weights."""
    tokens = update.fresh[np.isfinite(update.log_ratio[update.fresh])]
    if not len(tokens):
        return 0.0
    log_ratio = update.log_ratio[tokens]
    from_sampler = update.logp[tokens] - update.sequences.logp[update.matches.draw[tokens]]
    ratio = update.structure.ratios[0]
    per_token = sum(comparison.ours.size for comparison in update.structure.ratios) >= update.trained.sum()
    if not per_token and np.abs(from_sampler).max() > update.tolerance:
        return 0.0  # summed scores cannot be told from the sampler's own record
    gap = np.minimum(np.abs(log_ratio), np.abs(log_ratio - from_sampler)).max()
    longest = (
        1 if per_token or ratio.with_itself else np.sqrt(np.bincount(update.probe.slots[tokens].clip(min=0)).max())
    )
    return float(gap) if gap > update.tolerance * longest else 0.0


def _old(update: Update) -> Iterator[OtherPass]:
    if gap := old_gap(update):
        yield _compare(update, "old", update.structure.ratios[0].theirs, gap)


def _references(run: Run, update: Update) -> Iterator[OtherPass]:
    for penalty in update.penalties:
        untouched = not update.moves(0, update.score.time)
        equal = (
            same_weights(penalty.reference.source, update.score.source)
            and structure.addresses(penalty.reference) != update.policy
        )
        if not penalty.is_old and (untouched or equal) and penalty.gap and penalty.gap > update.tolerance:
            yield _compare(update, "reference", penalty.reference, penalty.gap)


def _compare(update: Update, role: str, theirs: Value, gap: float) -> OtherPass:
    origin = theirs if theirs.wide and theirs.pick is None and role == "reference" else structure.origin(theirs)
    likeness = agreement.likeness(update, theirs)
    same = same_weights(origin.source, update.score.source)
    if same and len(structure.addresses(origin)) < len(update.policy):
        same = None  # a base model under an adapter: the weights that they share prove nothing
    return OtherPass(update, role, origin, gap, likeness, same)
