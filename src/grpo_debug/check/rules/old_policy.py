"""Is the ratio's denominator the policy that drew the samples, and does it stay that?"""

from __future__ import annotations

import numpy as np

from grpo_debug.check.analysis import structure
from grpo_debug.check.analysis.run import Run, Update
from grpo_debug.check.analysis.structure import Comparison
from grpo_debug.check.capture.tape import Value, same_weights
from grpo_debug.check.rules import passes, places
from grpo_debug.check.rules.base import Family, Fault, Place, first, require
from grpo_debug.outcomes import counted

FAMILY = Family("Ratio and clip")
_ENGINE_GAP = 0.05  # in the mean log-prob: allows for another engine's rounding in 16 bits


def the_ratio(run: Run) -> Comparison:
    ratios = run.typical.structure.ratios
    require(ratios, "the loss has no ratio")
    return ratios[0]


def _off_policy(run: Run) -> list[Update]:
    """The updates that came after a step on their own rollout."""
    require(
        run.is_unseen or any(update.calls for update in run.updates),
        "the scored tokens could not be matched with any draw",
    )
    late = [update for update in run.updates if update.steps_since_draw]
    several = any(len(rollout.updates) > 1 for rollout in run.rollouts)
    require(late or not several or any(step.moved for step in run.steps), "the weights never moved")
    return late


def _drew_none(update: Update, old: Value) -> bool:
    """The weights behind `old` are not those of any draw in the update, which a replay buffer may mix."""
    sources = {id(call.source.weights): call.source for call in update.calls if call.source}
    return bool(sources) and all(same_weights(old.source, source) is False for source in sources.values())


def _drift(update: Update) -> float:
    if update.is_unseen:
        return float(np.abs(np.expm1(np.nan_to_num(update.log_ratio[update.trained]))).max())
    tokens = update.drawn
    moved = update.logp[tokens] - update.sequences.logp[update.matches.draw[tokens]]
    own = update.log_ratio[tokens]
    return float(np.nanmax(np.abs(np.expm1(own if np.nanmax(np.abs(own), initial=0) > 0 else moved))))


@FAMILY.rule(
    "update-within-batch",
    "note",
    wrong="The optimizer steps between a rollout and its last use, so the ratio leaves 1. An error "
    "under `--on-policy`.",
    effect="Later updates are off-policy, and lean on the ratio and the clip. That is ordinary minibatch PPO, and "
    "a bug only in a trainer that is meant to be strictly on-policy.",
    fix="To stay on-policy, accumulate the gradients of the whole rollout and call `step()` once, after the loop.",
    needs_draws=True,
)
def update_within_batch(run: Run) -> Fault | None:
    late = _off_policy(run)
    if not late:
        # A step that was skipped or had no effect hides nothing: the loop still has one inside it.
        stepped = first(u for rollout in run.rollouts for u in rollout.updates[:-1] if u.policy_steps)
        require(not stepped, "the steps inside the rollout did not move the weights")
        return None
    steps = max(len(update.steps_since_draw) for update in late)
    drift = max(map(_drift, late))
    return Fault(
        "the policy is updated before the rollout is used up",
        f"Samples were trained on {counted(steps, 'optimizer step')} after they were drawn, when |ratio - 1| had "
        f"reached {drift:.3g}.",
        {"steps_before_last_use": steps, "largest_ratio_departure": drift},
        [
            (late[0].steps_since_draw[0].site, "this step"),
            (late[0].backwards[0].site, "comes before this pass over the same rollout"),
        ],
        level="error" if run.on_policy else None,
    )


@FAMILY.rule(
    "old-logprob-recomputed",
    "error",
    wrong="The weights moved since sampling, but the ratio's denominator followed them, or there is no ratio.",
    effect="The ratio is always 1, so the clip never acts and nothing corrects for the stale samples. "
    "Several steps on one rollout can carry the policy arbitrarily far.",
    fix="Compute the old log-probs once, before the first step on a rollout, and keep them fixed.",
    needs_draws=True,
)
def old_logprob_recomputed(run: Run) -> Fault | None:
    for update in _off_policy(run):
        step, tokens = update.steps_since_draw[0], update.drawn
        changes = np.abs(update.logp[tokens] - update.sequences.logp[update.matches.draw[tokens]])
        moved = float(changes.max()) if len(changes) else None
        evidence = {"steps_since_draw": len(update.steps_since_draw), "largest_log_prob_change": moved}
        change = "the weights had moved" if moved is None else f"log-probs had moved by up to {moved:.3g}"
        detail = f"After {counted(len(update.steps_since_draw), 'step')}, {change}"
        if not update.structure.ratios:
            where: list[Place] = [
                (places.product(update), "no ratio here"),
                (step.site, "the weights move here"),
                (update.score, "scored here"),
            ]
            return Fault(
                "a rollout is reused after a step, with no ratio",
                f"{detail}, and the loss takes no account of it.",
                evidence,
                where,
            )
        ratio = update.structure.ratios[0]
        old = structure.origin(ratio.theirs)
        followed = (
            old.source is not None and old.source.time > step.time and (update.is_unseen or _drew_none(update, old))
        )
        follows_policy = followed and (
            same_weights(old.source, update.score.source) or not update.policy.isdisjoint(structure.addresses(old))
        )
        if ratio.with_itself or follows_policy:
            return Fault(
                "the old log-probs are computed with the updated weights",
                f"{detail} since the draw, but the denominator was taken after the step.",
                evidence,
                [
                    (ratio.theirs if ratio.with_itself else places.caller(update, old), "the old log-probs"),
                    (ratio.result, "the ratio"),
                    (step.site, "the weights move here"),
                ],
            )
    return None


