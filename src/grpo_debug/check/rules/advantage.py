"""Does each sample get its own reward, measured against its own prompt's other samples?"""

from __future__ import annotations

from collections import Counter

import numpy as np

from grpo_debug.check.analysis import alignment, groups, ties, unseen
from grpo_debug.check.analysis.advantages import Advantage
from grpo_debug.check.analysis.groups import Sample
from grpo_debug.check.analysis.run import Rollout, Run
from grpo_debug.check.rules import places
from grpo_debug.check.rules.base import Family, Fault, Place, first, require, require_rollout

FAMILY = Family("Advantage")
NO_SIGNAL_SHARE = 0.9
FAR_FROM_ZERO = 0.1  # of a standardised advantage


def _division(advantage: Advantage) -> list[Place]:
    return [(advantage.value, "divided here"), (places.spread(advantage), "the spread of the rewards")]


def _baseline(advantage: Advantage) -> list[Place]:
    if advantage.centring is None:
        return [(places.made(advantage.value), "the advantages"), (advantage.value, "the advantages")]
    return [
        (advantage.centring.average, "the baseline"),
        (advantage.centring.result, "is subtracted here"),
        (advantage.value, "the advantages"),
    ]


@FAMILY.rule(
    "missing-epsilon",
    "error",
    wrong="A group of equal rewards gives NaN, inf or a division error, whether or not this run met one.",
    effect="One tied group makes the whole loss NaN. Then the weights are ruined, or, if such steps are skipped, "
    "learning stops just when the policy becomes consistent.",
    fix="Divide by `std + 1e-4`, or give tied groups an advantage of 0.",
    needs_rollout=False,
)
def missing_epsilon(run: Run) -> Fault | None:
    if run.failure and run.failure.division:
        return Fault(
            "a group of equal rewards was divided by a spread of 0",
            "It happened in this run, and ended it.",
            {"met_in_this_run": True},
            _division(run.failure.division),
            explains_crash=True,
        )
    require_rollout(run)
    divided = first(
        update for update in run.updates if any(advantage.divisor for advantage in update.structure.advantages)
    )
    tie = ties.probe(divided or run.typical)
    if tie.outcome != "broken":
        return None
    met = first(
        number
        for number, rollout in enumerate(run.rollouts, 1)
        if any(not np.isfinite(update.probe.slot_values).all() for update in rollout.updates)
        and _tied_count(rollout)[0]
    )
    return Fault(
        f"a group of equal rewards gives {tie.result}",
        f"Replayed with every reward at {tie.reward:g}, this line gave {tie.result}. "
        + (f"This run met such a group in rollout {met}." if met else "This run has not met such a group yet."),
        {"probe_reward": tie.reward, "result": tie.result, "met_in_this_run": met is not None},
        _division(tie.advantage),
        explains_crash=met is not None,
    )


def _baselines(run: Run) -> list[list[Sample]]:
    found = [members for rollout in run.rollouts for members in groups.of(rollout).baselines]
    slots = run.typical.probe.slots
    require(
        found and (slots == -2).sum() <= 0.1 * (slots >= 0).sum(),
        "the advantages could not be traced to single samples",
    )
    return found


