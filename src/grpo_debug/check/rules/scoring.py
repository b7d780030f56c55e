"""Is each drawn token, and no other, given its own log-probability?"""

from __future__ import annotations

from grpo_debug.check.analysis import endings
from grpo_debug.check.analysis.endings import Strays
from grpo_debug.check.analysis.replay import as_array
from grpo_debug.check.analysis.run import Run, Update
from grpo_debug.check.capture.draws import RANKED
from grpo_debug.check.capture.tape import Value
from grpo_debug.check.rules import passes, places
from grpo_debug.check.rules.base import Family, Fault, Place, first, require

FAMILY = Family("Scoring", needs_draws=True)


@FAMILY.rule(
    "token-shift",
    "error",
    wrong="A token is scored with another position's logits.",
    effect="The gradient raises each token's probability at a position where it was not drawn, so the model is "
    "taught something that the reward never judged.",
    fix="The logits at position t predict token t + 1: score `ids[:, 1:]` with `logits[:, :-1]`.",
    masked_by=("double-softmax", "not-a-logprob", "retokenized"),
)
def token_shift(run: Run) -> Fault | None:
    if shown := passes.with_cause(run, "shift"):
        match = shown[1]
        words, evidence = passes.drawn_and_scored(match)
        side = "next" if match.shift > 0 else "previous"
        return Fault(
            f"each token is scored with the {side} position's logits",
            f"{words}; the scorer's distribution is the one from which the {side} token was drawn.",
            {**evidence, "shift": match.shift},
            [
                (places.on_the_way(match.score, ("getitem", "roll", "narrow")), "these logits"),
                (match.score, "are paired with the tokens here"),
                (places.network(match.score), "the scoring pass"),
            ],
        )
    if other := first(found for found in passes.other_passes(run) if found.likeness.kind == "shift"):
        return Fault(
            f"the {other.role} log-probs pair the logits with other tokens than the policy's do",
            f"The distributions are the same, but the scores differ by up to {other.gap:.3g}.",
            {"largest_gap": other.gap, "pass": other.role},
            [(other.origin, "paired here"), (places.caller(other.update, other.origin), f"the {other.role} log-probs")],
        )
    return None


@FAMILY.rule(
    "not-a-logprob",
    "error",
    wrong="The score is a raw logit or a probability, or is normalised over the wrong axis.",
    effect="Its gradient is not that of the policy's log-probability, so the update is not a policy gradient.",
    fix="Score with `log_softmax(logits, dim=-1)`, over the vocabulary, and then gather the token.",
)
def not_a_logprob(run: Run) -> Fault | None:
    update = run.typical
    score, found = update.score, update.structure
    assert score.pick is not None
    if not score.pick.normalised and not found.normalised:
        return _unnormalised(score, "scores", [])
    if found.probability_use is not None:
        typical = float(as_array(score.data).mean())
        return Fault(
            "the score is a probability, where its logarithm belongs",
            f"The scores (on average {typical:.3g}) enter the loss with no logarithm, and are not divided by "
            "an old probability.",
            {"mean_score": typical},
            [
                (score, "picked here"),
                (places.on_the_way(score, ("softmax",)), "not `log_softmax`"),
                (found.probability_use, "used here"),
            ],
        )
    for other in passes.other_passes(run):
        pick = other.origin.pick
        if pick and other.likeness.kind == "same" and (not pick.normalised or pick.scale == "probability"):
            return _unnormalised(
                other.origin, f"{other.role} scores", [(places.caller(other.update, other.origin), "asked for here")]
            )
    if score.pick.rows is None:  # the logits are hidden, so only agreement with the sampler can vouch for them
        require(not any(match.differing for _, match in passes.agreements(run)), "the scorer does not show its logits")
    return None


