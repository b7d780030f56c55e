"""Asks a quiz's questions, at a terminal or over a pipe, and records each answer as it comes."""

from __future__ import annotations

import io
import sys
import time
from dataclasses import dataclass, field

from rich.console import Console
from rich.text import Text

from grpo_debug.cli import terminal
from grpo_debug.figures import text
from grpo_debug.learn.answers import LETTERS, Choice, Formula, Words
from grpo_debug.learn.expression import UnclearError
from grpo_debug.learn.progress import opened_if_possible
from grpo_debug.learn.questions.base import Entry, Question
from grpo_debug.learn.quiz import Quiz
from grpo_debug.safe_text import printable

_PASS = ("skip", "pass", "?", "idk", "i don't know", "don't know", "dont know", "no idea")
_QUIT = ("quit", "exit", "q")
_TITLES = {
    "point": "point at the line",
    "formula": "write the formula",
    "words": "explain",
    "predict": "predict the run",
}


@dataclass(frozen=True)
class Answer:
    question: str
    topic: str
    kind: str
    right: bool
    self_rated: bool
    follow_up: bool


@dataclass
class Sitting:
    answers: list[Answer] = field(default_factory=list)
    ending: str = "finished"  # or "time is up", "left" or "interrupted"
    seconds: float = 0.0


class Dialogue:
    def __init__(self, console: Console, minutes: float) -> None:
        self._console, self._minutes, self._started = console, minutes, time.monotonic()
        self._sitting = Sitting()

    def hold(self, quiz: Quiz, count: int) -> Sitting:
        sitting = self._sitting
        try:
            for number in range(1, count + 1):
                if not (asked := quiz.next()):
                    break
                right = self._put(f"Question {number} of {count}", *asked, is_follow_up=False)
                if not right and self._seconds_left() > 0 and (again := quiz.follow_up(asked[0])):
                    self._put("Follow-up", *again, is_follow_up=True)
                if self._seconds_left() <= 0 and number < count:  # an answer that was under way has counted
                    sitting.ending = "time is up"
                    break
        except EOFError:
            sitting.ending = "left"
        except KeyboardInterrupt:
            sitting.ending = "interrupted"
        sitting.seconds = time.monotonic() - self._started
        return sitting

    def _seconds_left(self) -> float:
        return 60 * self._minutes - (time.monotonic() - self._started)

    def _say(self, words: str = "", style: str = "") -> None:
        text.paragraph(self._console, words, style)

    def _put(self, heading: str, entry: Entry, question: Question, is_follow_up: bool) -> bool:
        key, left = question.key, terminal.clock(self._seconds_left())
        self._say(f"\n{heading} · {_TITLES.get(entry.kind, entry.kind)} · {left} left", "bold cyan")
        for line in question.code:
            self._console.print(Text(printable(line)), soft_wrap=True)
        self._say(question.text, "bold")
        if isinstance(key, Choice):
            text.labelled(self._console, [(f"  {LETTERS[n]})", option) for n, option in enumerate(key.options)])
        typed, right = self._rate(key) if isinstance(key, Words) else self._judge(question)
        self._record(entry, right, self_rated=isinstance(key, Words), is_follow_up=is_follow_up)
        for figure in question.shown_after:
            text.show(self._console, figure)
        if not isinstance(key, Words):
            verdict = "Right" if right else "Not right. The answer" if typed else "The answer"
            self._say(f"{verdict}: {key.answer}", "green" if right else "yellow")
            if typed and not right and isinstance(key, Formula):
                self._say(key.counterexample(typed) or "")
            self._say(question.why)
        return right

    def _judge(self, question: Question, prompt: str | None = None) -> tuple[str | None, bool]:
        """What was typed, or None for a pass; and whether it is right."""
        while (typed := self._read(prompt or question.key.prompt)) is not None:
            try:
                return typed, question.key.judge(typed)
            except UnclearError as error:
                self._say(f"{error} Or type `skip`.")
        return None, False

    def _rate(self, key: Words) -> tuple[str | None, bool]:
        said = self._read(key.prompt)
        text.labelled(self._console, [("A model answer:", key.answer)])
        text.labelled(self._console, [("  -", point) for point in key.points])
        if said is None:
            return None, False
        return self._judge(
            Question("", key, ""),
            f"Self-rated: had you {'most of these points' if key.points else 'the heart of it'}? y or n",
        )

    def _read(self, prompt: str) -> str | None:
        typed = read(self._console, prompt)
        if typed.lower() in _QUIT:
            raise EOFError
        return None if typed.lower() in _PASS else typed

    def _record(self, entry: Entry, right: bool, self_rated: bool, is_follow_up: bool) -> None:
        answers = self._sitting.answers
        # A topic that was missed in this sitting stays due: the answer has only just been shown.
        schedule = all(answer.right for answer in answers if answer.topic == entry.topic)
        answers.append(Answer(entry.id, entry.topic, entry.kind, right, self_rated, is_follow_up))
        with opened_if_possible(terminal.warn) as progress:
            progress.note("topics", entry.topic, right, self_rated, schedule)
            others = [name for name in progress.missed_questions if name != entry.id]
            progress.missed_questions = others if right else [*others, entry.id]


def read(console: Console, prompt: str) -> str:
    """Raises EOFError at the end of the input."""
    if isinstance(sys.stdin, io.TextIOWrapper) and sys.stdin.errors != "replace":
        sys.stdin.reconfigure(errors="replace")
    console.print(Text(f"{prompt} > ", "cyan"), end="", soft_wrap=True)
    line = sys.stdin.readline() if sys.stdin else ""
    if not line or not sys.stdin.isatty():  # a terminal has shown it already
        console.print(Text(printable(line.strip()[:500])), soft_wrap=True)
    if not line:
        raise EOFError
    return line.strip().lstrip("\ufeff")
