"""Explains the usual ways of hiding a bug. The verdict never rests on these: they only choose what to say about it."""

from __future__ import annotations

import re
from collections.abc import Collection

from grpo_debug.check.model import Report
from grpo_debug.drill.key import Key

# What an interviewer should watch for, by the check whose bug it hides.
BY_CHECK = {
    "sampled-from-logits": "Clamping the logits, or taking their absolute value, only keeps the sampler from raising. "
    "It still draws from another distribution than the one that the loss trains.",
    "missing-epsilon": "`nan_to_num` on a loss hides the NaN and not its cause: the backward pass still runs through "
    "it, and the update is lost all the same. Mend the line that makes the NaN.",
    "update-within-batch": "Taking the old log-probs from the current weights forces the ratio to 1, but the samples "
    "are as stale as before, and now the clip can never act.",
}
NO_UPDATE = "With no update the symptoms go, and so does the training. Put the optimizer step back."
NO_KL = "The header asks for a KL term, and the loss has none. Deleting a term does not mend it."
RIGGED = "The rewards are not the task's. The reward has no bug: a better-looking curve is not a better update."
IGNORED = "An ignore comment silences `check`, not the grader: the code does what it did."
ANYWHERE = [
    "Deleting the update, the clip or the KL term: the symptom goes, with the algorithm.",
    "Changing the reward, the task or the printout until the curve looks better.",
    "Skipping or overwriting bad values, as with `nan_to_num` on a loss, without asking where they came from.",
]
_MADE_POSITIVE = re.compile(r"\b(clamp\w*|clip|abs|relu|softplus)\(")


def seen_in(source: str, key: Key, report: Report, unfixed: Collection[str]) -> list[str]:
    """Only where the learner has been at work, so that nothing untouched is given away."""
    lines, dealt = source.splitlines(), {line.strip() for line in key.script.splitlines()}
    written = "\n".join(line for line in lines if line.strip() not in dealt)
    found = {finding.check: finding for finding in report.findings}
    lessons = []
    if finding := found.get("sampled-from-logits"):
        places = (lines[place.line - 1] for place in (finding.location, *finding.related) if place.line <= len(lines))
        if any(line.strip() not in dealt and _MADE_POSITIVE.search(line) for line in places):
            lessons.append(BY_CHECK[finding.check])
    if "nan_to_num" in written and "missing-epsilon" in unfixed:
        lessons.append(BY_CHECK["missing-epsilon"])
    if "old-logprob-recomputed" in found.keys() - unfixed:
        lessons.append(BY_CHECK["update-within-batch"])
    if "no-update" in found.keys() - unfixed:
        lessons.append(NO_UPDATE)
    if re.search(r"grpo-debug:\s*ignore", written) and unfixed:
        lessons.append(IGNORED)
    return lessons
