"""How a loss weighs its samples against each other, measured from their gradients."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from grpo_debug.check.analysis.memory import remembered
from grpo_debug.check.analysis.run import Update
from grpo_debug.check.capture.tape import Array, ancestors

_EVEN, _LEAST_SCALER_POWER = 1.02, 7


@dataclass(frozen=True)
class Averaging:
    form: str
    uneven: float | None = None  # the most that one micro-batch's samples outweigh another's
    sizes: tuple[int, ...] = ()  # samples in each micro-batch
    tokens: tuple[int, ...] = ()
    slots: tuple[frozenset[int], ...] = ()


def _spread(weights: Array) -> float:
    return float(weights.max() / weights.min())


@remembered
def of(update: Update) -> Averaging:
    slots, unit = update.probe.slots, np.abs(update.probe.unit)
    tokens = np.flatnonzero(slots >= 0)
    if not len(tokens):
        return Averaging("unknown")
    lengths = np.bincount(slots[tokens])[slots[tokens]]
    by_token, by_sequence = unit[tokens], unit[tokens] * lengths
    if _spread(by_token) < _EVEN:
        if lengths.max() == 1:
            return Averaging("over tokens" if update.sequences.autoregressive else "over samples")
        if _spread(by_sequence) < _EVEN:
            return Averaging("over tokens, in sequences of equal length")
        power = np.log2(by_token.sum())  # a loss scaler multiplies by a large power of 2
        is_mean = abs(power) < 0.015 or (power > _LEAST_SCALER_POWER and abs(power - round(power)) < 1e-4)
        return Averaging("over tokens" if is_mean else "over tokens, by a fixed divisor")
    if _spread(by_sequence) < _EVEN:
        return Averaging("within each sequence, then over sequences")
    parts = _micro_batches(update, tokens)
    forms = [weights for weights in (by_token, by_sequence) if all(_spread(weights[part]) < _EVEN for part in parts)]
    if len(parts) < 2 or not forms:
        return Averaging("with weights of its own")
    return Averaging(
        "within each micro-batch",
        min(_spread(weights) for weights in forms),
        tuple(len(np.unique(slots[tokens[part]])) for part in parts),
        tuple(int(part.sum()) for part in parts),
        tuple(frozenset(slots[tokens[part]].tolist()) for part in parts),
    )


def is_discarded(update: Update, following: Update) -> bool:
    """Its sound gradient was cleared unused, and the same line went on with other samples."""
    if update.steps or not update.has_finite_gradients:
        return False
    ours, theirs = (set(each.matches.draw[each.drawn].tolist()) for each in (update, following))
    return update.backwards[0].site == following.backwards[0].site and len(ours - theirs) > len(ours) / 2


def _micro_batches(update: Update, tokens: Array) -> list[Array]:
    """One for each backward pass; under a single one, one for each pass of the network."""
    scores = update.structure.scores
    batch = np.arange(len(scores))
    if len(update.backwards) > 1:
        for number, backward in enumerate(update.backwards):
            reached = set(ancestors([backward.loss], lambda value: value.pick is not None))
            batch[[score in reached for score in scores]] = number
    of_token = batch[update.owner[tokens]]
    parts = [of_token == number for number in np.unique(of_token)]
    slots = update.probe.slots[tokens]
    whole = sum(len(np.unique(slots[part])) for part in parts) == len(np.unique(slots))
    return parts if whole else []  # passes that split a sequence are its time steps
