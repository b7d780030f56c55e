"""Are the samples drawn from the policy that is trained?"""

from __future__ import annotations

import itertools

from grpo_debug.check.analysis import agreement, duplicates, structure
from grpo_debug.check.analysis.replay import as_array
from grpo_debug.check.analysis.run import Run
from grpo_debug.check.capture import distributions
from grpo_debug.check.capture.draws import DETERMINISTIC
from grpo_debug.check.capture.tape import Draw
from grpo_debug.check.rules import passes, places
from grpo_debug.check.rules.base import Family, Fault, first, require, require_rollout

FAMILY = Family("Sampling", needs_draws=True)
STALE_AFTER = 10  # rollouts


def _calls(run: Run) -> list[Draw]:
    calls = [call for update in run.leading for call in update.calls]
    require(calls, "the scored tokens could not be matched with any draw")
    return calls


def _categorical_calls(run: Run) -> list[Draw]:
    calls = [] if run.is_unseen else [call for call in _calls(run) if call.rows is not None]
    require(calls or run.is_unseen, "the policy is not categorical")
    return calls


@FAMILY.rule(
    "sampled-from-logits",
    "error",
    wrong="The sampler's weights are logits or log-probs, not probabilities.",
    effect="Samples come from another distribution than the one that is trained, so the gradient is biased. "
    "Tokens with a low logit are never tried; with log-probs, the policy's preferences are reversed.",
    fix="Sample from `softmax(logits)`, or pass them by name: `Categorical(logits=logits)`.",
    needs_rollout=False,
)
def sampled_from_logits(run: Run) -> Fault | None:
    if run.failure and (weights := run.failure.weights):
        lowest = float(as_array(weights.data).min()) if weights.data is not None else None
        return Fault(
            "the sampler was given logits, and refused them",
            "No softmax lies between the network and the sampler"
            + (f"; the lowest weight was {lowest:.3g}." if lowest else "."),
            {"lowest_weight": lowest},
            [(run.failure.site, "this raised"), (weights, "the weights come from here")],
            explains_crash=True,
        )
    require_rollout(run)
    _categorical_calls(run)
    for update in run.leading:
        call = first(
            c
            for c in update.calls
            if c.rows is not None and c.method not in DETERMINISTIC and not c.weights.exponentiated
        )
        match = agreement.of(update) if call else None
        if call is None or (match and not match.differing and _is_own_distribution(call)):
            continue
        kind = "log-probs" if places.on_the_way(call.weights, ("log", "log_softmax")) else "logits"
        words, evidence = passes.drawn_and_scored(match) if match and match.differing else ("No softmax is applied", {})
        return Fault(
            f"the sampler draws from {kind}, not from probabilities",
            f"{words}; the sampler's weights are the {kind} themselves, divided by their sum.",
            {**evidence, "weights": kind},
            [
                (call.site, "drawn here"),
                (places.before(call.weights, call.site), "no softmax on the way"),
                (update.score, "scored here"),
            ],
        )
    return None


def _is_own_distribution(call: Draw) -> bool:
    """A policy that is positive by design, or a table of probabilities, needs no softmax."""
    root = distributions.tensor_of(distributions.chain(call.weights)[-1])
    positive = places.on_the_way(call.weights, ("softplus", "sigmoid"))
    return positive is not None or (root is not None and distributions.are_probabilities(root))


@FAMILY.rule(
    "double-softmax",
    "error",
    wrong="Probabilities are used where logits belong, in the sampler or in the scorer.",
    effect="The second softmax sees numbers between 0 and 1, so no token can be more than e times as likely as "
    "another. The policy stays close to uniform, and its gradient all but vanishes.",
    fix="Apply softmax once: pass raw logits on, or pass the probabilities as `probs=` and take their `log()`.",
)
def double_softmax(run: Run) -> Fault | None:
    calls = _categorical_calls(run)
    for update in run.leading:
        others = [structure.origin(comparison.theirs) for comparison in update.structure.comparisons[:4]]
        picks = [value.pick for value in (update.score, *others) if value.pick]
        sampled_twice = sum(call.second_softmax is not None for call in update.calls) > len(update.calls) / 2
        items = [*(update.calls if sampled_twice else ()), *picks]
        second = first(item.second_softmax for item in items if item.second_softmax)
        if second is not None:
            given = second.inputs[0]
            role = "sampler" if any(call.second_softmax is second for call in update.calls) else "scorer"
            return Fault(
                f"the {role} takes a softmax of probabilities",
                "Its input is non-negative and sums to 1 already.",
                {"where": role, "vocabulary": given.shape[-1]},
                [
                    (second, "the second softmax"),
                    (
                        places.on_the_way(given, ("softmax", "exp")) or places.network(given),
                        "already probabilities here",
                    ),
                    (calls[0].site if role == "sampler" else update.score, f"the {role}"),
                ],
            )
    return None


