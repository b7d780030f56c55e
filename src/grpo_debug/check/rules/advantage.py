"""Does each sample get its own reward, measured against its own prompt's other samples?"""

from __future__ import annotations

import contextlib
from collections import Counter

import numpy as np

from grpo_debug.check.facts import alignment, basics, formula, graded, groups, stillness
from grpo_debug.check.facts.groups import NO_SIGNAL_SHARE, Sample
from grpo_debug.check.facts.ledger import ODD
from grpo_debug.check.facts.run import Rollout, Run
from grpo_debug.check.recording.schema import NONE, RANKED, Formula, UnknownError, Where, at, require
from grpo_debug.check.rules import prompts, settings
from grpo_debug.check.rules.base import Failed, Family, Passed, first, require_rollout

_COLLAPSED = 3  # rollouts
FAMILY = Family("Advantage")
FAR_FROM_ZERO = 0.1  # of a standardised advantage
_OFF_CENTRE = 0.15  # a group's mean advantage over their size: a median baseline or a dropped sample gives less
_ONE_SIDED = 0.8  # more than any baseline among the rewards leaves in a typical group


def _division(made: Formula) -> Where:
    return at(made.places, value="divided here", spread="the spread of the rewards")


def _baseline(made: Formula) -> Where:
    if not made.sign:
        return at(made.places, made="the advantages", value="the advantages", subtracted="this is no mean")
    return at(made.places, baseline="the baseline", subtracted="is subtracted here", value="the advantages")


def _has_critic(run: Run, made: Formula) -> bool:
    return any(made.networks & step.moved for step in run.steps)


def _may_have_critic(run: Run, rollout: Rollout) -> bool:
    """Values that were gathered from several processes no longer show which network made them."""
    if run.recording.processes == 1 or not groups.per_token(rollout):
        return False
    samples = groups.of(rollout).samples
    return len({(s.first_draw, s.slot.reward) for s in samples}) > len({s.first_draw for s in samples})


@FAMILY.rule(
    "missing-epsilon",
    "error",
    wrong="A group of equal rewards gives NaN, inf or a division error, whether or not this run met one.",
    effect="One tied group makes the whole loss NaN. Then the weights are ruined, or, if such steps are skipped, "
    "learning stops just when the policy becomes consistent.",
    fix="Divide by `std + 1e-4`, or give tied groups an advantage of 0.",
    needs_rollout=False,
)
def missing_epsilon(run: Run) -> Failed | Passed:
    failure = run.recording.failure
    if failure and failure.division:
        return Failed(
            "a group of equal rewards was divided by a spread of 0",
            "It happened in this run, and ended it.",
            {"met_in_this_run": True},
            _division(failure.division),
            explains_crash=True,
        )
    require_rollout(run)
    tie = run.tie
    if tie.outcome != "broken":
        result = "finite advantages" if tie.outcome == "finite" else "the script's own branch for ties"
        return Passed(f"replayed with equal rewards, the advantage code led to {result}")
    met = first(
        number
        for number, rollout in enumerate(run.rollouts, 1)
        if any(not np.isfinite(slot.value) for update in rollout.updates for slot in update.measured.slots)
        and groups.tied_count(rollout)[0]
    )
    return Failed(
        f"a group of equal rewards gives {tie.result}",
        f"Replayed with every reward at {tie.reward:g}, this line gave {tie.result}. "
        + (f"This run met such a group in rollout {met}." if met else "This run has not met such a group yet."),
        {"probe_reward": tie.reward, "result": tie.result, "met_in_this_run": met is not None},
        _division(tie.formula),
        explains_crash=met is not None,
    )


def _baselines(run: Run) -> list[list[Sample]]:
    found = [members for rollout in run.rollouts for members in groups.of(rollout).baselines]
    measured = run.typical.measured
    is_traced = found and measured.blended.sum() <= 0.1 * (measured.slot != NONE).sum()
    require(is_traced, "the advantages could not be traced to single samples")
    return found


