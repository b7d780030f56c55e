"""Does the KL term pull the policy towards a frozen reference?"""

from __future__ import annotations

from grpo_debug.check.analysis import structure
from grpo_debug.check.analysis.penalty import Penalty
from grpo_debug.check.analysis.run import Run, Update
from grpo_debug.check.capture.tape import descendants, same_weights
from grpo_debug.check.rules import passes, places
from grpo_debug.check.rules.base import Family, Fault, Place, first, require

FAMILY = Family("KL")
_NO_TERM = "the loss has no KL term"


def _penalties(run: Run) -> list[tuple[Update, Penalty]]:
    found = [(update, penalty) for update in run.leading for penalty in update.penalties]
    require(found, _NO_TERM)
    return found


def _after_moves(run: Run) -> list[tuple[Update, Penalty]]:
    """The penalties of rollouts that began with other weights than the rollout before."""
    pairs = zip(run.leading, run.leading[1:], strict=False)
    moved = {later for earlier, later in pairs if later.moves(earlier.score.time, later.score.time)}
    found = [(update, penalty) for update, penalty in _penalties(run) if update in moved]
    require(found, "the policy did not move between rollouts")
    require(all(penalty.reference.source for _, penalty in found), "the weights behind the reference were not seen")
    return found


def _reference(update: Update, penalty: Penalty) -> list[Place]:
    return [(places.caller(update, penalty.reference), "the reference"), (penalty.place, "the KL term")]


def _term(update: Update, penalty: Penalty) -> list[Place]:
    values = update.structure.values
    carried = descendants(values, [penalty.place])
    weighted = descendants(values, [advantage.value for advantage in update.structure.advantages])
    joined = first(value for value in values if value in carried and value in weighted and value.name in ("add", "sub"))
    return [(penalty.place, "the KL term"), (joined, "joins the loss here")]


def _is_samplers_own(update: Update, penalty: Penalty) -> bool:
    source = penalty.reference.source
    return source is not None and any(call.source and call.source.site == source.site for call in update.calls)


@FAMILY.rule(
    "kl-to-old",
    "error",
    wrong="The penalty is against the old policy, refreshed every rollout, not a frozen reference.",
    effect="It is 0 at the start of every rollout, so it only slows the drift and never bounds it. "
    "Nothing holds the policy near the model that it started from.",
    fix="Keep a frozen copy of the starting policy, `copy.deepcopy(policy).requires_grad_(False)`, and take "
    "the KL against that.",
)
def kl_to_old(run: Run) -> Fault | None:
    for update, penalty in _penalties(run):
        anchored = (
            same_weights(penalty.reference.source, run.leading[-1].calls[0].source if run.leading[-1].calls else None)
            is False
        )
        frozen_denominator = (
            anchored and update.policy.isdisjoint(structure.addresses(penalty.reference)) and not _refreshed(run)
        )
        if (penalty.is_old or _is_samplers_own(update, penalty)) and not frozen_denominator:
            return Fault(
                "the KL term is against the old policy",
                "Its reference is the sampling policy's own log-probs, which are new with every rollout.",
                {"reference": "old log-probs"},
                _reference(update, penalty)[::-1],
                symptom_of=("reference-not-frozen",) if not penalty.is_old else (),
            )
    moved = _after_moves(run)
    copies = [
        (update, penalty)
        for update, penalty in moved
        if update.policy.isdisjoint(structure.addresses(penalty.reference))
    ]
    if not copies or not all(same_weights(penalty.reference.source, update.score.source) for update, penalty in copies):
        return None
    require(len(copies) > 1, "one refresh of the reference was seen, too few to tell how often it happens")
    return Fault(
        "the reference is refreshed every rollout, so it is the old policy",
        f"At the start of each of {len(copies) + 1} rollouts its weights equalled the policy's, which had moved.",
        {"refreshes": len(copies)},
        _reference(*copies[0]),
    )


def _refreshed(run: Run) -> bool:
    sources = [penalty.reference.source for update in run.leading for penalty in update.penalties[:1]]
    return any(same_weights(sources[0], source) is False for source in sources)