@FAMILY.rule(
    "tied-group-noise",
    "warning",
    wrong="In this run, a group of equal rewards got advantages far from 0.",
    effect="Rounding error, divided by a tiny number, is learnt from as if it were reward.",
    fix="Use a larger epsilon, such as 1e-4, or set the advantages of a group to 0 when its rewards are all equal.",
    masked_by=("no-baseline",),
)
def tied_group_noise(run: Run) -> Fault | None:
    tied = [members for members in _baselines(run) if members[0].advantage.centring and groups.tied(members)]
    require(not run.typical.structure.guessed, "the rewards were not seen")
    samples = [sample for members in tied for sample in members if np.isfinite(sample.value)]
    worst = max(samples, key=lambda sample: abs(sample.value), default=None)
    if worst is None or abs(worst.value) < FAR_FROM_ZERO:
        return None
    return Fault(
        "a group of equal rewards got advantages far from 0",
        f"Every reward in it was {worst.reward:.6g}, and the advantage came out as {worst.value:.3g}.",
        {"reward": worst.reward, "advantage": worst.value},
        [*_division(worst.advantage), *_baseline(worst.advantage)[:1]],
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
def wrong_grouping(run: Run) -> Fault | None:
    _baselines(run)
    require(
        any(groups.of(rollout).by_pool for rollout in run.rollouts) or _centred_by_prompt(run), "no baseline was seen"
    )
    require(
        any(groups.of(rollout).by_prompt for rollout in run.rollouts), "the samples' prompts could not be told apart"
    )
    for rollout in run.rollouts:
        found = groups.of(rollout)
        mixed = [members for members in found.by_pool.values() if len(alignment.prompts_in(members)) > 1]
        if not mixed:
            continue
        advantage = mixed[0][0].advantage
        if advantage.earlier and _off_centre(list(found.by_prompt.values())) < 0.1:
            continue  # centred by prompt first, and then whitened over the batch
        require(not alignment.has_critic(run, advantage), "the baseline comes from a trained critic")
        require(alignment.has_prompts(rollout) or not run.is_unseen, "the samples' prompts could not be told apart")
        require(alignment.has_prompts(rollout), "the samples are episodes or steps that start from states of their own")
        prompts = len(alignment.prompts_in(mixed[0]))
        return Fault(
            "the baseline is shared by samples of different prompts",
            f"Changing one reward moves the baseline of {len(mixed[0])} samples, from {prompts} different prompts."
            + " With the sampler out of sight, samples shuffled apart from their advantages look the same."
            * run.is_unseen,
            {"samples_per_baseline": len(mixed[0]), "prompts_per_baseline": prompts, "mixed_baselines": len(mixed)},
            _baseline(advantage),
        )
    require(
        not run.is_unseen or any(map(alignment.has_prompts, run.rollouts)),
        "the samples' prompts could not be told apart",
    )
    return None


@FAMILY.rule(
    "advantage-misaligned",
    "error",
    wrong="A sequence's advantage reaches another sequence's tokens: bad broadcast, shuffled apart.",
    effect="Tokens are pushed up or down by rewards that other completions earned, so the update is noise.",
    fix="Give the advantages the shape `[batch, 1]` against `[batch, tokens]`, and reorder them with the very "
    "index that reorders the samples.",
)
def advantage_misaligned(run: Run) -> Fault | None:
    update = run.typical
    require(update.probe.unit.any(), "no gradient reaches the scores")
    if blend := alignment.outer_product(update):
        shapes = " and ".join(str(list(parent.shape)) for parent in blend.inputs)
        return Fault(
            "every sample is multiplied by every advantage",
            f"Shapes {shapes} broadcast to {list(blend.shape)}, so each token gets a sum of "
            "advantages, which is about 0.",
            {"shapes": [list(parent.shape) for parent in blend.inputs]},
            [(blend, "broadcast here"), (alignment.last_move(update), "the advantages")],
        )
    _baselines(run)
    for rollout in run.rollouts:
        where: list[Place] = [
            (places.product(update), "they meet here"),
            (alignment.last_move(update), "the advantages"),
        ]
        if spread := alignment.across_sequences(rollout):
            return Fault(
                "one advantage is spread over the tokens of several sequences",
                f"Changing one advantage moves tokens in {spread} different completions.",
                {"sequences_per_advantage": spread},
                where,
            )
        if moved := alignment.out_of_order(rollout):
            shuffle = alignment.lone_shuffle(rollout.updates[0])
            return Fault(
                "samples get the advantages of other samples",
                f"{moved.count} of {moved.total} samples get an advantage from another place in the "
                f"batch: {moved.sign}.",
                {"misplaced": moved.count, "samples": moved.total},
                [
                    (shuffle, "this order is applied to only one of them"),
                    *where,
                    (update.structure.advantages[0].value, "computed here"),
                ],
            )
    require(not run.is_unseen or all(map(alignment.has_prompts, run.rollouts)), unseen.REASON)
    return None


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
    "no-baseline",
    "warning",
    wrong="Advantages are not centred within their group.",
    effect="Every sample with a positive reward is pushed up, the bad ones too. The gradient is far noisier, and "
    "with a ratio and a clip it is biased as well.",
    fix="Subtract the mean reward of the sample's own group.",
    masked_by=("advantage-misaligned",),
)
def no_baseline(run: Run) -> Fault | None:
    update = run.typical
    advantage = update.structure.advantages[0]
    baselines = [members for members in _baselines(run) if len(members) > 1]
    if advantage.centring and ties.probe(update).centred is not False:
        return None
    require(not alignment.has_critic(run, advantage), "the baseline comes from a trained critic")
    require(any(rollout.has_signal for rollout in run.rollouts), "every advantage was 0")
    if not advantage.centring:
        require(
            not any(map(alignment.per_token, run.rollouts)), "the advantages are per token, and no centring was seen"
        )
    everything = [groups.of(rollout).samples for rollout in run.rollouts]
    off = _off_centre(baselines or everything)
    if off < 0.15 or not (
        advantage.centring or alignment.has_prompts(run.rollouts[0]) or _off_centre(everything) > 0.15
    ):
        return None
    mean = float(np.median([np.mean([sample.value for sample in members]) for members in baselines or everything]))
    return Fault(
        "the advantages are not centred within their group",
        f"A typical group's mean advantage is {mean:.3g}, where it should be 0.",
        {"mean_advantage": mean},
        [*_baseline(advantage), (places.product(update), "used here")],
    )


