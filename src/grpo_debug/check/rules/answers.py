"""Do the gold answers belong to their prompts?"""

from __future__ import annotations

from collections import Counter, defaultdict

from grpo_debug.check.facts import graded
from grpo_debug.check.facts.run import Run
from grpo_debug.check.recording.schema import Where, require
from grpo_debug.check.recording.transcript import Key, Transcript
from grpo_debug.check.rules import prompts, settings
from grpo_debug.check.rules.base import Failed, Family, Passed
from grpo_debug.samples.model import shortened

FAMILY = Family("Rewards", needs_draws=True, is_about_the_task=True)
_AGREED, _FEWEST_AGREED = 0.7, 6  # of a group's completions; and groups
_SELDOM = 0.25


@FAMILY.rule(
    "gold-mismatch",
    "warning",
    wrong="One prompt has different gold answers in different rows. It is a note if the model keeps to one answer for "
    "each prompt, and that is seldom the gold one.",
    effect="Right answers are paid only by chance, so the policy drifts to whichever gold answer is commonest.",
    fix="Read a few prompts beside their gold answers. Shuffle, sort and filter whole rows, never one column.",
    masked_by=("reward-misaligned", "prompt-format"),
    needs_rollout=False,
)
def gold_mismatch(run: Run) -> Failed | Passed:
    graders, written = graded.tried(run), graded.transcript(run)
    marking = next(filter(graded.marks_answers, graders), None)
    require(
        marking and written.key and not written.is_made_up, "no function was seen to grade the model by a gold answer"
    )
    assert marking is not None and written.key is not None
    where = graded.places(marking, "graded here")
    return _in_conflict(run, written.key, where) or _by_consensus(written, written.key, where)


def _in_conflict(run: Run, key: Key, where: Where) -> Failed | None:
    """Not where the prompt hides what is asked, as an image does, or a game whose secret comes out in later turns."""
    groups, by_prompt = graded.transcript(run).samples.groups, defaultdict[object, list[int]](list)
    for number in key.golds:
        by_prompt[(*groups[number].prompt_ids,)].append(number)
    repeated = [numbers for ids, numbers in by_prompt.items() if ids and len(numbers) > 1]
    mixed = [numbers for numbers in repeated if len({key.golds[number] for number in numbers}) > 1]
    if len(mixed) < max(len(repeated) / 2, 2) or not prompts.hide_nothing(run):
        return None
    seen = ", ".join(map(repr, dict.fromkeys(shortened(key.golds[number], 30) for number in mixed[0])))
    return Failed(
        f"`{key.column}` does not go with its prompt",
        f"Of {len(repeated)} prompts that came up more than once, {len(mixed)} had another gold answer the next time. "
        f"{shortened(groups[mixed[0][0]].prompt or '', 120)!r} had {seen}.",
        {"column": key.column, "prompts": len(mixed)},
        where,
        settings=settings.DATA,
        groups=[number for numbers in mixed for number in numbers],
    )


def _by_consensus(written: Transcript, key: Key, where: Where) -> Failed | Passed:
    """A model that is sure of its answers is mostly right. If it is not, only a reader can tell which of them errs."""
    answers, agreed = iter(key.given), {}
    for number, group in enumerate(written.samples.groups):
        answer, count = Counter(next(answers) for _ in group.samples).most_common(1)[0]
        if answer and number in key.golds and count >= max(_AGREED * len(group.samples), 3):
            agreed[number] = answer
    require(len(agreed) >= _FEWEST_AGREED and len({*agreed.values()}) > 2, "the model was sure of too few answers")
    others = [number for number, answer in agreed.items() if answer.lower() not in key.golds[number].lower().split()]
    detail = f"{len(agreed) - len(others)} of {len(agreed)} groups that agree on an answer"
    if len(others) < (1 - _SELDOM) * len(agreed):
        return Passed(f"in {detail}, it is the gold one")
    return Failed(
        f"the model is sure of other answers than `{key.column}` holds",
        f"It is the gold one in only {detail}. In one they say {shortened(agreed[others[0]], 40)!r}, and the gold "
        f"answer is {shortened(key.golds[others[0]], 40)!r}. Either the model is mistaken, or the column is out of "
        "step with the prompts.",
        {"column": key.column, "prompts": len(others)},
        where,
        level="note",
        symptom_of=("right-answer-refused",),
        settings=settings.DATA,
        groups=others,
    )