@FAMILY.rule(
    "tied-group-noise",
    "warning",
    wrong="In this run, a group of equal rewards got advantages far from 0.",
    effect="Rounding error, divided by a tiny number, is learnt from as if it were reward.",
    fix="Use a larger epsilon, such as 1e-4, or set the advantages of a group to 0 when its rewards are all equal.",
    masked_by=("no-baseline",),
)
def tied_group_noise(run: Run) -> Failed | Passed:
    tied = [members for members in _baselines(run) if members[0].slot.formula.sign and groups.tied(members)]
    require(not run.typical.measured.guessed, "the rewards were not seen")
    samples = [sample for members in tied for sample in members if np.isfinite(sample.value)]
    worst = max(samples, key=lambda sample: abs(sample.value), default=None)
    if worst is None or abs(worst.value) < FAR_FROM_ZERO:
        return Passed(f"{len(tied)} of the {len(_baselines(run))} groups were tied, and none of them had an advantage")
    return Failed(
        "a group of equal rewards got advantages far from 0",
        f"Every reward in it was {worst.slot.reward:.6g}, and the advantage came out as {worst.value:.3g}.",
        {"reward": worst.slot.reward, "advantage": worst.value},
        [*_division(worst.slot.formula), *_baseline(worst.slot.formula)[:1]],
    )


@FAMILY.rule(
    "wrong-grouping",
    "error",
    wrong="The baseline mixes prompts: wrong axis, whole batch, tiled against interleaved rows.",
    effect="The advantage mostly says whether the prompt was easy, not whether the completion was good. The "
    "signal within each prompt drowns in that noise.",
    fix="Take the mean and the spread over the samples of one prompt. `repeat_interleave(G)` goes with "
    "`view(-1, G)`; `repeat(G)` goes with `view(G, -1)`.",
    masked_by=("advantage-misaligned",),
)
def wrong_grouping(run: Run) -> Failed | Passed:
    baselines, unknown = _baselines(run), "the samples' prompts could not be told apart"
    require(
        any(groups.of(rollout).by_pool for rollout in run.rollouts) or _centred_by_prompt(run), "no baseline was seen"
    )
    require(any(groups.of(rollout).by_prompt for rollout in run.rollouts), unknown)
    for rollout in run.rollouts:
        found = groups.of(rollout)
        mixed = [members for members in found.by_pool.values() if len(groups.prompts_in(members)) > 1]
        if not mixed:
            continue
        made = mixed[0][0].slot.formula
        if made.staged and _off_centre(list(found.by_prompt.values())) < _OFF_CENTRE:
            continue  # centred by prompt first, and then whitened over the batch
        require(not _has_critic(run, made), "the baseline comes from a trained critic")
        require(not _may_have_critic(run, rollout), "each token's reward is its own, and may come from a critic")
        require(groups.has_prompts(rollout) or not run.is_unseen, unknown)
        require(groups.has_prompts(rollout), "the samples are episodes or steps that start from states of their own")
        prompts = len(groups.prompts_in(mixed[0]))
        return Failed(
            "the baseline is shared by samples of different prompts",
            f"Changing one reward moves the baseline of {len(mixed[0])} samples, from {prompts} different prompts."
            + " With the sampler out of sight, samples shuffled apart from their advantages look the same."
            * run.is_unseen,
            {"samples_per_baseline": len(mixed[0]), "prompts_per_baseline": prompts, "mixed_baselines": len(mixed)},
            _baseline(made),
            symptom_of=("retokenized",) * (rollout.updates[0].share_drawn < 1),  # an altered sample may equal another
        )
    require(not run.is_unseen or any(map(groups.has_prompts, run.rollouts)), unknown)
    require(groups.are_known(run), groups.ALONE)
    return Passed(f"the samples that share each of {len(baselines)} baselines answer one prompt")


