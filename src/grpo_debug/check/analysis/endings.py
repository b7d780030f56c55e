"""Which drawn tokens are trained, which trained tokens were never drawn, and where sequences stop."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from grpo_debug.check.analysis.memory import remembered
from grpo_debug.check.analysis.run import Rollout, Run, Update
from grpo_debug.check.capture.tape import Array

_MOST_STOP_IDS = 3


@dataclass
class Strays:
    """Trained tokens that the policy did not draw."""

    update: Update
    before: int = 0
    between: int = 0
    after: int = 0
    penalised: int = 0  # by the KL term alone
    total: int = 0
    tokens: Counter[int] = field(default_factory=Counter)
    altered: list[tuple[list[int], list[int]]] = field(default_factory=list)  # drawn and scored ids that differ

    @property
    def count(self) -> int:
        return self.before + self.between + self.after


@dataclass
class Stops:
    tokens: set[int]  # the ids that end a sequence
    ended: int  # how many sequences they ended
    dropped: bool = False  # they get no gradient
    overrun: int = 0  # trained tokens that were drawn after one


def _rows(update: Update) -> list[Array]:
    """The trained tokens of each sample, in order."""
    tokens = np.flatnonzero(update.probe.slots != -1)
    slots = update.probe.slots[tokens]
    sample = np.where(slots >= 0, slots, -1 - update.owner[tokens])
    order = np.argsort(sample, kind="stable")
    return np.split(tokens[order], np.flatnonzero(np.diff(sample[order])) + 1)


@remembered
def strays(update: Update) -> Strays:
    found = Strays(update, total=int(update.trained.sum()))
    draws, sequences = update.matches.draw, update.sequences
    matched = np.zeros(len(sequences) + 1, dtype=bool)
    matched[draws] = matched[-1] = True
    matched[:-1] |= sequences.overridden
    disagrees = np.abs(update.logp - sequences.logp[draws]) > update.tolerance
    for row in _rows(update):
        inside = np.flatnonzero(draws[row] >= 0)
        loose = np.flatnonzero(draws[row] < 0)
        found.tokens.update(update.token[row[loose]].tolist())
        first, last = (inside[0], inside[-1]) if len(inside) else (-1, -1)
        found.before += int((loose < first).sum())
        found.after += int((loose > last).sum())
        found.between += int(((loose > first) & (loose < last)).sum())
        if (
            update.matches.exact[row].all()
            or not sequences.autoregressive
            or not np.isin(row[inside], update.fresh).all()
        ):
            continue
        # Drawn tokens are missing from before ones that were scored, or others stand in their place.
        missing = ~matched[sequences.previous[draws[row[inside]]]]
        gap = missing[:1].any() or (missing.any() and len(loose) > 0)
        tail = update.token[row[loose[loose > last]]]
        replaced = not len(inside) or (len(set(tail.tolist())) > 1 and not matched[sequences.next[draws[row[last]]]])
        if replaced or (gap and disagrees[row[inside]].any()):
            found.altered.append(
                (_drawn_ids(update, draws[row[first]]) if len(inside) > len(loose) else [], update.token[row].tolist())
            )
    found.altered += _substitutions(update)
    leaks = _penalised_only(update)
    found.penalised = len(leaks)
    found.tokens.update(update.token[leaks].tolist())
    return found


def _substitutions(update: Update) -> list[tuple[list[int], list[int]]]:
    """One drawn id that is always scored as another. Inserted text would replace any id."""
    draws, sequences = update.matches.draw, update.sequences
    pairs = []
    for row in _rows(update) if sequences.autoregressive else ():
        for before, stray, after in zip(draws[row], row[1:], draws[row[2:]], strict=False):
            if draws[stray] < 0 <= min(before, after) and sequences.start[before] == sequences.start[after]:
                pairs.append((int(sequences.token[sequences.next[before]]), int(update.token[stray])))
    consistent = len(pairs) > 2 and len(set(pairs)) == 1 and pairs[0][0] not in update.token[update.trained]
    return [([drawn], [scored]) for drawn, scored in pairs] if consistent else []


def _penalised_only(update: Update) -> Array:
    """Undrawn tokens that the surrogate's mask leaves out, and a KL term's does not."""
    reached = [penalty.reached for penalty in update.penalties if penalty.reached is not None]
    width = np.array([score.shape[-1] if score.shape else 1 for score in update.structure.scores])[update.owner]
    place = np.arange(len(width)) - np.searchsorted(update.owner, update.owner)
    row = np.arange(len(width)) - place % width
    # In a row of several samples, an unmatched stretch may be one whose advantage is held at 0.
    rows, samples = np.unique(
        np.unique([row[update.drawn], update.probe.slots[update.drawn]], axis=1)[0], return_counts=True
    )
    flat = np.array([len(score.shape) < 2 for score in update.structure.scores])[update.owner]
    known = update.matches.exact | (np.isin(row, rows) & ~(flat & np.isin(row, rows[samples > 1])))
    return np.flatnonzero(np.any(reached, axis=0) & ~update.trained & (update.matches.draw < 0) & known)


def _drawn_ids(update: Update, draw: int) -> list[int]:
    sequences = update.sequences
    return list(sequences.token[sequences.start == sequences.start[draw]].tolist())


def _trained_draws(rollout: Rollout) -> Array:
    trained = np.zeros(len(rollout.sequences), dtype=bool)
    for update in rollout.updates:
        trained[update.matches.draw[update.drawn]] = True
    return trained


@remembered
def stops(run: Run) -> Stops | None:
    """None if no sequence was seen to stop on a token."""
    inner: Counter[int] = Counter()  # trained, and followed by a trained token
    last: Counter[int] = Counter()  # the last trained token of a sequence that ended early
    cut: Counter[int] = Counter()  # the draw after that
    seen: Counter[int] = Counter()
    for rollout in run.rollouts:
        sequences = rollout.sequences
        if not sequences.autoregressive:
            continue
        trained = _trained_draws(rollout)
        later = trained.copy()  # something at or after this draw is trained
        for draw in np.flatnonzero(sequences.next >= 0)[::-1]:
            later[draw] |= later[sequences.next[draw]]
        goes_on = (sequences.next >= 0) & later[sequences.next]
        lengths = np.bincount(sequences.start[trained], minlength=len(sequences))[sequences.start]
        ends = trained & ~goes_on & (lengths < lengths.max())
        seen.update(sequences.token[trained].tolist())
        inner.update(sequences.token[trained & goes_on].tolist())
        last.update(sequences.token[ends].tolist())
        cut.update(sequences.token[sequences.next[ends & (sequences.next >= 0)]].tolist())
    ended = sum(last.values())
    closing = len(last) <= _MOST_STOP_IDS and not any(inner[token] for token in last)
    repeats = ended > len(last) or (ended == 1 and len(cut) == 0)
    if closing and last and repeats and not (len(last) > 1 and len(cut) == 1 and sum(cut.values()) == ended):
        return Stops(set(last), ended)
    dropped = {token for token, count in cut.most_common(_MOST_STOP_IDS) if not seen[token] and count > 1}
    if dropped and sum(cut[token] for token in dropped) >= 0.9 * sum(cut.values()):
        return Stops(dropped, sum(cut[token] for token in dropped), dropped=True)
    return _overrun(run)


def _overrun(run: Run) -> Stops | None:
    """The sampler stops on a token, but the mask runs a fixed number of draws past it."""
    for distance in (1, 2):
        closers: Counter[int] = Counter()
        others: Counter[int] = Counter()
        for rollout in run.rollouts:
            sequences, trained = rollout.sequences, _trained_draws(rollout)
            if not sequences.autoregressive:
                continue
            ends = np.flatnonzero(
                trained & (sequences.next >= 0) & ~trained[sequences.next] & (sequences.position >= distance)
            )
            for _ in range(distance):
                ends = sequences.previous[ends]
            closers.update(sequences.token[ends].tolist())
            far = np.flatnonzero(trained & (sequences.position > distance))
            for _ in range(distance + 1):
                far = sequences.previous[far]
            others.update(sequences.token[far].tolist())
        if len(closers) == 1 and sum(closers.values()) > 4 and closers.keys().isdisjoint(others):
            return Stops(set(closers), sum(closers.values()), overrun=distance * sum(closers.values()))
    return None
