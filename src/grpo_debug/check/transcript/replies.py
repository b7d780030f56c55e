"""Completions that we make up, to see what a reward function pays for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from grpo_debug.samples.model import shortened

LONG = "and so on, " * 1500
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")
_MARKED = re.compile(r"<answer>([^<]*)</answer>|\\boxed\{([^{}]*)\}|####([^\n]*)")
_DRESSED = re.compile(
    rf"(?:[A-Za-z ]*(?::| is) )?[($€£]?({_NUMBER.pattern}|[A-E](?=\)))[)%°]?(?: [A-Za-z/]+){{0,2}}\.?"
)
_TAG = re.compile(r"<\\?/([A-Za-z_][\w-]{0,30})>")
_LABEL = re.compile(r"(?:[A-Z][a-z]+ )?[Aa]nswer(?: is)?:?|[A-Z][A-Za-z]{0,12}:")
_DRESSINGS = (
    "{}",
    "The answer is {}.",
    "Answer: {}",
    "Let us see.\n#### {}",
    "\\boxed{{{}}}",
    "So it is $\\boxed{{{}}}$.",
    "<answer>{}</answer>",
    "<think>Let us see.</think><answer>{}</answer>",
    "<think>\nLet us see.\n</think>\n{}",
    '{{"answer": "{}"}}',
)
_MOST_TAGS, _DECOYS, _LONGEST_ANSWER = 4, 6, 80


def answer_in(gold: Any) -> str:
    """A gold column often holds a worked solution, with the answer at its end."""
    text = str(gold[0] if isinstance(gold, list) and gold else gold).strip()
    marked = re.findall(r"####\s*(.+)|\\boxed\{(.+)\}", text)
    return shortened("".join(marked[-1]).strip() if marked else text, 10 * _LONGEST_ANSWER)


def wrong_answers(answer: str, others: Iterable[str]) -> list[str]:
    """As long as the right one where possible, and none holds it."""
    if answer[-1:].isdecimal():
        found = [answer[:-1] + str((int(answer[-1]) + step) % 10) for step in (3, 4, 5, 6, 7, 2, 8)]
    elif len(answer) == 1 and answer.isalpha():
        found = list("ABCDE" if answer.isupper() else "abcde")
    else:
        found = [*sorted(others), "x" * max(len(answer), 1)]
    return [each for each in dict.fromkeys(found) if answer.lower() not in each.lower()][:_DECOYS] or ["?"]


def dressings(hints: Iterable[Any]) -> list[str]:
    """The common ones, and those that the tags and labels in a function's constants and its prompt suggest."""
    texts = [hint for hint in hints if isinstance(hint, str)]
    tags = list(dict.fromkeys(tag for text in texts for tag in _TAG.findall(text)))[:_MOST_TAGS]
    labels = list(dict.fromkeys(label for text in texts for label in _LABEL.findall(text)))[:2]
    own = [f"<{tag}>{{}}</{tag}>" for tag in tags] + [f"{label} {{}}" for label in labels]
    for gap in ("", "\n") if tags else ():
        parts = [f"<{tag}>{gap}{'{}' if tag == tags[-1] else 'Let us see.'}{gap}</{tag}>{gap}" for tag in tags]
        own.append("".join(parts))
    return list(dict.fromkeys([*_DRESSINGS, *own]))


def marked_answer(text: str) -> str | None:
    """What a completion gives as its one final answer, in one of the usual ways."""
    found = ["".join(parts).strip() for parts in _MARKED.findall(text)]
    return found[0] if len(found) == 1 else None


def final_answer(text: str) -> str | None:
    """The one that it marks, or else its last number."""
    return marked_answer(text) or next(reversed(_NUMBER.findall(text)), None)


def bare(gold: str) -> str | None:
    """The number or the letter in a gold answer that dresses it, as `15 kg` and `(B)` do."""
    found = _DRESSED.fullmatch(gold.strip())
    return found[1] if found and found[1] != gold.strip() else None


def form_of(text: str) -> frozenset[str]:
    """Its tags and its punctuation."""
    return frozenset(re.findall(r"</?\w+>|[^\w ]", text))


def with_answer(text: str, answer: str, guesses: Iterable[str]) -> str | None:
    """A real completion in its own form, with this answer. `guesses` are what the function took out of any."""
    if _NUMBER.fullmatch(answer):
        return _NUMBER.sub(answer, text) if _NUMBER.search(text) else None
    for guess in sorted(guesses, key=lambda guess: (-len(guess), guess)):
        pattern = re.compile(rf"(?<![\w</]){re.escape(guess.strip())}(?![\w>])", re.IGNORECASE)
        if 0 < len(guess.strip()) <= 3 * len(answer) + 8 and pattern.search(text):
            return pattern.sub(lambda _: answer, text)
    return None


def among(answer: str, wrong: list[str]) -> list[str]:
    """The answer is in the middle, so a parser that takes the first or the last gives nothing."""
    middle = len(wrong) // 2 or 1
    return [*wrong[:middle], answer, *(wrong[middle:] or wrong)]
