"""Is the ratio new over old, and does the clip stop the right moves?"""

from __future__ import annotations

import itertools

import numpy as np

from grpo_debug.check.analysis import averaging, groups
from grpo_debug.check.analysis.response import Response
from grpo_debug.check.analysis.run import Run, Update
from grpo_debug.check.capture.tape import Value
from grpo_debug.check.rules import old_policy, places
from grpo_debug.check.rules.base import Family, Fault, Place, first, require
from grpo_debug.check.rules.old_policy import the_ratio

FAMILY = Family(old_policy.FAMILY.name)
_SIGNS = {1: "positive", -1: "negative"}
_MISREAD_RATIO = ("ratio-not-exp", "not-a-logprob")


def _response(run: Run) -> Response:
    the_ratio(run)
    return run.typical.response


@FAMILY.rule(
    "ratio-not-exp",
    "error",
    wrong="The difference or the quotient of log-probs is used as the ratio.",
    effect="A difference starts at 0, below the clip range, so samples with a negative advantage get no gradient "
    "and the rest get no trust region. A quotient of log-probs moves the wrong way.",
    fix="`ratio = torch.exp(logp - old_logp)`",
)
def ratio_not_exp(run: Run) -> Fault | None:
    ratio = the_ratio(run)
    if ratio.result.name == "div" and not ratio.of_probabilities:
        detail = "Log-probs are divided; the quotient falls when a token becomes likelier."
        return Fault(
            "the ratio is a quotient of log-probs", detail, {"form": "quotient"}, [(ratio.result, "divided here")]
        )
    response = _response(run)
    if abs(response.slope) > 0.05 or ratio.of_probabilities:
        return None
    lost = "" if response.alive_at_one[-1] else " Tokens with a negative advantage get no gradient at all."
    return Fault(
        "the log-ratio is used as the ratio, with no `exp`",
        f"Replayed with shifted log-probs, a token's gradient does not grow with its probability.{lost}",
        {"form": "difference", "slope": response.slope, "negative_advantages_trained": response.alive_at_one[-1]},
        [(ratio.result, "0, not 1, before any step"), (places.product(run.typical), "used here")],
    )


@FAMILY.rule(
    "ratio-inverted",
    "error",
    wrong="The ratio is old over new.",
    effect="The gradient points the other way, so better samples become less likely, and the clip acts "
    "on the wrong side.",
    fix="`ratio = torch.exp(logp - old_logp)`: new minus old.",
    masked_by=_MISREAD_RATIO,
)
def ratio_inverted(run: Run) -> Fault | None:
    response = _response(run)
    if response.slope > -0.05:
        return None
    return Fault(
        "the ratio is old over new",
        "Replayed with a token made likelier, its ratio fell.",
        {"slope": response.slope},
        [(the_ratio(run).result, "upside down")],
    )


def clip_problems(response: Response) -> list[str]:
    problems = [
        f"a token with a {word} advantage gets no gradient at a ratio of 1"
        for sign, word in _SIGNS.items()
        if not response.alive_at_one[sign]
    ]
    for sign, word in _SIGNS.items():
        wrong, right = response.cuts.get((sign, -sign)), response.cuts.get((-sign, -sign))
        # A cut further out than the trust region's own is a dual clip, or a guard against overflow.
        if wrong is not None and (right is None or abs(np.log(wrong)) < abs(np.log(right)) * 1.02 + 0.002):
            side = "below" if sign > 0 else "above"
            problems.append(
                f"a token with a {word} advantage gets no gradient {side} a ratio of {wrong:.2f}, "
                "where it most needs one"
            )
    if response.ignores_size and (1, 1) in response.cuts and (-1, -1) not in response.cuts:
        problems.append(
            "the clipped term lacks the advantage: large positive ones are capped, and negative ones never clipped"
        )
    return problems