@FAMILY.rule(
    "reference-not-frozen",
    "error",
    wrong="The reference shares weights with the policy, or is trained.",
    effect="The reference moves with the policy, so the KL stays near 0 and restrains nothing.",
    fix="`reference = copy.deepcopy(policy).requires_grad_(False)`, kept out of the optimizer.",
)
def reference_not_frozen(run: Run) -> Fault | None:
    found = [(u, penalty) for u, penalty in _penalties(run) if not penalty.is_old and not _is_samplers_own(u, penalty)]
    require(found, "the KL term's reference is the old policy")
    for update, penalty in found:
        weights = structure.addresses(penalty.reference)
        if step := first(step for step in run.steps if not weights.isdisjoint(step.moved & step.with_gradient)):
            shared = len(weights & update.policy)
            return Fault(
                "the reference shares weights with the policy" if shared else "the reference is trained",
                f"The optimizer changed {len(weights & step.moved)} of its {len(weights)} parameter tensors.",
                {"parameters": len(weights), "shared_with_policy": shared},
                [*_reference(update, penalty), (step.created or step.site, "this optimizer changes it")],
            )
    require(any(step.moved for step in run.steps), "the weights never moved")
    require(all(penalty.reference.source for _, penalty in found), "the weights behind the reference were not seen")
    return None


@FAMILY.rule(
    "wrong-reference",
    "warning",
    wrong="Before any update, the reference is not the policy: another initialisation, or the base model under "
    "a trained adapter.",
    effect="From the first step the penalty drags the policy towards another model, whatever the reward says.",
    fix="Copy the reference from the policy once that is loaded and warmed up, just before the RL phase.",
    masked_by=("dropout-active", "not-a-logprob"),
)
def wrong_reference(run: Run) -> Fault | None:
    update = run.leading[0]
    _penalties(run)
    require(
        any(penalty.gap is not None for penalty in update.penalties),
        "the reference was not seen before the first update",
    )
    other = first(found for found in passes.other_passes(run) if found.role == "reference" and found.update is update)
    if other is None or other.same_weights or other.likeness.kind != "other":
        return None
    return Fault(
        "the reference is another model than the starting policy",
        f"Before any update, their log-probs differ by up to {other.gap:.3g}.",
        {"largest_gap": other.gap},
        _reference(update, update.penalties[0]),
    )


def _judged(run: Run) -> list[tuple[Update, Penalty]]:
    found = [(update, penalty) for update, penalty in _penalties(run) if penalty.effect != "unknown"]
    require(found, "the KL term is over a vocabulary too large to replay")
    return found


@FAMILY.rule(
    "kl-no-effect",
    "error",
    wrong="The penalty has no gradient, or none in expectation.",
    effect="The KL shows in the logged loss and restrains nothing.",
    fix="With `d = ref_logp - logp` and `logp` attached, use `d.exp() - d - 1`. The plain log-ratio works only "
    "inside the reward.",
)
def kl_no_effect(run: Run) -> Fault | None:
    for update, penalty in _judged(run):
        if penalty.effect == "detached":
            detail = "Replayed with the reference moved away, the loss changed and its gradient did not."
            return Fault("the KL term has no gradient", detail, {"gradient": 0.0}, _term(update, penalty))
        if penalty.effect == "zero-mean":
            return Fault(
                "the KL term is a plain log-ratio, whose gradient is 0 on average",
                "Replayed with the reference moved away, its gradient stayed the same: it does not "
                "depend on the reference.",
                {"coefficient": penalty.coefficient},
                _term(update, penalty),
            )
    return None


@FAMILY.rule(
    "kl-sign",
    "error",
    wrong="The penalty pushes away from the reference.",
    effect="Divergence is rewarded, and the more there is, the harder it is pushed. The policy degenerates.",
    fix="Add the KL to the loss that is minimised: `loss = -objective + beta * kl`.",
    masked_by=("kl-no-effect",),
)
def kl_sign(run: Run) -> Fault | None:
    ascends = any(step.ascends for update in run.updates for step in update.policy_steps)
    for update, penalty in _judged(run):
        reversed_by_optimizer = ascends and penalty.estimator != "k1 in the reward"
        if penalty.effect == ("pulls" if reversed_by_optimizer else "pushes"):
            return Fault(
                "the KL term pushes the policy away from the reference",
                "Replayed with the policy a little off the reference, the update widens the gap.",
                {"coefficient": None if penalty.coefficient is None else -penalty.coefficient},
                _term(update, penalty)[::-1],
                symptom_of=("objective-sign",),
            )
    return None
