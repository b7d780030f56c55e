"""Audits the weight that tokens have with every advantage at 0: it must be a KL term's, or an entropy bonus's."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from grpo_debug.check.facts import agreement, averaging, surrogate
from grpo_debug.check.facts.ledger import ODD, Audit, Misfit
from grpo_debug.check.facts.run import Run, Update
from grpo_debug.check.facts.surrogate import SAME_WEIGHT
from grpo_debug.check.recording.schema import (
    ABSOLUTE,
    IN_REWARD,
    KL_PULLS,
    NONE,
    SAME_NUMBER,
    Array,
    Penalty,
    Where,
    at,
    parameters,
    require,
    same_weights,
)

_UNCLAMPED = 2.0  # scripts clamp larger log-ratios, and k3's value there, against overflow
_UNKNOWN = "a term beside the surrogate gives the tokens weights that no KL or entropy term would"


def follow(run: Run, audit: Audit) -> None:
    for update in run.updates:
        measured = update.measured
        if "weighted_distance" in measured.places:
            detail = "it is multiplied by the advantage, so it pulls towards the reference or pushes away by the reward"
            where = at(measured.places, weighted_distance="multiplied here")
            audit.misfits.append(Misfit("KL", detail, None, int(update.trained.sum()), where))
            return
        for penalty in update.penalties:
            _reference(update, penalty, audit)
            if penalty.one_sided and (penalty.gap or 0) < update.tolerance:
                detail = "in the reward it ignores log-ratios of one sign, so it is no estimate of the KL"
                audit.misfits.append(Misfit("KL", detail, None, int(update.trained.sum()), _term(update, penalty)))
        if any(misfit.factor == "reference" for misfit in audit.misfits):
            return
        sampled = [penalty for penalty in update.penalties if penalty.stiffness is not None]
        known = all(p in sampled or p.estimator in ("exact", IN_REWARD) for p in update.penalties)
        require(known and len(sampled) < 2, "the KL term is an estimator that we do not know")
        rest = update.measured.resting
        if sampled:
            rest = _after_penalty(update, sampled[0], audit)
        else:
            require(_agree(update, update.measured.idle, rest), _UNKNOWN)
        if np.abs(rest).max() > SAME_NUMBER * np.abs(update.measured.unit).max():
            _bonus(update, rest, audit)


def _reference(update: Update, penalty: Penalty, audit: Audit) -> None:
    """On equal weights, it must give each token the policy's own log-prob."""
    source = penalty.reference.source
    is_twin = len(parameters(source)) == len(update.policy) or not update.moves(0, update.score.time)
    if not (is_twin and same_weights(source, update.score.source) and (penalty.gap or 0) > update.tolerance):
        return
    is_same = agreement.likeness(update, penalty.reference.scores).kind in ("same", "shift")
    require(is_same, "on equal weights, the reference gives other log-probs than the policy")
    measured = update.measured
    detail = (
        f"on equal weights its log-probs are up to {penalty.gap:.3g} off the policy's, so they are altered, "
        "or other tokens'"
    )
    where = [
        *at(measured.places, odd_frozen=ODD),
        *at(penalty.reference.places, taken="taken here"),
        *_term(update, penalty),
    ]
    audit.misfit("reference", detail, measured.weight, measured.weight - measured.idle, where)


def _term(update: Update, penalty: Penalty) -> Where:
    return at(update.measured.places, odd_kl=ODD) + at(
        penalty.places, at="the KL term", shaped="shaped here", averaged="averaged here"
    )


def _agree(update: Update, real: Array, expected: Array) -> bool:
    scale = np.linalg.norm(real) + SAME_WEIGHT * np.linalg.norm(update.measured.unit)
    return bool(np.linalg.norm(real - expected) <= SAME_WEIGHT * scale)