def clip_fault(response: Response, where: list[Place]) -> Fault:
    stops = {
        f"{_SIGNS[sign]} advantage, ratio {'rising' if side > 0 else 'falling'}": at
        for (sign, side), at in response.cuts.items()
    }
    detail = f"Replayed over a range of ratios, {'; and '.join(clip_problems(response))}."
    return Fault("the clip removes the wrong gradients", detail, {"gradient_stops_at": stops}, where)


def sums_over_tokens(response: Response) -> bool:
    return response.steepest > 1.5


@FAMILY.rule(
    "sequence-ratio",
    "warning",
    wrong="Log-probs are summed over a sequence before the ratio, with no division by length.",
    effect="The ratio is a product over tokens. For long completions it leaves the clip range after the smallest "
    "step, and its variance explodes.",
    fix="Take the ratio per token; or divide the summed log-ratio by the length, as GSPO does, and narrow the clip.",
    masked_by=_MISREAD_RATIO,
)
def sequence_ratio(run: Run) -> Fault | None:
    response = _response(run)
    if not sums_over_tokens(response):
        return None
    ratio = the_ratio(run)
    summed = first(places.in_loss(run.typical, ("sum",)))
    return Fault(
        "the ratio is a product over the whole sequence",
        "Raising every token's log-prob by 0.01 raises a sequence's log-ratio by up to "
        f"{0.01 * response.steepest:.2f}.",
        {"tokens_summed": round(response.steepest)},
        [
            (ratio.result, "the ratio"),
            (summed, "summed here"),
            (first(places.in_loss(run.typical, ("exp",), [ratio.result])), "exponentiated here"),
        ],
    )


@FAMILY.rule(
    "broken-clip",
    "error",
    wrong="The clip stops the wrong moves: max for min, a bare clamp with no min, bounds that exclude 1.",
    effect="A token that has moved the wrong way gets no gradient to bring it back, or one that has moved far "
    "the right way is pushed on without limit.",
    fix="`-torch.min(ratio * adv, ratio.clamp(1 - eps, 1 + eps) * adv)`",
    masked_by=_MISREAD_RATIO,
)
def broken_clip(run: Run) -> Fault | None:
    response = _response(run)
    problems = clip_problems(response)
    if not problems:
        require(response.cuts or response.bends, "the loss has no clip")
        return None
    require(
        not response.branched, "the script branches on the ratio or the advantage, so the clip could not be replayed"
    )
    update = run.typical
    after_ratio = [comparison.result for comparison in update.structure.ratios]
    return clip_fault(
        response,
        [
            (
                first(places.in_loss(update, ("min", "max", "minimum", "maximum", "where"), after_ratio)),
                "the choice between the two terms",
            ),
            (first(places.in_loss(update, ("clamp",), after_ratio)), "the clamp"),
            (places.product(update), "the advantage is applied here"),
        ],
    )


@FAMILY.rule(
    "objective-sign",
    "error",
    wrong="The update lowers the probability of better-rewarded samples.",
    effect="The policy learns to minimise the reward.",
    fix="Minimise `-(ratio * advantage)`: negate the objective exactly once, and subtract the mean from the reward.",
    masked_by=("ratio-inverted",),
)
def objective_sign(run: Run) -> Fault | None:
    update = run.typical
    unit = update.probe.unit
    require(unit.any(), "no gradient reaches the scores")
    step = first(step for each in run.updates for step in each.policy_steps if step.with_gradient)
    centring = update.structure.advantages[0].centring
    reversed_centring = centring is not None and centring.sign < 0
    ascends = bool(step and step.ascends)
    if (np.median(unit[unit != 0]) > 0) != (reversed_centring != ascends):
        return None
    negations = places.in_loss(update, ("neg",))
    quotient = any(ratio.result.name == "div" and not ratio.of_probabilities for ratio in update.structure.ratios)
    return Fault(
        "the update makes better-rewarded samples less likely",
        "Replayed with a higher reward for a sample, the step would lower its tokens' log-probs.",
        {"weight_per_unit_advantage": -abs(float(np.median(unit[unit != 0]))), "optimizer_maximises": ascends},
        [
            (centring.result if centring and reversed_centring else None, "the reward is subtracted from the baseline"),
            ((step.created or step.site) if step and ascends else None, "this optimizer ascends"),
            (negations[-1] if negations else None, "negated here"),
            (places.reduction(update), "the loss"),
            (places.product(update), "the advantage is applied here"),
            (update.backwards[0].loss, "the loss"),
        ],
        symptom_of=("ratio-not-exp",) if quotient else (),
    )