def _unnormalised(score: Value, name: str, further: list[Place]) -> Fault:
    assert score.pick is not None
    softmax = places.on_the_way(score, ("softmax", "log_softmax", "logsumexp"))
    given, proper = float(as_array(score.data).ravel()[0]), float(score.pick.logp.flatten()[0])
    if score.pick.normalised:
        message = f"the {name} are probabilities, not log-probs"
    else:
        message = f"the {name} are normalised over the wrong axis" if softmax else f"the {name} are raw logits"
    return Fault(
        message,
        f"The first token's score is {given:.3g}; normalised over the vocabulary, its log-prob would be {proper:.3g}.",
        {"score": given, "log_probability": proper},
        [(softmax, "normalised here"), (score, "picked here"), *further],
    )


@FAMILY.rule(
    "context-mismatch",
    "error",
    wrong="Scoring sees another context than sampling did: attention mask, positions, prompt.",
    effect="The model is trained on inputs that it does not meet when it generates, so the gradient belongs to "
    "another policy. The ratio does not show it when the old log-probs come from the same scorer.",
    fix="Give the scoring pass what the sampler had: the same prompt, attention mask, causal mask and "
    "`position_ids` (`(mask.cumsum(-1) - 1).clamp(min=0)` under left padding).",
    masked_by=("double-softmax", "not-a-logprob", "retokenized", "dropout-active", "token-shift"),
)
def context_mismatch(run: Run) -> Fault | None:
    if shown := passes.with_cause(run, "context"):
        match = shown[1]
        words, evidence = passes.drawn_and_scored(match)
        if match.first_tokens_agree:
            pattern = "The first token of each completion agrees, so look at what is carried from step to step."
        elif match.differing < 0.9 * match.compared:
            pattern = "Only some rows differ, as when padding is attended to or counted in the positions."
        else:
            pattern = (
                "No temperature, cut or shift accounts for it."
                if match.visible
                else "The scorer does not show its logits, so a temperature of its own would look the same."
            )
        return Fault(
            "the same weights give other probabilities in scoring than in sampling",
            f"{words}; {match.differing} of {match.compared} tokens differ. {pattern}",
            evidence,
            [
                (places.network(match.score), "the scoring pass"),
                (places.network(match.call.weights), "the sampling pass"),
            ],
        )
    suspects = (found for found in passes.other_passes(run) if found.likeness.kind == "other" and not found.has_dropout)
    if other := first(found for found in suspects if found.same_weights):
        return Fault(
            f"the {other.role} pass sees another context than the policy's",
            f"On equal weights and the same tokens, their log-probs differ by up to {other.gap:.3g}.",
            {"largest_gap": other.gap, "pass": other.role},
            [
                (places.caller(other.update, other.origin), f"the {other.role} pass"),
                (places.network(other.origin), "runs the network here"),
            ],
        )
    return None


def _strays(run: Run) -> list[Strays]:
    require(
        all(call.method != RANKED for call in run.typical.calls), "the completions come from a search, not from draws"
    )
    updates = [update for update in run.updates if update.probe.unit.any()]
    require(updates, "no gradient reaches the scores")
    require(any(len(update.drawn) for update in updates), "the scored tokens could not be matched with any draw")
    require(
        all((update.token[update.trained] >= 0).all() for update in updates),
        "the scorer does not show which ids it scores",
    )
    matched = [update for update in updates if len(update.drawn)]
    return [endings.strays(update) for update in [u for u in matched if u.is_anchored] or matched]


