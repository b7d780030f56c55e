"""The facts of a run, rollout by rollout and update by update. Each is worked out when first asked for."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from grpo_debug.check.analysis import matching, penalties, response, structure
from grpo_debug.check.analysis.failures import Failure
from grpo_debug.check.analysis.matching import Matches, Scored
from grpo_debug.check.analysis.penalty import Penalty
from grpo_debug.check.analysis.probe import NEGLIGIBLE, Probe
from grpo_debug.check.analysis.replay import as_array
from grpo_debug.check.analysis.response import Response
from grpo_debug.check.analysis.sequences import Sequences
from grpo_debug.check.analysis.structure import Structure
from grpo_debug.check.capture.tape import Array, Backward, Draw, Period, Source, Step, Value, same_weights

FLOAT32_TOLERANCE = 1e-3  # between log-probs from two passes, with a cache and without


@dataclass(eq=False)
class Update:
    """The backward passes that one optimizer step applies. Arrays have one entry for each scored token."""

    period: Period
    backwards: list[Backward]
    structure: Structure
    steps: list[Step]  # those that follow, before the next backward pass
    history: list[Step]  # every step of the run so far
    sequences: Sequences

    @property
    def is_unseen(self) -> bool:
        """Its samples were drawn out of our sight."""
        return not self.sequences.calls

    @cached_property
    def probe(self) -> Probe:
        return Probe(self.structure, self.backwards)

    @property
    def score(self) -> Value:
        return self.structure.scores[0]

    @property
    def is_float16(self) -> bool:
        """Then a loss scaler overflows on purpose, until it finds its scale."""
        return self.score.source is not None and self.score.source.rounding == np.finfo(np.float16).eps

    @property
    def has_finite_gradients(self) -> bool:
        return all(backward.ran and backward.finite_gradients for backward in self.backwards)

    @cached_property
    def policy(self) -> frozenset[int]:
        """The addresses of the weights behind the scores."""
        return frozenset().union(*map(structure.addresses, self.structure.scores))

    @cached_property
    def owner(self) -> Array:
        """Which of the structure's scores each token belongs to."""
        return np.repeat(np.arange(len(self.structure.scores)), [score.size for score in self.structure.scores])

    @cached_property
    def token(self) -> Array:
        return np.concatenate([structure.tokens_of(score).numpy() for score in self.structure.scores])

    @cached_property
    def logp(self) -> Array:
        return np.concatenate([as_array(score.pick.logp).ravel() for score in self.structure.scores if score.pick])

    @cached_property
    def trained(self) -> Array:
        """Tokens that an advantage would move. With the gradient cut off, all that were scored."""
        trained = self.probe.unit != 0
        return np.asarray(trained if trained.any() else self.logp != 0)

    @cached_property
    def log_ratio(self) -> Array:
        """As the script computed it; NaN if it has no ratio."""
        ratios = self.structure.ratios
        return self.probe.log_ratios(ratios) if ratios else np.full(len(self.logp), np.nan)

    @cached_property
    def tolerance(self) -> float:
        """How far two passes over the same weights may differ in a log-prob, given their precision."""
        calls = self.sequences.calls[:: max(len(self.sequences.calls) // 4, 1)]
        rounding = max(source.rounding if source else 0.0 for source in (self.score.source, *(c.source for c in calls)))
        logits = [as_array(call.logits[:, 0]) for call in calls if call.logits is not None]
        size = max((float(np.nan_to_num(np.abs(top), posinf=0).max()) for top in logits), default=20.0)
        depth = float(np.nan_to_num(-np.median(self.logp[self.trained]), posinf=0))
        return FLOAT32_TOLERANCE + rounding * (4 * size + abs(depth))

    @cached_property
    def matches(self) -> Matches:
        old = self.logp - self.log_ratio
        scored = Scored(self.structure.scores, self.token, self.logp, old, self.trained, self.probe.slots)
        return matching.match(scored, self.sequences, self.tolerance)

    @cached_property
    def drawn(self) -> Array:
        """The trained tokens whose draw is known, as indices."""
        return np.flatnonzero(self.trained & (self.matches.draw >= 0))

    @cached_property
    def is_anchored(self) -> bool:
        """More than equal tokens vouches for the matches: lineage, unchanged weights, or the old log-probs."""
        drawn = self.drawn
        old_gap = self.logp[drawn] - self.log_ratio[drawn] - self.sequences.logp[self.matches.draw[drawn]]
        vouched = self.matches.exact[drawn] | (np.abs(old_gap) < self.tolerance)
        return not self.steps_since_draw or bool(np.mean(vouched) > 0.9)

    @cached_property
    def calls(self) -> list[Draw]:
        return [self.sequences.calls[i] for i in np.unique(self.sequences.call[self.matches.draw[self.drawn]])]

    @cached_property
    def fresh(self) -> Array:
        """Those of `drawn` that were scored with the very weights that drew them."""
        if not len(self.drawn):
            return self.drawn
        calls = self.sequences.call[self.matches.draw[self.drawn]]
        pairs, inverse = np.unique(np.stack([self.owner[self.drawn], calls]), axis=1, return_inverse=True)
        same = [self._unchanged(self.structure.scores[owner], self.sequences.calls[call]) for owner, call in pairs.T]
        return np.asarray(self.drawn[np.array(same, dtype=bool)[inverse.ravel()]])

    def _unchanged(self, score: Value, call: Draw) -> bool:
        same = same_weights(score.source, call.source)
        return not self.moves(call.time, score.time) if same is None else same

    def moves(self, after: int, before: int) -> list[Step]:
        """The steps that changed the policy between two times."""
        changed = (step for step in self.history if after < step.time < before and step.moved)
        return [step for step in changed if not self.policy or not self.policy.isdisjoint(step.moved)]

    @cached_property
    def steps_since_draw(self) -> list[Step]:
        if self.is_unseen:  # the samples are at least as old as their advantages
            return self.moves(self.structure.advantages[0].value.time, self.backwards[0].time)
        return self.moves(self.calls[0].time, self.backwards[0].time) if self.calls else []

    @cached_property
    def policy_steps(self) -> list[Step]:
        return [step for step in self.steps if not self.policy or not self.policy.isdisjoint(step.held)]

    @cached_property
    def has_signal(self) -> bool:
        values = self.probe.advantage if self.probe.unit.any() else self.probe.slot_values
        return bool((np.abs(np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)) > 1e-3).any())

    @cached_property
    def clipped(self) -> Array:
        """Tokens that had an advantage, and no gradient from it at the ratio that they really had."""
        probe = self.probe
        advantages = np.nan_to_num(probe.slot_values, posinf=0.0, neginf=0.0)
        weights = probe.read(probe.advantages(advantages)).weights - probe.read(probe.advantages(0.0)).weights
        expected = np.abs(probe.unit * np.nan_to_num(probe.advantage))
        return np.asarray((expected > NEGLIGIBLE) & (np.abs(weights) < 1e-6 * expected))

    @cached_property
    def response(self) -> Response:
        return response.of_recorded(self.probe, list(self.period.guards))

    @cached_property
    def penalties(self) -> list[Penalty]:
        return penalties.find(self.probe)


@dataclass(eq=False)
class Rollout:
    period: Period
    updates: list[Update]
    update_count: int

    @property
    def sequences(self) -> Sequences:
        return self.updates[0].sequences

    @property
    def sampler(self) -> Source | None:
        calls = self.updates[0].calls
        return calls[0].source if calls else None

    @property
    def has_signal(self) -> bool:
        return any(update.has_signal for update in self.updates)

    @property
    def learning_rate_is_zero(self) -> bool:
        steps = [step for update in self.updates for step in update.policy_steps]
        return bool(steps) and all(step.learning_rate == 0 for step in steps)

    @property
    def was_skipped_by_scaler(self) -> bool:
        return all(u.is_float16 and not u.backwards[-1].finite_gradients and not u.steps for u in self.updates)

    @property
    def sampler_lags(self) -> bool:
        """The samples came from a copy of the policy that holds other weights."""
        first = self.updates[0]
        copy = self.sampler is not None and first.policy.isdisjoint(self.sampler.weights)
        return copy and same_weights(self.sampler, first.score.source) is False and not first.steps_since_draw


@dataclass(eq=False)
class Run:
    on_policy: bool = False
    periods: list[Period] = field(default_factory=list)
    rollouts: list[Rollout] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    finished: bool = False  # the script came to its own end
    has_other_draws: bool = False  # it draws, and trains on samples from elsewhere
    failure: Failure | None = None
    unreadable: str | None = None  # why a loss was passed over

    @property
    def updates(self) -> list[Update]:
        return [update for rollout in self.rollouts for update in rollout.updates]

    @property
    def is_unseen(self) -> bool:
        return bool(self.rollouts) and all(update.is_unseen for update in self.leading)

    @property
    def leading(self) -> list[Update]:
        """The first update of each rollout."""
        return [rollout.updates[0] for rollout in self.rollouts]

    @cached_property
    def typical(self) -> Update:
        """The update whose loss is probed in depth: the first with a gradient and both signs of advantage."""

        def merit(update: Update) -> tuple[bool, bool]:
            signs = set(np.sign(np.nan_to_num(update.probe.advantage)).tolist())
            return bool(update.probe.unit.any()), {1.0, -1.0} <= signs

        return next((u for u in self.updates if all(merit(u))), None) or max(self.updates, key=merit)
