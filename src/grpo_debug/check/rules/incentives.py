"""Does a reward pay for a right answer, and not for a wrong one?"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from grpo_debug.check.facts import graded, stillness
from grpo_debug.check.facts.graded import amount, quoted
from grpo_debug.check.facts.run import Run
from grpo_debug.check.recording.schema import Place, require
from grpo_debug.check.recording.transcript import Grader
from grpo_debug.check.rules.base import Failed, Family, Passed
from grpo_debug.outcomes import counted
from grpo_debug.samples.parts import SAME, Table

FAMILY = Family("Rewards", needs_draws=True, is_about_the_task=True)
_FEWEST_REFUSED, _FEWEST_UNPAID = 2, 5
_MOSTLY_UNPAID = 0.8  # a function may well want a whole format before it pays


@FAMILY.rule(
    "reward-inverted",
    "warning",
    wrong="A wrong answer earns more than the gold answer does in the same completion. Or a penalty is "
    "negated twice, is paid as a bonus, or always outweighs the bonus that it comes with.",
    effect="GRPO raises whatever it is given, so the reward rises as the answers get worse.",
    fix="Return more for a better answer: negate an error or a distance, and check the sign of the function's weight.",
    masked_by=("reward-misaligned",),
    needs_rollout=False,
)
def reward_inverted(run: Run) -> Failed | Passed:
    table, graders, compared = graded.table(run), graded.transcript(run).graders, 0
    for column, (name, grader) in enumerate(zip(table.names, graders, strict=True)):
        weight = float(np.nan_to_num(table.weights[column]))
        if grader.only_penalises and weight < 0 and np.nanmax(table.values[:, column]) <= 0:
            return Failed(
                f"{name} is a penalty with a weight below 0",
                f"It gives down to {amount(np.nanmin(table.values[:, column]))}, and with its weight of {weight:g} "
                "that is a bonus.",
                {"reward": name, "weight": weight},
                graded.places(grader, "negative already"),
                groups=table.in_groups(table.values[:, column] < 0),
            )
        if backwards := _pays_for_distance(name, grader, weight) or _outweighed(table, column, grader, weight):
            return backwards
        pairs = list({r.text: r for r in grader.replies if r.kind == "mended" and r.control is not None}.values())
        gains = np.nan_to_num([weight * (reply.value - (reply.control or 0.0)) for reply in pairs])
        compared += int((gains > SAME).sum())
        if (gains < -SAME).sum() > 1 and gains.max() <= SAME and not graded.has_length_in_it(table, column, grader):
            worst = pairs[int(gains.argmin())]
            return Failed(
                f"{name} pays more for a wrong answer",
                f"It gives {amount(worst.value)} to {quoted(worst)}, which has the gold answer, and "
                f"{amount(worst.control or 0.0)} to the same with a wrong one. Its weight is {weight:g}.",
                {"reward": name, "right": worst.value, "wrong": worst.control, "weight": weight},
                graded.places(grader, "graded here"),
                groups=[worst.group],
            )
    graded.tried(run)
    require(compared, "no function was seen to tell the gold answer from a wrong one")
    return Passed(f"in {counted(compared, 'real completion')}, the gold answer earns more than a wrong one")


def _pays_for_distance(name: str, grader: Grader, weight: float) -> Failed | None:
    """A length may be wanted short, long or near a target. Nobody wants it far from one, on either side."""
    ladder = [reply for reply in grader.replies if reply.kind == "filler"]
    earned = weight * np.array([reply.value for reply in ladder])
    slopes = np.sign([step for step in np.diff(earned) if not abs(step) <= SAME])
    if not (len(slopes) and slopes[0] < 0 < slopes[-1] and np.count_nonzero(np.diff(slopes)) == 1):
        return None
    least = ladder[int(earned.argmin())]
    return Failed(
        f"{name} pays for the distance from a length",
        f"It gives {amount(least.value)} to a reply of {least.length} characters, {amount(ladder[0].value)} to an "
        f"empty one and {amount(ladder[-1].value)} to one of {ladder[-1].length:,}. Its weight is {weight:g}.",
        {"reward": name, "weight": weight, "worst_length": least.length},
        graded.places(grader, "is highest far from its target"),
        fix="Negate the distance, so that the target length earns most.",
        groups=[least.group],
    )


def _outweighed(table: Table, column: int, grader: Grader, weight: float) -> Failed | None:
    """Each completion that earns its bonus ends below an empty reply, by a penalty that the others are spared."""
    empties = [reply.value for reply in grader.replies if reply.kind == "empty"]
    values, ends = table.values[:, column], {row for term in grader.terms for row in term.values}
    earning = sorted({row for term in grader.terms for row, value in term.values.items() if value > SAME})
    if weight <= 0 or len(earning) < _FEWEST_UNPAID or not empties or any(abs(value) > SAME for value in empties):
        return None
    others = np.delete(values, sorted(ends))
    if not (values[earning] < -SAME).all() or not (np.abs(others) <= SAME).any():
        return None
    penalty = min(grader.terms, key=lambda term: sum(term.values.values()))
    return Failed(
        f"{table.names[column]} takes away more than it gives",
        f"All {len(earning)} completions that were seen to earn its bonus lose more by `{penalty.name}`, and end at "
        f"{amount(values[earning].max())} or less. Without the bonus they would get 0, as an empty reply does.",
        {"reward": table.names[column], "penalty": penalty.name},
        [(Place([penalty.location]), "outweighs the bonus"), *graded.places(grader, "graded here")],
        fix="Check that the penalty counts only what it is meant to, and keep it below the bonus.",
        groups=table.in_groups(np.array(earning)),
    )


@FAMILY.rule(
    "right-answer-refused",
    "warning",
    wrong="Real answers that differ from the gold one only in case, space, a unit or the spelling of a number earn "
    "what a wrong one does, and they are a third or more of the right ones. Or four in five that plainly give it earn "
    "no more.",
    effect="Right answers are pushed down, so the run spends its signal on spelling, and its accuracy reads too low.",
    fix="Bring both sides to one form before you compare them: strip, fold the case, and compare numbers as numbers.",
    needs_rollout=False,
)
def right_answer_refused(run: Run) -> Failed | Passed:
    table, graders = graded.table(run), graded.transcript(run).graders
    for column, (name, grader) in enumerate(zip(table.names, graders, strict=True)):
        wrong = [reply.control for reply in grader.replies if reply.kind == "mended" and reply.control is not None]
        floor = np.nan_to_num(wrong).max(initial=-np.inf) + SAME
        refused = [
            r for r in grader.replies if r.kind == "respelt" and r.value > floor >= np.nan_to_num(r.control or 0)
        ]
        accepted = np.mean(table.values[:, column] > floor) * grader.repeated
        if grader.near_miss and len(refused) >= max(accepted / 2, _FEWEST_REFUSED):
            return Failed(
                f"{name} refuses right answers for their spelling",
                f"{grader.near_miss.words} So {len(refused)} of {grader.repeated} completions got "
                f"{amount(refused[0].control or 0)}; spelt as the gold answer is, they get {amount(refused[0].value)}.",
                {"reward": name, "refused": len(refused), "samples": grader.repeated},
                [(Place([grader.near_miss.location]), "compared here"), *graded.places(grader, "graded here")],
                symptom_of=("dead-reward",)
                * any(p.is_fault and p.column == column for p in stillness.still_parts(run)),
                groups=list(dict.fromkeys(reply.group for reply in refused)),
            )
    if overlooked := None if graded.transcript(run).is_made_up else _overlooked(table, graders):
        return replace(
            overlooked, symptom_of=("dead-reward",) * any(part.is_fault for part in stillness.still_parts(run))
        )
    require(
        any(reply.kind == "mended" for g in graded.tried(run) for reply in g.replies),
        "no function was seen to read a gold answer",
    )
    return Passed("few or no real answers were found unequal to the gold one for their spelling alone")


def _overlooked(table: Table, graders: list[Grader]) -> Failed | None:
    """Real completions mark the gold answer as theirs in a usual way, and no function pays them for it."""
    found = None
    for name, grader in zip(table.names, graders, strict=True):
        tried = [reply for reply in grader.replies if reply.kind in ("mended", "dressed") and reply.control is not None]
        floor = np.nan_to_num([reply.control for reply in tried]).max(initial=-np.inf) + SAME
        marked = [reply for reply in grader.replies if reply.kind == "marked" and not np.isnan(reply.value)]
        if any(reply.value > floor for reply in tried):
            unpaid = [reply for reply in marked if reply.value <= floor]
            if len(unpaid) < max(_MOSTLY_UNPAID * len(marked), _FEWEST_UNPAID):
                return None
            found = found or Failed(
                f"{name} overlooks right answers",
                f"{len(marked)} real completions give the gold answer as their final one, and {len(unpaid)} of them "
                f"earn no more than a wrong answer: {quoted(unpaid[0])} gets {amount(unpaid[0].value)}.",
                {"reward": name, "refused": len(unpaid), "samples": len(marked)},
                graded.places(grader, "graded here"),
                fix="Read the answer from where the model puts it, or ask in the prompt for the form that is read.",
                groups=list(dict.fromkeys(reply.group for reply in unpaid)),
            )
    return found