@FAMILY.rule(
    "advantage-misaligned",
    "error",
    wrong="A sequence's advantage reaches another sequence's tokens: bad broadcast, rewards or advantages "
    "reordered apart from their rows, or left over from another rollout.",
    effect="Tokens are pushed up or down by rewards that other completions earned, so the update is noise.",
    fix="Give the advantages the shape `[batch, 1]` against `[batch, tokens]`, and reorder them with the very "
    "index that reorders the samples.",
)
def advantage_misaligned(run: Run) -> Failed | Passed:
    measured = run.typical.measured
    require(measured.unit.any(), "no gradient reaches the scores")
    if measured.broadcast and measured.blended.sum() > np.count_nonzero(measured.unit) / 2:
        *shapes, product = map(list, measured.broadcast)
        return Failed(
            "every sample is multiplied by every advantage",
            f"Shapes {' and '.join(map(str, shapes))} broadcast to {product}, so each token gets a sum of "
            "advantages, which is about 0.",
            {"shapes": shapes},
            at(measured.places, product="broadcast here", last_move="the advantages"),
        )
    _baselines(run)
    require(all(call.method != RANKED for call in run.typical.calls), "the completions come from a search, not draws")
    meeting = at(measured.places, product="they meet here", last_move="the advantages")
    if spread := first(filter(None, map(alignment.across_sequences, run.rollouts))):
        return Failed(
            "one advantage is spread over the tokens of several sequences",
            f"Changing one advantage moves tokens in {spread} different completions.",
            {"sequences_per_advantage": spread},
            meeting,
        )
    tests = (alignment.older_than_their_samples, alignment.changing_between_updates)
    seen = [] if run.is_unseen else [test(rollout) for test in tests for rollout in run.rollouts]
    tied = first(filter(None, seen)) or alignment.rewards(run)
    require(tied, "the rewards could not be tied to the samples that earned them")
    assert tied is not None
    if not tied.misplaced:
        return Passed(f"the rewards behind the advantages of {tied.samples:,} samples are their own: {tied.how}")
    moves = {part: place for update in run.updates for part, place in update.measured.places.items()}
    return Failed(
        "samples get the advantages of other samples",
        f"{tied.misplaced} of {tied.samples} samples get an advantage that they did not earn: {tied.how}.",
        {"misplaced": tied.misplaced, "samples": tied.samples},
        [
            *at(
                moves,
                shuffle="this order is applied to only one of them",
                samples_moved="the samples are reordered here",
                rewards_moved="the rewards move here",
                reordered="the advantages move here",
                odd_loss=ODD,
                odd_ratio=ODD,
            ),
            *at(run.recording.places, rewards_listed="the rewards change their order here"),
            *meeting,
            *at(measured.slots[0].formula.places, rewards="the rewards", value="computed here"),
            (tied.place, "graded here"),
        ],
        symptom_of=("retokenized",),
    )


def _off_centre(members_of: list[list[Sample]]) -> float:
    """The groups' mean advantage, relative to the advantages' size."""
    values = [np.array([s.value for s in members]) for members in members_of if len(members) > 1]
    values = [group for group in values if np.isfinite(group).all() and np.abs(group).max() > 1e-4]
    return float(np.median([abs(group.mean()) / np.sqrt((group**2).mean()) for group in values])) if values else 0.0


def _centred_by_prompt(run: Run) -> bool:
    by_prompt = [
        members for rollout in run.rollouts for members in groups.of(rollout).by_prompt.values() if len(members) > 1
    ]
    return any(rollout.has_signal for rollout in run.rollouts) and bool(by_prompt) and _off_centre(by_prompt) < 0.01


@FAMILY.rule(
    "advantage-scale",
    "error",
    wrong="The divisor is not the spread of the group or of the batch: a variance, another group's std.",
    effect="Groups count by their rewards' units, and not by what they teach. Under a variance, the groups whose "
    "rewards hardly differ outweigh all others.",
    fix="Divide by the standard deviation of the group's own rewards, plus an epsilon; or by that of the batch, "
    "or not at all.",
    masked_by=("advantage-misaligned",),
)
def advantage_scale(run: Run) -> Failed | Passed:
    _baselines(run)
    fit = formula.of(run)
    require(fit.off in (None, "divisor"), "the advantages are not centred, so their divisor could not be told")
    if fit.off is None:
        return Passed(
            f"worked out from their groups' rewards, {fit.samples:,} advantages have the divisor: {fit.divisor}"
        )
    divisor, spread = fit.example
    return Failed(
        "the advantages are not divided by the spread of their rewards",
        f"Worked out from the rewards, the divisor is {'' if fit.divisor == formula.UNKNOWN else 'the '}{fit.divisor}: "
        f"{divisor:.3g} in a group whose standard deviation is {spread:.3g}.",
        {"divisor": fit.divisor, "measured": divisor, "std": spread},
        _division(fit.formula),
    )