def _after_penalty(update: Update, penalty: Penalty, audit: Audit) -> Array:
    """Returns the weights that are left when the policy equals the reference."""
    measured, stiffness = update.measured, penalty.stiffness
    assert stiffness is not None and penalty.log_ratio is not None
    rest, reached = measured.resting, np.flatnonzero(stiffness)
    require(penalty.estimator != ABSOLUTE, "the KL term is an absolute log-ratio, which has no slope to compare")

    def misfit(detail: str) -> Array:
        audit.misfit("KL", detail, measured.weight, measured.weight - measured.idle, _term(update, penalty))
        return np.zeros(len(rest))

    if penalty.estimator not in ("k3", "k2 or ratio-weighted k3") and not penalty.pooled:
        require(not measured.selection, "the KL term is an estimator that we do not know")
        if penalty.estimator in KL_PULLS:
            return misfit("its log-ratio is the wrong way round for k3, so it is no estimate of the KL")
        return misfit("replayed with the reference moved away, its pull grows as that of no estimator of the KL does")
    ratio = np.exp(np.nan_to_num(update.log_ratio)) if penalty.by_ratio else np.ones(len(rest))
    expected = rest
    if rest.any() and np.allclose(rest, -stiffness, rtol=SAME_WEIGHT) and penalty.by_ratio:  # ratio-weighted k1
        expected, rest = rest * ratio, rest * 0
    elif (
        np.abs(rest).max() > SAME_WEIGHT * np.abs(stiffness).max()
        and (
            "odd_kl" in measured.places or np.allclose(rest, stiffness * np.median(rest[reached] / stiffness[reached]))
        )
        and not _is_bonus(update, rest)
        and "bare_term" not in measured.places
    ):
        return misfit("it pulls on the tokens even where the policy equals the reference")
    is_clamped = np.abs(np.nan_to_num(penalty.log_ratio)) > _UNCLAMPED
    weights = [ratio] if measured.correction is None else [ratio, ratio * measured.correction]
    options = (expected - np.nan_to_num(pull) * weight for pull in _pulls(update, penalty) for weight in weights)
    if not any(_agree(update, measured.idle, np.where(is_clamped, measured.idle, option)) for option in options):
        require(penalty.pooled and not (penalty.by_ratio or measured.selection or is_clamped.any()), _UNKNOWN)
        return misfit("a token's pull follows neither its own log-ratio nor its sequence's")
    extra = update.join.draw[np.setdiff1d(reached, np.flatnonzero(update.trained))]
    # It may take in whole samples whose advantage is masked, and no other tokens.
    own = update.draws.start[update.join.draw[update.drawn]]
    is_wider = (
        len(reached) - len(extra) == update.trained.sum()
        and NONE not in extra
        and not np.isin(update.draws.start[extra], own).any()
    )
    is_alike = np.array_equal(reached, np.flatnonzero(update.trained))
    require(is_alike or is_wider or measured.selection, "the KL term reaches other tokens than the surrogate")
    if not (measured.selection or penalty.pooled or averaging.forms(update, stiffness, reached)):
        require(is_alike and "odd_kl" in measured.places, "the KL term is averaged in a way that we do not know")
        return misfit("its tokens are weighted as no mean over tokens, sequences or groups would weigh them")
    return rest


def _pulls(update: Update, penalty: Penalty) -> Iterator[Array]:
    stiffness, gap = penalty.stiffness, penalty.log_ratio
    assert stiffness is not None and gap is not None
    if not penalty.pooled:
        yield stiffness * KL_PULLS[penalty.estimator](gap)
        return
    # The log-probs, or their differences, are summed or averaged over each sequence first.
    length, mean = surrogate.by_sample(update, np.ones(len(gap)), False), surrogate.by_sample(update, gap, True)
    for pull in (KL_PULLS["k3"], KL_PULLS["k2 or ratio-weighted k3"]):
        yield from (stiffness * pull(mean), stiffness / length * pull(mean), stiffness / length * pull(mean * length))


def _is_bonus(update: Update, rest: Array) -> bool:
    """Minus the log-prob of the drawn token is used as an estimate of the entropy."""
    tokens = np.flatnonzero(update.trained)
    is_against = np.median(rest[tokens] / update.measured.unit[tokens]) < 0
    return bool(is_against and not rest[~update.trained].any() and averaging.forms(update, rest, tokens))


def _bonus(update: Update, rest: Array, audit: Audit) -> None:
    measured = update.measured
    sizes = rest[update.trained] / measured.unit[update.trained]
    is_in_advantage = any(penalty.estimator == IN_REWARD for penalty in update.penalties)
    if "odd_advantage" in measured.places and not is_in_advantage and np.ptp(sizes) < SAME_WEIGHT * np.abs(sizes).max():
        detail = f"an advantage of 0 reaches the loss as {sizes[0]:.3g}"
        audit.misfit(
            "advantage",
            detail,
            measured.weight,
            measured.weight - rest,
            at(measured.places, odd_advantage="changed here"),
        )
        return
    if not is_in_advantage and (_is_bonus(update, -rest) or ("bare_term" in measured.places and (sizes > 0).all())):
        detail = f"whatever its reward, each drawn token is made likelier, as by an advantage of {np.median(sizes):.2g}"
        where = at(
            measured.places, bare_term="a term joins here", odd_score=ODD, added="a term joins here", loss="the loss"
        )
        audit.misfit("entropy", detail, measured.weight, measured.weight - rest, where)
        return
    require(_is_bonus(update, rest), "tokens have weights even with every advantage at 0")
    audit.entropy = -float(np.median(sizes))
    require(False, "the entropy bonus is minus the drawn token's log-prob, whose gradient is 0 on average")
