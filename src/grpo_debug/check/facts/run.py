"""The facts of a run, rollout by rollout and update by update. Each is worked out when first asked for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from grpo_debug.check.facts.draws import Draws
from grpo_debug.check.facts.join import Join, Joiner
from grpo_debug.check.recording import schema
from grpo_debug.check.recording.engines import Engine
from grpo_debug.check.recording.schema import (
    DETERMINISTIC,
    NONE,
    RANKED,
    SAME_LOGP,
    Array,
    Call,
    Pass,
    Penalty,
    Ratio,
    Recording,
    Response,
    Score,
    Step,
    Tie,
    UnknownError,
    parameters,
    same_weights,
)

LEAST_SIGNAL = 1e-3  # an advantage below it may be rounding
_USUAL_LOGIT = 20.0  # the largest that a language model tends to give
_TWIN, _TWINS_SOUGHT = 2e-5, 256  # in a log-prob, between two passes in float32; and for how many tokens
ENGINE_GAP, _ENGINE_SHARE = 0.05, 0.01  # another engine's rounding in 16 bits: in the mean log-prob, and of its range
_BEYOND_ROUNDING = 4  # times the gap that was there before any step
_BY_CHANCE = 0.3  # of the trained tokens may equal drawn ones by accident


@dataclass(eq=False)
class Update:
    """The backward passes that one optimizer step applies. Arrays have one entry for each scored token."""

    measured: schema.Update
    history: list[Step]  # every step of the run
    draws: Draws
    join: Join
    lags: bool = False  # its engine's log-probs have left the trainer's since the run began
    engine_rounding: float = 0.0  # what that engine's own arithmetic may add to a log-prob

    @property
    def is_unseen(self) -> bool:
        """Its samples were drawn out of our sight."""
        return not self.draws.calls

    @property
    def score(self) -> Score:
        return self.measured.scores[0]

    @property
    def time(self) -> int:
        return self.measured.backwards[0].time

    @property
    def has_finite_gradients(self) -> bool:
        return all(backward.finite for backward in self.measured.backwards)

    @property
    def penalties(self) -> list[Penalty]:
        if "penalties" in self.measured.unknown:
            raise UnknownError(self.measured.unknown["penalties"])
        return self.measured.penalties

    @property
    def ratio(self) -> Ratio | None:
        if "ratio" in self.measured.unknown:
            raise UnknownError(self.measured.unknown["ratio"])
        return self.measured.ratio

    @cached_property
    def policy(self) -> frozenset[int]:
        """The parameters behind the scores."""
        return frozenset().union(*(parameters(score.source) for score in self.measured.scores))

    @cached_property
    def owner(self) -> Array:
        """Which of the scores each token belongs to."""
        return np.repeat(np.arange(len(self.measured.scores)), [len(score.ids) for score in self.measured.scores])

    @cached_property
    def place(self) -> Array:
        """And where it lies in that score."""
        return np.asarray(np.arange(len(self.owner)) - np.searchsorted(self.owner, self.owner))

    @cached_property
    def row(self) -> Array:
        """The first token of its row in that score."""
        widths = [next((extent for extent in reversed(s.shape) if extent > 1), 1) for s in self.measured.scores]
        return np.asarray(np.arange(len(self.owner)) - self.place % np.array(widths)[self.owner])

    @cached_property
    def token(self) -> Array:
        return np.concatenate([score.ids for score in self.measured.scores])

    @cached_property
    def logp(self) -> Array:
        return np.concatenate([score.logp for score in self.measured.scores]).astype(float)

    @cached_property
    def trained(self) -> Array:
        return _trained(self.measured)

    @cached_property
    def values(self) -> Array:
        """Each token's advantage as it was computed, before anything was done to it."""
        return np.array([*(slot.value for slot in self.measured.slots), 0.0])[self.measured.slot]

    @cached_property
    def log_ratio(self) -> Array:
        """As the script computed it; NaN if it has no ratio."""
        return self.measured.ratio.log_ratio if self.measured.ratio else np.full(len(self.logp), np.nan)

    @cached_property
    def drift(self) -> Array:
        """The true log-ratio: the scorer's log-prob less the sampler's."""
        if self.is_reported_untempered and (self.lags or self.steps_since_draw):
            return np.full(len(self.logp), np.nan)  # how far they moved at the sampler's temperature is not known
        return self.gap

    @cached_property
    def engine(self) -> Engine | None:
        return self.calls[0].engine if self.calls else None

    @cached_property
    def sampler_logp(self) -> Array:
        return np.asarray(np.append(self.draws.logp, np.nan)[self.join.draw])

    @cached_property
    def plain_logp(self) -> Array:
        """Without the script's factor on the logits."""
        return np.concatenate([s.logp if s.plain_logp is None else s.plain_logp for s in self.measured.scores])

    @cached_property
    def is_reported_untempered(self) -> bool:
        """The scorer has a temperature, and the engine's log-probs are from before its own."""
        if self.engine is None or self.engine.stage not in ("raw", "unknown"):
            return False
        plain, tempered = (np.abs(own - self.sampler_logp)[self.drawn].mean() for own in (self.plain_logp, self.logp))
        return bool(plain < tempered)

    @cached_property
    def gap(self) -> Array:
        """The scorer's log-prob less the sampler's, at the same stage."""
        return np.asarray((self.plain_logp if self.is_reported_untempered else self.logp) - self.sampler_logp)

    @cached_property
    def mean_gap(self) -> float:
        return float(np.abs(self.gap[self.drawn]).mean())

    @cached_property
    def usual_engine_gap(self) -> float:
        """The mean gap that rounding explains. It shrinks with the logits, or a toy's faults would hide in it."""
        rows = self.score.rows
        spread = float(np.median(np.ptp(rows.logp.clip(min=-_USUAL_LOGIT), axis=-1))) if rows else np.inf
        return SAME_LOGP + min(ENGINE_GAP, _ENGINE_SHARE * spread) + 4 * self.rounding

    @cached_property
    def rounding(self) -> float:
        return max(
            source.rounding if source else 0.0 for source in (self.score.source, *(c.source for c in self.calls[:4]))
        )

    @cached_property
    def tolerance(self) -> float:
        """How far two passes over the same weights may differ in a log-prob, given their precision."""
        logits = [call.logits[:, 0] for call in self.calls[:: max(len(self.calls) // 4, 1)] if call.logits is not None]
        size = max((float(np.nan_to_num(np.abs(top), posinf=0).max()) for top in logits), default=_USUAL_LOGIT)
        depth = float(np.nan_to_num(-np.median(self.logp[self.trained]), posinf=0))
        return max(SAME_LOGP + self.rounding * (4 * size + abs(depth)), self.engine_rounding)

    @cached_property
    def drawn(self) -> Array:
        """The trained tokens whose draw is known, as indices."""
        return np.flatnonzero(self.trained & (self.join.draw != NONE))

    @cached_property
    def share_drawn(self) -> float:
        return float(self.join.sure[self.drawn].sum() / max(self.trained.sum(), 1))

    @cached_property
    def calls(self) -> list[Call]:
        return [self.draws.calls[i] for i in np.unique(self.draws.call[self.join.draw[self.drawn]])]

    @cached_property
    def batch(self) -> int:
        """The batch of draws that most of its tokens come from."""
        return int(np.bincount(self.draws.batch[self.join.draw[self.drawn]]).argmax()) if len(self.drawn) else NONE

    @cached_property
    def fresh(self) -> Array:
        """Those of `drawn` that were scored with the very weights that drew them."""
        if not len(self.drawn):
            return self.drawn
        calls = self.draws.call[self.join.draw[self.drawn]]
        scores, count = self.measured.scores, len(self.draws.calls)
        pairs, inverse = np.unique(self.owner[self.drawn] * count + calls, return_inverse=True)
        same = [self._unchanged(scores[pair // count], self.draws.calls[pair % count]) for pair in pairs.tolist()]
        return np.asarray(self.drawn[np.array(same, dtype=bool)[inverse.ravel()]])

    def _unchanged(self, score: Score, call: Call) -> bool:
        same = same_weights(score.source, call.source)
        return not (self.lags or self.moves(call.time, score.time)) if same is None else same

    def moves(self, after: int, before: int) -> list[Step]:
        """The steps that changed the policy between two times."""
        changed = (step for step in self.history if after < step.time < before and step.moved)
        return [step for step in changed if not self.policy or not self.policy.isdisjoint(step.moved)]

    @cached_property
    def steps_since_draw(self) -> list[Step]:
        if self.is_unseen:  # the samples are at least as old as their advantages
            return self.moves(self.measured.slots[0].time, self.time)
        return self.moves(self.calls[0].time, self.time) if self.calls else []

    @cached_property
    def policy_steps(self) -> list[Step]:
        return [step for step in self.measured.steps if not self.policy or not self.policy.isdisjoint(step.held)]

    @cached_property
    def has_signal(self) -> bool:
        values = self.measured.advantage if self.measured.unit.any() else [slot.value for slot in self.measured.slots]
        return bool((np.abs(np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)) > LEAST_SIGNAL).any())

    @cached_property
    def clipped(self) -> Array:
        """Tokens that had an advantage, and no gradient from it at the ratio that they really had."""
        expected = np.abs(self.measured.unit * np.nan_to_num(self.values))
        return np.asarray((expected > 0) & (np.abs(self.measured.weight - self.measured.idle) < 1e-6 * expected))


def _trained(update: schema.Update) -> Array:
    """Tokens that an advantage would move. With the gradient cut off, all that were scored."""
    return np.asarray(update.unit != 0 if update.unit.any() else np.concatenate([s.logp for s in update.scores]) != 0)


@dataclass(eq=False)
class Rollout:
    updates: list[Update]

    @property
    def update_count(self) -> int:
        return sum(1 + update.measured.later for update in self.updates)

    @property
    def draws(self) -> Draws:
        return self.updates[0].draws

    @property
    def sampler(self) -> Pass | None:
        calls = self.updates[0].calls
        return calls[-1].source if calls else None

    @property
    def has_signal(self) -> bool:
        return any(update.has_signal for update in self.updates)

    @property
    def learning_rate_is_zero(self) -> bool:
        steps = [step for update in self.updates for step in update.policy_steps]
        return bool(steps) and all(step.learning_rate == 0 for step in steps)

    @property
    def was_skipped_by_scaler(self) -> bool:
        """In float16 a loss scaler overflows on purpose, until it finds its scale."""
        is_half = self.updates[0].rounding == np.finfo(np.float16).eps
        return is_half and all(not u.measured.backwards[-1].finite and not u.measured.steps for u in self.updates)

    @property
    def sampler_lags(self) -> bool:
        """The samples came from a copy of the policy that holds other weights."""
        first = self.updates[0]
        copy = self.sampler is not None and first.policy.isdisjoint(parameters(self.sampler))
        return copy and same_weights(self.sampler, first.score.source) is False


class Run:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        lead_in = recording.stretch.lead_in if recording.stretch else []
        self.draws = Draws(recording.calls, [*lead_in, *(update.backwards[-1].time for update in recording.updates)])
        self.rollouts: list[Rollout] = []
        self.steps: list[Step] = []  # from the first rollout on, without those of a warm-up
        self.has_other_draws = False  # it draws, and trains on samples from elsewhere
        joiner, nothing = Joiner(self.draws), Draws([], [])
        for measured in recording.updates:
            update = Update(measured, self.steps, self.draws, joiner.join(measured, _trained(measured)))
            has_draws = bool(recording.calls) and recording.calls[0].time < update.time
            if has_draws and (self.is_unseen or not self.rollouts) and _came_from_elsewhere(update):
                has_draws, self.has_other_draws = False, True
            if not has_draws and _needs_no_draws(measured):
                unjoined = Join(np.full(len(measured.unit), NONE), *np.zeros((2, len(measured.unit)), dtype=bool))
                self._add(Update(measured, self.steps, nothing, unjoined))
            # Weighted supervised training looks the same, except that its tokens were never drawn.
            elif has_draws and (not measured.guessed or update.share_drawn > _BY_CHANCE):
                if self.is_unseen:  # that was a warm-up, and the run begins here
                    self.rollouts, self.has_other_draws = [], False
                self._add(update)
                if not update.has_finite_gradients and any(step.moved for step in measured.steps):
                    break  # the weights are ruined, and what follows shows nothing else
        if any(map(_join_is_doubtful, self.leading)):
            for rollout in self.rollouts:
                rollout.updates = [replace(update, join=update.join.by_lineage()) for update in rollout.updates]
        if self.rollouts:
            first = self.leading[0]
            began = min(
                [first.score.time, first.measured.slots[0].reward_time, *(call.time for call in first.calls[:1])]
            )
            self.steps += [step for step in recording.steps if step.time > began]
            if recording.stretch and self.steps:  # it stands for all that came before this audit
                self.steps.insert(0, replace(self.steps[0], time=1, moved=self.steps[0].held | first.policy))
            self._note_engine_gaps()

    def _note_engine_gaps(self) -> None:
        """Before any step, the gap to an engine cannot be staleness. That is the measure for the later ones."""
        first, rollouts = self.leading[0], [rollout for rollout in self.rollouts if rollout.updates[0].engine]
        if first.engine is None:
            return
        largest, stretch = 0.0, self.recording.stretch
        at_first = first.mean_gap if stretch is None or stretch.engine_gap is None else stretch.engine_gap
        for rollout in rollouts:
            leading = rollout.updates[0]
            lags = bool(leading.moves(0, leading.score.time)) and has_grown(leading.mean_gap, at_first)
            if leading.mean_gap < first.usual_engine_gap and (not lags or at_first > SAME_LOGP / 10):
                largest = max(largest, float(np.abs(leading.gap[leading.drawn]).max()))
            rollout.updates = [replace(update, lags=lags) for update in rollout.updates]
        for update in (update for rollout in rollouts for update in rollout.updates):
            update.engine_rounding = _BEYOND_ROUNDING * largest

    def _add(self, update: Update) -> None:
        if self.rollouts and not self._is_new(self.rollouts[-1], update):
            self.rollouts[-1].updates.append(update)
        else:
            self.rollouts.append(Rollout([update]))

    def _is_new(self, last: Rollout, update: Update) -> bool:
        if update.is_unseen:  # a rollout lasts until rewards are used that were made after its first update
            made = max(slot.reward_time for slot in update.measured.slots)
            return made > last.updates[0].measured.backwards[-1].time or len(last.updates) >= schema.MOST_UPDATES
        if any(call.thread for call in update.calls[:1]):
            return update.batch != last.updates[-1].batch
        own = (call for call in self.draws.calls if not call.thread or not update.calls)  # a thread draws at any time
        between = (call for call in own if last.updates[-1].time < call.time < update.time)
        return any(call.method not in DETERMINISTIC or call in update.calls for call in between) or not update.calls

    @property
    def updates(self) -> list[Update]:
        return [update for rollout in self.rollouts for update in rollout.updates]

    @property
    def is_unseen(self) -> bool:
        return bool(self.rollouts) and all(update.is_unseen for update in self.leading)

    @cached_property
    def refreshes_reference(self) -> bool:
        sources = [penalty.reference.source for update in self.leading for penalty in update.penalties[:1]]
        return any(same_weights(sources[0], source) is False for source in sources)

    @cached_property
    def rebuilds_weights(self) -> bool:
        """The script makes new tensors in place of a step, so nothing says which network is which."""
        passes = [score.source for update in self.updates for score in update.measured.scores if score.source]
        is_other = (parameters(p) != parameters(passes[0]) and same_weights(p, passes[0]) is False for p in passes)
        return not any(update.measured.steps for update in self.updates) and any(is_other)

    @property
    def leading(self) -> list[Update]:
        """The first update of each rollout."""
        return [rollout.updates[0] for rollout in self.rollouts]

    @cached_property
    def typical(self) -> Update:
        """The update whose loss was probed in depth: the first with a gradient and both signs of advantage."""
        probed = [update for update in self.updates if update.measured.roles] or self.updates
        return max(probed, key=lambda update: (update.measured.has_both_signs, update.measured.unit.any()))

    @property
    def response(self) -> Response:
        if self.typical.measured.response is None:
            raise UnknownError(self.typical.measured.unknown.get("response", "the loss has no ratio"))
        return self.typical.measured.response

    @cached_property
    def tie(self) -> Tie:
        """A script may divide in some updates only."""
        ties = [update.measured.tie for update in self.updates if update.measured.tie]
        unknown = [reason for update in self.updates if (reason := update.measured.unknown.get("tie"))]
        if (not any(tie.formula.divides for tie in ties) and unknown) or not ties:
            raise UnknownError([*unknown, "equal rewards could not be tried"][0])
        return max(ties, key=lambda tie: (tie.formula.divides, tie is self.typical.measured.tie))


def has_grown(gap: float, at_first: float) -> bool:
    return bool(gap > _BEYOND_ROUNDING * at_first + SAME_LOGP / 10)


def _join_is_doubtful(update: Update) -> bool:
    """Whether every token that it left over, or that differs from its draw, has the id and log-prob of another draw.

    That never makes a match. It only keeps a match that we missed from being called the script's fault.
    """
    if update.is_unseen or update.engine or update.rounding > np.finfo(np.float32).eps:
        return False
    draws, join = update.draws, update.join
    differing = update.fresh[np.abs(update.drift[update.fresh]) > update.tolerance]
    odd = np.union1d(np.flatnonzero(update.trained & (join.draw == NONE)), differing)
    odd = odd[~join.exact[odd]]
    spare = np.flatnonzero(draws.batch == update.batch)
    if not len(differing):  # padding and tool text may well equal draws that other tokens account for
        spare = np.setdiff1d(spare, join.draw)
    return len(odd) > 0 and all(
        (np.abs(draws.logp[spare[draws.token[spare] == update.token[token]]] - update.logp[token]) < _TWIN).any()
        for token in odd[:: max(len(odd) // _TWINS_SOUGHT, 1)]
    )


def _needs_no_draws(update: schema.Update) -> bool:
    """Whether a loss is a policy gradient by its own form. A supervised loss has no weights below 0."""
    return update.is_weighted and (not update.guessed or bool(update.ratio) or any(s.value < 0 for s in update.slots))


def _came_from_elsewhere(update: Update) -> bool:
    """Whether the draws cannot be where a policy gradient's samples came from, however faulty the script."""
    if not _needs_no_draws(update.measured) or update.draws.calls[0].method == RANKED or update.join.exact.any():
        return False
    samples = len(np.unique(update.measured.slot[update.trained]))
    distinct = len(np.unique(update.join.draw[update.drawn]))
    return distinct < max(samples, len(update.drawn)) / 2 or update.share_drawn < _BY_CHANCE / 2