@FAMILY.rule(
    "no-baseline",
    "warning",
    wrong="Advantages are not centred within their group.",
    effect="Every sample with a positive reward is pushed up, the bad ones too. The gradient is far noisier, and "
    "with a ratio and a clip it is biased as well.",
    fix="Subtract the mean reward of the sample's own group.",
    masked_by=("advantage-misaligned",),
)
def no_baseline(run: Run) -> Failed | Passed:
    measured = run.typical.measured
    made = measured.slots[0].formula
    baselines = [members for members in _baselines(run) if len(members) > 1]
    # A guard may keep equal rewards from the arithmetic, and then only the real advantages can tell.
    if made.sign and (run.tie.centred or (run.tie.centred is None and _off_centre(baselines) < _ONE_SIDED)):
        shown = "replayed with equal rewards it cancels them" if run.tie.centred else "advantages of both signs remain"
        return Passed(f"a baseline is subtracted, and {shown}")
    require(not _has_critic(run, made), "the baseline comes from a trained critic")
    require(any(rollout.has_signal for rollout in run.rollouts), "every advantage was 0")
    require(
        made.sign or not any(map(groups.per_token, run.rollouts)),
        "the advantages are per token, and no centring was seen",
    )
    everything = [groups.of(rollout).samples for rollout in run.rollouts]
    off = _off_centre(baselines or everything)
    if off < _OFF_CENTRE or not (
        made.sign or groups.has_prompts(run.rollouts[0]) or _off_centre(everything) > _OFF_CENTRE
    ):
        return Passed(f"the mean of the advantages is {min(off, _off_centre(everything)):.1%} of their size")
    mean = float(np.median([np.mean([sample.value for sample in members]) for members in baselines or everything]))
    return Failed(
        "the advantages are not centred within their group",
        f"A typical group's mean advantage is {mean:.3g}, where it should be 0.",
        {"mean_advantage": mean},
        _baseline(made) + at(measured.places, product="used here"),
    )


@FAMILY.rule(
    "no-signal",
    "warning",
    wrong="At least 90% of the groups watched are tied, so there is nothing to learn from. Or each step is one "
    "group of two, and most are tied.",
    effect="Equal rewards give advantages of 0 and no gradient. The run goes on and learns nothing.",
    fix="Read a few completions beside their rewards (--html shows them all). Look for a reward that can never fire, "
    "and for a task "
    "too hard or too easy; then add partial credit, larger groups or a warm-up.",
    masked_by=("degenerate-group",),
    needs_rollout=False,
)
def no_signal(run: Run) -> Failed | Passed:
    tied, total = groups.tied_share(run)
    if not total:
        require_rollout(run)
    require(total, "the advantages could not be traced to single samples")
    detail = f"{tied} of {total} groups had equal rewards"
    if collapse := _collapse(run):
        return collapse
    if tied < NO_SIGNAL_SHARE * total:
        return _single_pairs(run) or Passed(detail)
    slots = [sample.slot for rollout in run.rollouts for sample in groups.of(rollout).samples]
    where: Where = [(test.place, "the rewards are tested here") for test in run.recording.tie_tests[:1]]
    if slots:
        made = slots[0].formula
        where = at(made.places, rewards="the rewards") + _baseline(made) + where
        reward, count = Counter(slot.given for slot in slots).most_common(1)[0]
        detail += f". {count} of {len(slots)} rewards were {reward:.6g}" if made.sign else ""
    evidence = {"tied_groups": tied, "groups": total}
    failed = Failed("almost every group is tied, so there is no signal", f"{detail}.", evidence, where)
    with contextlib.suppress(UnknownError):
        _explain_ties(run, failed)
    return failed


