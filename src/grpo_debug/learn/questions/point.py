"""Point at the line: in the learner's own script, in the one that they were dealt, or in a short listing."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Sequence
from random import Random

from grpo_debug.learn import listing
from grpo_debug.learn.answers import Line
from grpo_debug.learn.questions.base import Kind, Question
from grpo_debug.learn.subject import Code, Subject
from grpo_debug.learn.topics import BUGS

KIND = Kind("point")
LISTING = Code("this trainer", inspect.getsource(listing.grpo_step))
LISTING_ROLES = {
    "draw": [4],
    "old": [5],
    "reference": [6],
    "baseline": [8],
    "divisor": [9],
    "ratio": [12],
    "step": [18],
}
_FEWEST, _MOST = 10, 30  # lines to choose from
_ROLES = {
    "draw": ("sampling", "are the actions drawn", "This is where probabilities, not logits, must arrive."),
    "baseline": ("baselines", "is the mean taken that stands in for a critic", "The group's mean is the baseline."),
    "divisor": ("advantage", "would a tied group divide 0 by 0, but for a guard", "A tied group's std is 0."),
    "old": (
        "when-clipped",
        "are the log-probs taken that the clip is measured from",
        "They are π_old's, fixed for the rollout.",
    ),
    "reference": (
        "reference",
        "are the log-probs taken that the KL term pulls towards",
        "They come from the frozen copy.",
    ),
    "ratio": ("no-exp", "does the new log-prob meet the old one", "Their difference is the log of the ratio."),
    "step": (
        "off-policy",
        "does the policy stop being the one that drew the samples",
        "Only the optimizer's step moves the weights.",
    ),
}


def _around(code: Code, lines: Sequence[int], dice: Random) -> list[int]:
    """The function that holds the lines, or a window with them at no telling place in it."""
    count = len(code.source.splitlines())
    functions = [node for node in ast.walk(ast.parse(code.source)) if isinstance(node, ast.FunctionDef)]
    spans = [range(f.lineno, (f.end_lineno or f.lineno) + 1) for f in functions]
    span = next((span for span in spans if lines[0] in span), range(0))
    if not span or len(span) > _MOST:
        span = range(lines[0], lines[0] + 1)
    extra = max(_FEWEST - len(span), 0)
    before = dice.randint(0, extra)
    return list(range(max(span.start - before, 1), min(span.stop + extra - before, count + 1)))


def _asked(code: Code, lines: Sequence[int], dice: Random, text: str, why: str) -> Question:
    shown, source = _around(code, lines, dice), code.source.splitlines()
    key = Line([line for line in lines if line in shown], shown)
    return Question(text, key, why, [f"{number:3} │ {source[number - 1]}" for number in shown])


def _add_role(role: str, topic: str, where: str, why: str) -> None:
    def make(dice: Random, subject: Subject) -> Question:
        own = subject.code and subject.roles.get(role)
        code, lines = (subject.code, own) if subject.code and own else (LISTING, LISTING_ROLES[role])
        return _asked(code, lines, dice, f"On which line of {code.name} {where}?", why)

    KIND.add(role, topic, make, fits=lambda subject: not subject.code or role in subject.roles, is_personal=True)


def _add_bug(check: str) -> None:
    def lines(subject: Subject) -> Sequence[int]:
        return next((bug.lines for bug in subject.bugs if bug.check == check and not bug.is_omission), ())

    def make(dice: Random, subject: Subject) -> Question:
        assert subject.dealt
        text = f"This is the script as you were dealt it. Which line has the bug {check}?"
        why = next(bug.lesson for bug in subject.bugs if bug.check == check)
        return _asked(subject.dealt, lines(subject), dice, text, why)

    KIND.add(check, BUGS[check].topic, make, fits=lambda subject: bool(lines(subject)), bug=check)


for _role, _about in _ROLES.items():
    _add_role(_role, *_about)
for _check in BUGS:
    _add_bug(_check)