@FAMILY.rule(
    "temperature-mismatch",
    "error",
    wrong="Sampling, old, new or reference log-probs use different temperatures.",
    effect="The log-probs in the loss belong to another policy than the one that they are compared with or that drew "
    "the samples, so the gradient is biased. The ratio can stay at exactly 1 all the same.",
    fix="Divide the logits by the same temperature in sampling and in every scoring pass.",
    masked_by=("double-softmax", "sampled-from-logits"),
)
def temperature_mismatch(run: Run) -> Fault | None:
    _categorical_calls(run)
    if shown := passes.with_cause(run, "temperature"):
        match = shown[1]
        words, evidence = passes.drawn_and_scored(match)
        sampler = (places.on_the_way(match.call.weights, ("div", "mul")) or match.call.site, "the sampler's logits")
        scaled = places.on_the_way(match.score, ("div", "mul"))
        scorer = (
            scaled or places.on_the_way(match.score, ("log_softmax", "softmax")) or match.score,
            "the scorer's logits",
        )
        return Fault(
            f"tokens are sampled at {match.temperature:.3g} times the temperature that scores them",
            f"{words}; over the vocabulary, the two differ by a constant factor on the logits.",
            {**evidence, "temperature_ratio": match.temperature},
            [
                scorer,
                (match.call.site, "drawn here"),
                (places.on_the_way(match.score, ("getitem",)), "scored from here"),
                sampler,
            ],
        )
    if other := first(found for found in passes.other_passes(run) if found.likeness.kind == "temperature"):
        return Fault(
            f"the {other.role} log-probs use {other.likeness.temperature:.3g} times the policy's temperature",
            f"On the same weights they differ by up to {other.gap:.3g}, all of it a constant factor on the logits.",
            {"temperature_ratio": other.likeness.temperature, "largest_gap": other.gap, "pass": other.role},
            [
                (places.caller(other.update, other.origin), f"the {other.role} log-probs"),
                (other.origin, "computed here"),
                (other.update.score, "the policy's"),
            ],
        )
    return None


@FAMILY.rule(
    "truncated-sampling",
    "warning",
    wrong="Top-k, top-p or a penalty shapes sampling but not scoring.",
    effect="The samples come from a narrower distribution than the one that is trained, which biases the gradient. "
    "The ratio does not show it, since old and new log-probs both ignore the cut.",
    fix="Sample from the whole distribution (for `generate`: `top_k=0, top_p=1.0, repetition_penalty=1.0`, as it "
    "inherits others), or apply the same cut when scoring.",
    masked_by=("double-softmax", "sampled-from-logits"),
)
def truncated_sampling(run: Run) -> Fault | None:
    _categorical_calls(run)
    shown = passes.with_cause(run, "truncation", "shaping")
    if shown is None:
        return None
    match = shown[1]
    words, evidence = passes.drawn_and_scored(match)
    cut = places.on_the_way(match.call.weights, ("topk", "sort", "masked_fill", "setitem", "where", "scatter"))
    where = [(match.call.site, "drawn here"), (cut, "shaped here"), (match.score, "scored here")]
    if "truncation" not in match.causes:
        message = "the sampler reshapes the distribution, and the scorer does not"
        return Fault(message, f"{words}; some logits are changed after the network, as by a penalty.", evidence, where)
    return Fault(
        f"the sampler can draw {match.support[0]} tokens where the scorer normalises over {match.support[1]}",
        f"On average {match.mass_cut:.1%} of the probability is cut off. {words}.",
        {
            **evidence,
            "mass_cut_off": match.mass_cut,
            "sampler_support": match.support[0],
            "scorer_support": match.support[1],
        },
        where,
    )


@FAMILY.rule(
    "degenerate-group",
    "error",
    wrong="A group's members are not independent draws: argmax, a seed reset, no replacement.",
    effect="Identical members have equal rewards and teach nothing. Members forced to differ no longer follow the "
    "policy, so the gradient is biased.",
    fix="Draw each member independently: sample, with `replacement=True`, and seed once at the start.",
)
def degenerate_group(run: Run) -> Fault | None:
    calls = _calls(run)
    if call := first(call for call in calls if call.method in DETERMINISTIC):
        detail = f"The trained tokens are chosen by {call.method}, so one prompt always gives the same completions."
        return Fault(
            "completions are the likeliest ones, not samples",
            detail,
            {"sampler": call.method},
            [(call.site, "no randomness here")],
        )
    if call := first(call for call in calls if call.without_replacement):
        each = len(call.tokens) // (int(call.row[-1]) + 1)
        return Fault(
            "a group is drawn without replacement",
            f"Each group holds {each} different tokens, however sure the policy is of one.",
            {"draws_per_group": each},
            [(call.site, "`replacement` is False by default")],
            fix="Pass `replacement=True`.",
        )
    repeats = duplicates.of(run)
    require(repeats.chances, "no two samples were seen to share a prompt")
    if not repeats.beyond_chance:
        return None
    return Fault(
        "the members of a group are copies of each other",
        f"{repeats.seen} of {repeats.chances} samples repeat an earlier one of their group, where independent draws "
        f"would give about {repeats.expected:.1f}.",
        {"repeated_samples": repeats.seen, "samples": repeats.chances, "expected_repeats": repeats.expected},
        [(run.rollouts[-1].period.reseeded, "the seed is set again here"), (calls[0].site, "drawn here")],
    )