def _single_pairs(run: Run) -> Failed | None:
    """Only for a language model, as a toy can afford the steps."""
    written, idle = run.recording.transcript, sum(not update.has_signal for update in run.updates)
    if not written or not written.marks or run.recording.processes > 1 or idle <= max(len(run.updates) / 2, 2):
        return None
    if any(len(groups.of(rollout).samples) != 2 for rollout in run.rollouts):
        return None
    return Failed(
        "each step has one group of two, and most are tied",
        f"{idle} of {len(run.updates)} steps had no gradient. In the others, one completion is set against one other.",
        {"tied_groups": idle, "groups": len(run.updates)},
        at(run.typical.measured.slots[0].formula.places, rewards="the rewards"),
        fix="Draw 8 or more completions for each prompt, and several prompts for each step. Accumulate gradients if "
        "memory is short.",
        settings=settings.GROUP,
        groups=[number for number, group in enumerate(written.samples.groups) if group.is_tied],
    )


def _collapse(run: Run) -> Failed | None:
    """Most groups had a signal at first. After some steps none has, and the reward is lower: it has not been learnt."""
    counts = np.array([groups.tied_count(rollout) for rollout in run.rollouts]).reshape(-1, 2)
    rewards = [[sample.slot.given for sample in groups.of(rollout).samples] for rollout in run.rollouts]
    if len(counts) <= _COLLAPSED or counts[0, 0] >= counts[0, 1] / 2 or not all(rewards) or not run.steps:
        return None
    (tied, total), before = counts[-_COLLAPSED:].sum(0).tolist(), np.array(rewards[0])
    after = float(np.mean(np.concatenate(rewards[-_COLLAPSED:])))
    if tied < NO_SIGNAL_SHARE * total or not after < before.mean() - 3 * before.std() / np.sqrt(len(before)):
        return None
    rate = max(step.learning_rate or 0.0 for step in run.steps)
    return Failed(
        "the signal is lost within the first steps",
        f"In the first rollout {counts[0, 0]} of {counts[0, 1]} groups were tied, and in the last {_COLLAPSED}, {tied} "
        f"of {total}. The mean reward fell from {before.mean():.3g} to {after:.3g}, at a learning rate of {rate:.3g}.",
        {"tied_groups": tied, "groups": total, "first_reward": float(before.mean()), "last_reward": after},
        [(run.steps[0].created, "this optimizer"), (run.steps[0].place, "steps here")],
        fix="Lower the learning rate, ten times at first. If that changes nothing, look for a reward that fails.",
        symptom_of=("objective-sign", "advantage-misaligned", "reward-misaligned", "kl-sign", "stale-gradients"),
        settings=settings.RATE,
    )


def _explain_ties(run: Run, failed: Failed) -> None:
    """Either the completions are all alike, or the rewards do not tell them apart."""
    shown = graded.transcript(run).samples.groups
    failed.groups = [number for number, group in enumerate(shown) if group.is_tied]
    failed.symptom_of = ("mostly-truncated", "wrong-stop-token", "reward-misaligned", "reward-missing")
    if (alike := sum(map(basics.is_uniform, shown))) > len(shown) / 2:
        heat = basics.temperature(run)
        failed.detail += f" In {alike} of {len(shown)} groups, the completions themselves are all the same"
        failed.detail += f", at a temperature of {heat:g}." if heat else "."
        failed.fix = (
            "Sample at a temperature near 1, with no narrow top-k or top-p. If you do, the policy has no doubt left."
        )
        failed.settings = settings.SAMPLING
    elif graded.transcript(run).graders[:1] and graded.transcript(run).graders[0].is_function:
        failed.places = graded.places(graded.transcript(run).graders[0], "graded here") + failed.places
        for part in stillness.still_parts(run)[:1]:
            failed.detail += f" {part.message}. {part.detail.partition('. ')[2]}".rstrip()
            failed.places = part.where + failed.places
            lacks_form = part.needs_form or (not part.is_fault and prompts.rare_tags(run, part.column))
            why, failed.settings = prompts.why_no_form(run, part.column) if lacks_form else ("", part.settings)
            failed.detail += why