@FAMILY.rule(
    "uneven-normalization",
    "warning",
    wrong="Samples' relative weights depend on how the batch is cut into micro-batches.",
    effect="The gradient changes with the micro-batch size: samples in small or short micro-batches count for more.",
    fix="Divide every micro-batch's sum by one count, of tokens or of sequences, taken over the whole batch.",
    masked_by=_MISREAD_RATIO,
)
def uneven_normalization(run: Run) -> Fault | None:
    require((run.typical.probe.slots >= 0).any(), "the advantages could not be traced to single samples")
    for rollout in run.rollouts:
        update = rollout.updates[0]
        found = averaging.of(update)
        baselines = groups.of(rollout).baselines
        # A mean over each group's tokens is an objective of its own, not an accident of batching.
        by_group = len(found.sizes) <= len(baselines) and set(found.sizes) == {len(members) for members in baselines}
        if found.uneven and not (by_group and _are_groups(update, found, baselines)):
            return Fault(
                "each micro-batch is averaged on its own, so samples are weighted unevenly",
                f"Micro-batches of {_few(found.sizes)} samples ({_few(found.tokens)} tokens) count equally, so "
                f"one sample can weigh {found.uneven:.2f} times as much as another.",
                {"weight_ratio": found.uneven, "samples": list(found.sizes), "tokens": list(found.tokens)},
                [
                    (_last_average(update), "averaged here"),
                    (update.backwards[0].site, "accumulated here"),
                    (places.reduction(update), "summed here"),
                ],
            )
    return _discarded_micro_batches(run)


def _discarded_micro_batches(run: Run) -> Fault | None:
    """A step skipped now and then is a guard. Before every step, it is a `zero_grad` in the wrong place."""
    pairs = [pair for rollout in run.rollouts for pair in itertools.pairwise(rollout.updates) if pair[1].policy_steps]
    steps = sum(bool(update.policy_steps) for update in run.updates)
    if steps < 2 or len(pairs) < steps or not all(averaging.is_discarded(*pair) for pair in pairs):
        return None
    lost, kept = pairs[0]
    return Fault(
        "the gradients of earlier micro-batches are cleared before the step",
        f"Before each of {steps} steps, gradients of other samples were computed and thrown away. "
        f"{len(lost.drawn)} tokens of the first batch got no weight, and {len(kept.drawn)} got all of it.",
        {"steps": steps, "tokens_discarded": len(lost.drawn), "tokens_applied": len(kept.drawn)},
        [
            (lost.period.cleared, "cleared here"),
            (lost.backwards[0].site, "accumulated here"),
            (kept.policy_steps[0].site, "applied here"),
        ],
        fix="Call `optimizer.zero_grad()` just after `optimizer.step()`, and not between the micro-batches.",
    )


def _are_groups(update: Update, found: averaging.Averaging, baselines: list[list[groups.Sample]]) -> bool:
    offsets = np.cumsum([0, *(advantage.value.size for advantage in update.structure.advantages)])
    start = {
        advantage.value: int(offset) for advantage, offset in zip(update.structure.advantages, offsets, strict=False)
    }
    pools = {frozenset(start.get(s.advantage.value, -1) + s.element for s in members) for members in baselines}
    return pools >= set(found.slots)


def _last_average(update: Update) -> Value | None:
    found = [value for value in places.in_loss(update, ("mean", "sum")) if value.time <= update.backwards[0].loss.time]
    return found[-1] if found else None


def _few(numbers: tuple[int, ...]) -> str:
    return ", ".join(map(str, numbers[:6])) + (", …" if len(numbers) > 6 else "")