def _tied_count(rollout: Rollout) -> tuple[int, int]:
    found = groups.of(rollout)
    return sum(map(groups.tied, found.baselines)) + found.unweighted, len(found.baselines) + found.unweighted


def tied_share(run: Run) -> tuple[int, int]:
    """How many groups were tied, and how many were watched, whether trained on or skipped."""
    trained = [_tied_count(rollout) for rollout in run.rollouts]
    periods = {rollout.period for rollout in run.rollouts} | set(run.periods)
    tested = [(test.tied, 1) for period in periods for test in ties.tests(period)]
    totals = [(sum(tied for tied, _ in counts), sum(total for _, total in counts)) for counts in (trained, tested)]
    return max(totals, key=lambda pair: pair[1])


@FAMILY.rule(
    "no-signal",
    "warning",
    wrong="At least 90% of the groups watched are tied, so there is nothing to learn from.",
    effect="Equal rewards give advantages of 0 and no gradient. The run goes on and learns nothing.",
    fix="Print a few completions beside their rewards. Look for a reward that can never fire, and for a task "
    "too hard or too easy; then add partial credit, larger groups or a warm-up.",
    masked_by=("degenerate-group",),
    needs_rollout=False,
)
def no_signal(run: Run) -> Fault | None:
    tied, total = tied_share(run)
    if not total:
        require_rollout(run)
    require(total, "the advantages could not be traced to single samples")
    if tied < NO_SIGNAL_SHARE * total:
        return None
    samples = [sample for rollout in run.rollouts for sample in groups.of(rollout).samples]
    where: list[Place] = [(test.place, "the rewards are tested here") for test in ties.tests(run.periods[-1])[:1]]
    detail = f"{tied} of {total} groups had equal rewards."
    if samples:
        advantage = samples[0].advantage
        where = [(places.made(advantage.rewards), "the rewards"), *_baseline(advantage), *where]
        reward, count = Counter(sample.reward for sample in samples).most_common(1)[0]
        detail += f" {count} of {len(samples)} rewards were {reward:.6g}." if advantage.centring else ""
    return Fault(
        "almost every group is tied, so there is no signal", detail, {"tied_groups": tied, "groups": total}, where
    )