@FAMILY.rule(
    "retokenized",
    "error",
    wrong="The ids that are scored are not the ids that were drawn.",
    effect="Text can be split into tokens in many ways. The gradient goes to a sequence that the policy did not "
    "draw, and often one that it finds very unlikely.",
    fix="Keep the sampled ids and score those. Decode to text only for the reward.",
)
def retokenized(run: Run) -> Fault | None:
    found = [strays for strays in _strays(run) if strays.altered]
    if not found:
        return None
    update = found[0].update
    drawn, scored = max(found[0].altered, key=lambda pair: bool(pair[0]))
    index = update.score.pick.index if update.score.pick else None
    return Fault(
        "the scored ids are not the drawn ids",
        f"{len(found[0].altered)} completions of one update differ. One was scored as {scored[:12]}"
        + (f", but drawn as {drawn[:12]}." if drawn else ", which was never drawn."),
        {"completions_altered": len(found[0].altered), "drawn": drawn[:32], "scored": scored[:32]},
        [
            (index and places.made(index), "the ids are rebuilt here"),
            (update.score, "scored here"),
            (places.network(update.score), "the scoring pass"),
        ],
    )


def _mask_places(update: Update) -> list[Place]:
    made, applied = places.mask(update)
    return [
        (made, "the mask is made here"),
        (applied or places.reduction(update), "the loss is averaged here"),
        (update.score, "scored here"),
    ]


@FAMILY.rule(
    "unsampled-token-trained",
    "error",
    wrong="Prompt, padding, tool text or tokens after the stop token receive gradient.",
    effect="The advantage pushes on tokens that the policy did not choose. That adds noise, dilutes the real "
    "tokens, and can teach the model to write padding or prompts.",
    fix="Mask the loss to the drawn tokens, from the first up to and including the stop token.",
    masked_by=("retokenized",),
)
def unsampled_token_trained(run: Run) -> Fault | None:
    if found := first(strays for strays in _strays(run) if strays.count):
        counts = {"before": found.before, "inside": found.between, "after": found.after}
        kinds = {"before": "the prompt", "inside": "inserted text", "after": "padding"}
        return Fault(
            "tokens that the policy did not draw receive gradient",
            f"{found.count} of the {found.total} trained tokens of one update were never drawn: "
            + ", ".join(
                f"{count} {side} the completion (as {kinds[side]} would be)" for side, count in counts.items() if count
            )
            + f". The commonest is id {found.tokens.most_common(1)[0][0]}.",
            {**counts, "trained_tokens": found.total},
            _mask_places(found.update),
        )
    if found := first(strays for strays in _strays(run) if strays.penalised):
        place = found.update.penalties[0].place
        return Fault(
            "the KL term gives gradient to tokens that the policy did not draw",
            f"The surrogate is masked, but the KL term reaches {found.penalised} tokens of prompt or padding.",
            {"penalised_tokens": found.penalised},
            [
                (first(places.in_loss(found.update, ("mean", "sum"), [place])), "no mask here"),
                (place, "the KL term"),
                (found.update.score, "scored here"),
            ],
        )
    stops = endings.stops(run)
    if stops is None or not stops.overrun:
        return None
    return Fault(
        "tokens after the stop token receive gradient",
        f"{stops.overrun} trained tokens follow id {min(stops.tokens)}, which ends a completion.",
        {"after": stops.overrun, "stop_tokens": sorted(stops.tokens)},
        _mask_places(run.typical),
    )


@FAMILY.rule(
    "stop-token-dropped",
    "error",
    wrong="A drawn stop token receives no gradient.",
    effect="The decision to stop is never rewarded or punished directly, so the length of completions is learnt "
    "badly, and tends to drift.",
    fix="Mask by position, not by value: keep everything up to and including the first stop token. "
    "`ids != pad_id` drops it when the pad id is the stop id.",
    masked_by=("retokenized",),
)
def stop_token_dropped(run: Run) -> Fault | None:
    _strays(run)
    stops = endings.stops(run)
    require(stops, "no completion was seen to end on a stop token")
    if stops is None or not stops.dropped:
        return None
    ids = ", ".join(map(str, sorted(stops.tokens)))
    return Fault(
        "the stop token is drawn but never trained",
        f"{stops.ended} completions ended on id {ids}. The tokens before it had gradient, and it had none.",
        {"stop_tokens": sorted(stops.tokens), "completions": stops.ended},
        _mask_places(run.typical),
    )