def shared_between_processes(run: Run) -> Fault:
    """No process can tell this alone, so the evidence is added when their reports are merged."""
    return Fault(
        "the processes draw the same samples",
        "",
        {},
        [(_calls(run)[0].site, "drawn here"), (run.rollouts[-1].period.reseeded, "the seed is set again here")],
        fix="Give each process a seed of its own for sampling, such as `seed + rank`, once the model is built.",
    )


@FAMILY.rule(
    "dropout-active",
    "error",
    wrong="Dropout makes two passes over the same weights and tokens differ.",
    effect="Each pass is another random policy. The ratio leaves 1 before any update, the clip fires on noise, and "
    "the gradient belongs to a policy that drew none of the samples.",
    fix="Set the dropout rates to 0, or keep the model in `eval()` mode for sampling and for training.",
)
def dropout_active(run: Run) -> Fault | None:
    updates = run.leading
    sources = [source for update in updates for source in (update.score.source, *(c.source for c in update.calls[:1]))]
    other = first(found for found in passes.other_passes(run) if found.has_dropout and found.same_weights)
    if other is None and all(source and not source.dropout for source in sources):
        return None
    if run.is_unseen and (scorer := first(source for source in sources if source and source.dropout)):
        detail = "The sampler was not seen, but none can have drawn from this pass's random network."
        return Fault(
            "dropout is active in scoring",
            detail,
            {"pass": "scoring"},
            [(scorer.site, "the scoring pass drops out"), (scorer.dropout, "dropout is applied here")],
        )
    if shown := passes.with_cause(run, "dropout"):
        match = shown[1]
        words, evidence = passes.drawn_and_scored(match)
        ends = [(match.score.source, "the scoring pass"), (match.call.source, "the sampling pass")]
        where = [(source.site, label + (" drops out" if source.dropout else "")) for source, label in ends if source]
        where.sort(key=lambda place: "drops" not in place[1])
        return Fault(
            "dropout is active, so sampling and scoring see different networks",
            f"{words}, with the weights unchanged; {match.differing} of {match.compared} tokens differ.",
            evidence,
            [where[0], *((source.dropout, "dropout is applied here") for source, _ in ends if source), *where[1:]],
        )
    if other is None:
        return None
    return Fault(
        f"dropout is active in the {other.role} pass",
        f"On the same weights its log-probs differ from the policy's by up to {other.gap:.3g}.",
        {"largest_gap": other.gap, "pass": other.role},
        [
            (places.caller(other.update, other.origin), "this pass"),
            (other.origin.source.dropout if other.origin.source else None, "dropout"),
        ],
    )


def unrefreshed(run: Run) -> int:
    """For how many rollouts up to the last a lagging sampler has had the same weights; 0 if it does not lag."""
    last = run.rollouts[-1]
    if last.sampler is None or not last.sampler_lags:
        return 0
    contents = set(last.sampler.weights.values())
    same = itertools.takewhile(
        lambda r: r.sampler and set(r.sampler.weights.values()) == contents, reversed(run.rollouts)
    )
    return len(list(same))


@FAMILY.rule(
    "stale-sampler",
    "error",
    wrong="A sampling copy of the policy is not refreshed in ten rollouts, or before the script ends.",
    effect="The samples never reflect what was learnt. The policy moves until the clip stops it, and then stalls.",
    fix="Copy the weights before each rollout: `sampler.load_state_dict(policy.state_dict())`.",
)
def stale_sampler(run: Run) -> Fault | None:
    call = _calls(run)[-1]
    require(call.source and run.leading[-1].policy, "the weights behind the sampler were not seen")
    assert call.source is not None
    if not run.leading[-1].policy.isdisjoint(call.source.weights):
        return None
    require(
        any(update.moves(0, update.score.time) for update in run.leading), "the policy did not move between rollouts"
    )
    stale = unrefreshed(run)
    never = stale == len(run.rollouts)
    if stale <= STALE_AFTER and not (never and run.finished):
        require(not never, f"the sampler lagged for all {stale} rollouts that were watched")
        return None
    return Fault(
        "the sampling copy of the policy is never refreshed",
        f"It kept the same weights for {stale} rollouts, while the policy moved.",
        {"rollouts_unrefreshed": stale},
        [
            (call.source.site, "this network samples"),
            (call.site, "drawn here"),
            (run.steps[-1].site, "only the policy is updated"),
        ],
    )
