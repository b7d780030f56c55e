"""Audits the surrogate's three factors: the advantage, the averaging, and the response to the ratio."""

from __future__ import annotations

import numpy as np

from grpo_debug.check.facts import averaging, formula, groups, surrogate
from grpo_debug.check.facts.ledger import ODD, Audit, Misfit, share
from grpo_debug.check.facts.run import LEAST_SIGNAL, Run, Update
from grpo_debug.check.facts.surrogate import NO_SLOPE, SAME_WEIGHT
from grpo_debug.check.recording.schema import NONE, SAME_NUMBER, Array, at, require

_MEASURED_UP_TO = 1.4  # the largest log-ratio at which the response is read
_SAME_SCALE = 0.1  # of a spread, with an epsilon and either correction


def of_advantages(run: Run, audit: Audit) -> None:
    for update in (update for update in run.updates if update.measured.blended.any()):
        measured = update.measured
        where = at(measured.places, odd_ratio=ODD, odd_score=ODD, odd_loss=ODD)
        if (response := run.typical.measured.response) and response.pooled and not measured.guessed:
            where += at(measured.places, ratio="the ratio", exp="exponentiated here")
        if any(place for place, _ in where) and "odd_advantage" not in measured.places:
            detail = "a token's gradient follows the advantages of several samples"
            audit.misfit(
                "advantage",
                detail,
                measured.weight,
                measured.weight * ~measured.blended,
                where + at(measured.places, product="applied here"),
            )
        require(False, "tokens get several advantages at once")
    require(not any(map(groups.per_token, run.rollouts)), "each token has an advantage of its own")
    for update in run.updates:
        _as_they_arrive(update, audit)
    fit = formula.of(run)
    require(
        not run.typical.measured.slots[0].formula.networks & run.typical.policy, "a critic takes part in the advantages"
    )
    if fit.off in ("baseline", "shape"):
        update, places = run.typical, fit.formula.places
        expected = _standardised(update) * update.measured.unit
        real = update.values * update.measured.unit
        detail = (
            f"a group's baseline was {fit.example[0]:.4g}, where its mean reward is {fit.example[1]:.4g}"
            if fit.off == "baseline"
            else "within a group they are not the rewards less one baseline, over one divisor"
        )
        where = at(places, baseline="the baseline", subtracted="is subtracted here", value="the advantages")
        audit.misfit("advantage", detail, real, expected * (real @ expected) / (expected @ expected or 1), where)
    if not groups.are_known(run):
        _growing_groups(run, audit)
        require(False, groups.ALONE)
    for rollout in run.rollouts:
        is_pure = all(len(groups.prompts_in(members)) == 1 for members in groups.of(rollout).by_pool.values())
        require(
            is_pure or not groups.has_prompts(rollout),
            "the samples that share a baseline could not be shown to share a prompt",
        )
        require(
            is_pure or len(groups.of(rollout).by_prompt) == len(groups.of(rollout).samples),
            "episodes that share a baseline start from several states, and some from the same",
        )


def _growing_groups(run: Run, audit: Audit) -> None:
    """Each sample's baseline may be taken before the rest of its group is in."""
    members = max(groups.of(run.rollouts[0]).by_prompt.values(), key=len, default=[])
    pools = {tuple(sorted(sample.slot.pool.rewards)) for sample in members if sample.slot.pool}
    if len(pools) > 2 and max(map(len, pools)) == len(members):  # leaving one out would make them all smaller
        detail = f"the {len(members)} samples of one prompt are measured against {len(pools)} different sets of rewards"
        where = at(members[0].slot.formula.places, baseline="the baseline", subtracted="is subtracted here")
        audit.misfits.append(Misfit("advantage", detail, 1.0, int(run.typical.trained.sum()), where))


def _standardised(update: Update) -> Array:
    slots = [slot.first or slot for slot in update.measured.slots]
    found = [(s.reward - np.mean(s.pool.rewards)) / (np.std(s.pool.rewards) or 1) if s.pool else 0 for s in slots]
    return np.asarray(np.nan_to_num(np.append(found, 0))[update.measured.slot])