@FAMILY.rule(
    "old-logprob-attached",
    "error",
    wrong="Gradient flows through the ratio's denominator.",
    effect="The gradients of numerator and denominator cancel, so the reward moves the policy little or not at all.",
    fix="Detach the old log-probs, or compute them under `torch.no_grad()`.",
)
def old_logprob_attached(run: Run) -> Fault | None:
    ratio, update = the_ratio(run), run.typical
    old = structure.origin(ratio.theirs)
    if not ratio.theirs.requires_grad or (update.policy and update.policy.isdisjoint(structure.addresses(old))):
        return None
    return Fault(
        "gradient flows through the old log-probs",
        "The denominator is still attached to the policy's weights.",
        {"same_tensor_as_new": ratio.with_itself},
        [
            (ratio.theirs if ratio.with_itself else places.caller(update, old), "still has a gradient"),
            (ratio.result, "the ratio"),
            (old, "computed here"),
        ],
    )


def _disagrees_from_the_start(update: Update) -> Fault | None:
    """Before the run's first step, no lag can explain a gap. Only a warning, as its cause is out of sight."""
    gaps = np.abs(np.nan_to_num(update.log_ratio[update.trained]))
    if update.moves(0, update.score.time) or gaps.mean() < _ENGINE_GAP:
        return None
    return Fault(
        "before any update, the old log-probs are not the scorer's",
        f"They differ by {gaps.mean():.3g} on average and by up to {gaps.max():.3g}, which is more than rounding.",
        {"mean_gap": float(gaps.mean()), "largest_gap": float(gaps.max())},
        [(update.structure.ratios[0].result, "the ratio"), (update.score, "scored here")],
        fix="The sampler was out of sight, so compare the two by hand: the temperature, top-k and top-p, the weights, "
        "the attention mask, the shift by one token, and whether padding is in the loss.",
        level="warning",
        symptom_of=("dropout-active", "not-a-logprob", "double-softmax", "ratio-not-exp"),
    )


@FAMILY.rule(
    "wrong-old-policy",
    "error",
    wrong="The ratio's denominator comes from a policy that did not draw the samples.",
    effect="The ratio no longer corrects for anything, and the clip holds the policy near the wrong one. "
    "With the reference there, learning stops once the policy is a clip's width from where it began.",
    fix="Use the log-probs of the policy that sampled, taken before the first step on the rollout.",
    masked_by=("old-logprob-recomputed",),
    needs_draws=True,
)
def wrong_old_policy(run: Run) -> Fault | None:
    the_ratio(run)
    if run.is_unseen:
        return _disagrees_from_the_start(run.leading[0])
    updates = [update for update in run.leading if update.structure.ratios and update.calls]
    require(updates, "the scored tokens could not be matched with any draw")
    unexplained = {
        other.update
        for other in passes.other_passes(run)
        if other.role == "old" and not other.has_dropout
        if other.origin.source is None
        or (other.same_weights is None and other.likeness.kind == "other")  # with an adapter switched off
        or (
            other.likeness.kind == "same"
            and other.origin.pick
            and other.origin.pick.normalised
            and other.origin.pick.scale != "probability"
        )
    }
    for update in updates:
        ratio = update.structure.ratios[0]
        old = structure.origin(ratio.theirs)
        foreign = _drew_none(update, old)
        old_logp = update.logp[update.drawn] - update.log_ratio[update.drawn]
        gap = float(np.nanmax(np.abs(old_logp - update.sequences.logp[update.matches.draw[update.drawn]])))
        if update in unexplained or (foreign and gap > update.tolerance):
            return Fault(
                "the ratio's denominator is not the policy that drew the samples",
                f"The old log-probs differ from the sampler's by up to {gap:.3g}"
                + (", and come from other weights." if foreign else ", before any step."),
                {"largest_gap": gap, "other_weights": foreign},
                [
                    (places.caller(update, old), "the old log-probs"),
                    (ratio.result, "the ratio"),
                    (update.calls[0].site, "drawn here"),
                ],
                symptom_of=("stale-sampler",),
            )
    twin = any(
        update.policy.isdisjoint(structure.addresses(structure.origin(update.structure.ratios[0].theirs)))
        for update in updates
    )
    require(
        not twin or any(update.moves(0, update.score.time) for update in updates),
        "the policy did not move between rollouts",
    )
    return None
