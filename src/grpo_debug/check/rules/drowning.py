"""Does one part of the reward outweigh those that matter?"""

from __future__ import annotations

import numpy as np

from grpo_debug.check.facts import graded
from grpo_debug.check.facts.graded import amount
from grpo_debug.check.facts.run import Run
from grpo_debug.check.recording.schema import Place, require
from grpo_debug.check.recording.transcript import Grader
from grpo_debug.check.rules.base import Failed, Family, Passed
from grpo_debug.outcomes import counted
from grpo_debug.samples.parts import DROWNING_SHARE, SAME, Table, measures_length

FAMILY = Family("Rewards", needs_draws=True, is_about_the_task=True)
_OUTWEIGHING = 5  # times what a right answer earns
_FEWEST_GROUPS = 3  # for a share of the variance


@FAMILY.rule(
    "reward-drowned",
    "warning",
    wrong="A term that only measures length makes at least 90% of the variance within groups, while other terms vary. "
    "Or any other does, and spans five times what a right answer earns. Or a length makes two thirds, and pushes "
    "a right answer down in a third of the groups.",
    effect="Advantages rank completions by that term, so it is what is learnt. The total reward rises while the "
    "answers get worse.",
    fix="Scale that term down until it only breaks ties: well under the smallest difference that the other "
    "rewards make.",
    needs_rollout=False,
)
def reward_drowned(run: Run) -> Failed | Passed:
    table, graders = graded.table(run), graded.transcript(run).graders
    require(table.is_sum, "the reward is no weighted sum of the parts that were seen")
    require(not graded.transcript(run).is_made_up, "that takes the model's own completions")
    everyone = np.arange(len(table.samples))
    splits = [
        ([(name, grader.location) for name, grader in zip(table.names, graders, strict=True)], table.weighted, everyone)
    ]
    for column, grader in enumerate(graders):  # and with one function taken apart into the terms that it adds up
        rows = np.array(sorted(grader.terms[0].values if grader.terms else ()), dtype=int)
        if len(table.in_groups(rows)) >= _FEWEST_GROUPS:
            terms = np.array([[term.values.get(row, 0.0) for term in grader.terms] for row in everyone.tolist()])
            labels = [*splits[0][0], *((f"`{term.name}`", term.location) for term in grader.terms)]
            others = table.weighted * (np.arange(len(graders)) != column)
            splits.append((labels, np.column_stack([others, terms * np.nan_to_num(table.weights[column])]), rows))
    for labels, weighted, rows in splits:
        if found := table.drowning(weighted, rows):
            (name, location), values = labels[found.column], weighted[rows, found.column]
            return Failed(
                f"{name} drowns the other rewards",
                f"It depends on the length alone, runs from {amount(values.min())} to {amount(values.max())}, and "
                "makes "
                f"{found.share:.1%} of the variance within groups. In {counted(len(found.groups), 'group')} it "
                "overturns "
                "what the others say.",
                {"reward": name, "variance_share": found.share},
                [(Place([location]) if location else None, "only measures length")],
                groups=found.groups,
            )
    require(len(splits[-1][0]) > 1, "the reward was not seen to have several terms")
    return _answer_outweighed(table, graders) or Passed(
        "no term that only measures length makes 90% of the variance within groups"
    )


def _answer_outweighed(table: Table, graders: list[Grader]) -> Failed | None:
    """By what it pays, and not by its share alone: that of a hard task's reward is small too."""
    marking = np.array([graded.marks_answers(grader) for grader in graders])
    everyone, weighted = np.arange(len(table.samples)), table.weighted
    answer, shares = weighted[:, marking].sum(1), table.shares(weighted, everyone)
    gains = [
        (reply.value - np.nan_to_num(reply.control or 0)) * np.nan_to_num(weight)
        for grader, weight in zip(graders, table.weights, strict=True)
        for reply in grader.replies
        if reply.pays
    ]
    gain, column = max(np.ptp(answer), *gains, 0), int((shares * ~marking).argmax())
    spread = float(np.ptp(weighted[:, column]))
    own, whole = table.centred(np.column_stack([answer, weighted.sum(1)]), everyone).T
    overturned = table.in_groups((own > SAME) & (whole < -SAME))
    is_far_larger = shares[column] >= DROWNING_SHARE and spread >= _OUTWEIGHING * gain and bool(overturned)
    # A length that outweighs the answer less plainly must overturn it often.
    is_often = len(overturned) >= max(len(table.in_groups(own > SAME)) / 3, _FEWEST_GROUPS)
    is_length = measures_length(weighted[:, column], table.samples) and shares[column] >= 2 / 3 and spread > 2 * gain
    if marking[column] or not gain or not (is_far_larger or (is_length and is_often)):
        return None
    return Failed(
        f"{table.names[column]} drowns the reward for the answer",
        f"With its weight it spans {amount(spread)}, and a right answer earns {amount(gain)}. It makes "
        f"{shares[column]:.1%} of the variance within groups, and in {counted(len(overturned), 'group')} a right "
        "answer is pushed down.",
        {"reward": table.names[column], "variance_share": float(shares[column])},
        graded.places(graders[column], "outweighs the answer"),
        fix="Weigh the rewards so that a right answer earns more than all the others can add.",
        settings="reward_weights",
        groups=overturned,
    )