def _as_they_arrive(update: Update, audit: Audit) -> None:
    """On their way into the loss, advantages may be whitened over the batch or clipped, and nothing else."""
    measured, tokens = update.measured, update.measured.slot != NONE
    arrived, computed = measured.advantage[tokens], update.values[tokens]
    if not np.isfinite(computed).all() or not len(computed):
        return
    staged = np.array([(slot.first.value, slot.value) for slot in measured.slots if slot.first]).reshape(-1, 2).T
    if staged.size and np.ptp(staged[0]):
        slope, intercept = np.polyfit(staged[0], staged[1], 1)
        require(
            slope > 0 and np.allclose(slope * staged[0] + intercept, staged[1], atol=SAME_WEIGHT),
            "the second round of normalising is no plain whitening",
        )
    limit = float(np.abs(arrived).max())
    if np.allclose(arrived, computed.clip(-limit, limit), rtol=SAME_WEIGHT, atol=SAME_NUMBER):
        if limit < np.abs(computed).max() * (1 - SAME_WEIGHT) and limit > LEAST_SIGNAL:
            audit.advantage_clip = limit
        if limit > LEAST_SIGNAL or np.abs(computed).max() <= LEAST_SIGNAL:
            return
    if all(misfit.factor != "advantage" for misfit in audit.misfits):
        worst = np.abs(arrived - computed).argmax()
        detail = f"an advantage of {computed[worst]:.3g} reaches the loss as {arrived[worst] + 0.0:.3g}"
        where = at(
            measured.places,
            odd_advantage="changed here",
            odd_loss=ODD,
            last_move="the advantages",
            product="applied here",
        )
        audit.misfit("advantage", detail, arrived * measured.unit[tokens], computed * measured.unit[tokens], where)


def of_averaging(run: Run, audit: Audit) -> None:
    require(run.typical.measured.unit.any(), "no gradient reaches the scores")
    _counted_twice(run, audit)
    for update in run.updates:
        found, measured = averaging.of(update), update.measured
        if found.forms == (averaging.OWN,):
            require(not any(map(groups.per_token, run.rollouts)), "each token has an advantage of its own")
            require(not measured.guessed, "the arithmetic from the rewards to the advantages was not seen")
            require(not _scales_by_spread(update), "the advantages are scaled out of sight")
            require(not measured.selection, f"the tokens are weighted by {measured.selection}")
            tokens = np.flatnonzero(measured.slot != NONE)
            unit = measured.unit[tokens]
            fits = [(unit @ (1 / d) / (1 / d @ (1 / d))) / d for _, d in averaging.divisors(update, tokens)]
            nearest = min(fits, key=lambda fit: share(unit, fit))
            detail = (
                f"some tokens weigh {np.max(unit / nearest) / np.min(unit / nearest):.3g} times as much as "
                "others, beside the nearest mean over tokens, sequences or groups"
            )
            where = at(
                measured.places,
                odd_loss=ODD,
                odd_score=ODD,
                odd_ratio=ODD,
                odd_advantage=ODD,
                advantage_factor="the advantages are weighted here",
                factor_applied="weighted here",
                factor="by this",
            )
            audit.misfit(
                "averaging",
                detail,
                unit,
                nearest,
                where + at(measured.places, reduction="summed here", last_average="averaged here"),
            )
            return
        require(not found.uneven, "each micro-batch is averaged on its own")


def _counted_twice(run: Run, audit: Audit) -> None:
    """One draw gets one advantage several times over, in every rollout."""
    repeats = []
    for update in run.leading:
        tokens = update.drawn[update.measured.slot[update.drawn] != NONE]
        pairs, uses = np.unique([update.measured.slot[tokens], update.join.draw[tokens]], axis=1, return_counts=True)
        repeats.append((len(np.unique(pairs[0][uses > 1])), int((uses - 1).sum()), len(np.unique(pairs[0]))))
    (twice, extra, samples), measured = repeats[0], run.leading[0].measured
    is_steady = len(repeats) > 1 and all(0 < count < total for count, _, total in repeats)
    if is_steady and all(update.join.exact.all() or update.measured.micro_batch.any() for update in run.leading):
        detail = f"in one update, {twice} of {samples} samples are trained on more than once, and the others once"
        where = at(
            measured.places, subset="the rows are taken here", last_move="the advantages", product="applied here"
        )
        audit.misfits.append(Misfit("averaging", detail, extra / int(run.leading[0].trained.sum()), extra, where))


def _scales_by_spread(update: Update) -> bool:
    slots = update.measured.slots
    spreads = np.array([*(np.std(slot.pool.rewards) if slot.pool else 0 for slot in slots), 0])[update.measured.slot]
    tokens = np.flatnonzero((update.measured.slot != NONE) & (spreads > 0))
    weights = update.measured.unit * spreads
    return (
        not slots[0].formula.divides
        and len(tokens) > 0
        and any(
            np.ptp(weights[tokens] * divisor) < _SAME_SCALE * np.abs(weights[tokens] * divisor).max()
            for _, divisor in averaging.divisors(update, tokens)
        )
    )


def of_response(run: Run, audit: Audit) -> None:
    has_ratio = run.typical.ratio is not None
    family = surrogate.recognise(run.response) if has_ratio else None
    if has_ratio and abs(run.response.slope - 1) > NO_SLOPE and run.response.steepest < 1.1 * abs(run.response.slope):
        measured = run.typical.measured
        detail = f"a token's weight grows as its ratio to the power of {run.response.slope:.3g}, and not of 1"
        where = at(
            measured.places,
            product_again="multiplied by it again",
            odd_ratio=ODD,
            odd_loss=ODD,
            ratio="the ratio",
            exp="exponentiated here",
            product="applied here",
        )
        audit.misfit("ratio", detail, measured.weight, measured.idle, where)
    elif has_ratio and not family and _is_plain_curve(run):
        measured = run.typical.measured
        detail = "replayed over a range of ratios, a token's weight follows no known clip, cap or soft gate"
        where = at(
            measured.places, odd_ratio=ODD, odd_loss=ODD, product="applied here", clamp="the clamp", ratio="the ratio"
        )
        audit.misfit("surrogate", detail, measured.weight, measured.idle, where)
    require(family or not has_ratio, "a token's weight follows its ratio in a way that we do not know")
    for update in run.updates:
        measured = update.measured
        require((update.ratio is not None) == has_ratio, "only some updates have a ratio")
        real, expected = measured.weight - measured.idle, measured.unit * measured.advantage
        if measured.correction is not None:
            require(
                surrogate.correction(update),
                "the tokens are weighted by a ratio of two frozen policies that we do not know",
            )
            expected = expected * measured.correction
        if family:
            expected = _responding(update, family, run.response.pooled, real, expected)
        # An off-policy mask drops whole samples that have drifted, if their advantage is below 0.
        dropped = (
            (surrogate.by_sample(update, real != 0, False) == 0) & (measured.advantage < 0) & bool(measured.selection)
        )
        residual = share(real, np.where(dropped, 0.0, expected))
        where = at(measured.places, odd_loss=ODD, odd_advantage=ODD)
        if residual > SAME_WEIGHT and where[0][0] and not measured.selection:
            audit.misfit(
                "surrogate",
                "the tokens' weights are not the product of their advantage, ratio and averaging",
                real,
                expected,
                where,
            )
        require(residual < SAME_WEIGHT, "the tokens' real weights are not those that the loss gives when it is probed")
        audit.residual = max(audit.residual, residual)


def _is_plain_curve(run: Run) -> bool:
    """One curve holds for every token. Masks, branches and cuts that vary by token would blur what was measured."""
    response, measured = run.response, run.typical.measured
    is_blurred = response.cuts or response.pooled or response.branched or measured.selection
    return bool(response.curve) and not is_blurred and measured.correction is None


def _responding(update: Update, family: surrogate.Surrogate, pooled: bool, real: Array, at_one: Array) -> Array:
    log_ratio = np.nan_to_num(update.log_ratio)
    if pooled and update.ratio and update.ratio.per_token:
        log_ratio = surrogate.by_sample(update, log_ratio, True)
    # A cut is known only so closely, and nothing is known of one that guards against overflow.
    sides = [
        at_one * np.where(update.measured.advantage > 0, *(family.curve(log_ratio + step, sign) for sign in (1, -1)))
        for step in (0, -SAME_WEIGHT / 4, SAME_WEIGHT / 4)
    ]
    is_free = ((sides[1] == 0) != (sides[2] == 0)) | ((np.abs(log_ratio) > _MEASURED_UP_TO) & (real == 0))
    return np.where(is_free, real, sides[0])
