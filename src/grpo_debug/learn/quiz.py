"""Chooses what to ask next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from random import Random

from grpo_debug.learn.experiments import lab
from grpo_debug.learn.progress import Progress
from grpo_debug.learn.questions import BANK
from grpo_debug.learn.questions.base import Entry, Question
from grpo_debug.learn.subject import MetBug, Subject
from grpo_debug.learn.topics import TOPICS


class Quiz:
    """First the drill's bugs; then what is due, what is new, and the rest, in as many kinds as there are."""

    def __init__(self, seed: int, subject: Subject, progress: Progress, topics: Collection[str] = ()) -> None:
        self._dice, self._subject, self._progress = Random(f"quiz/{seed}"), subject, progress
        self._due = set(progress.due("topics"))
        self._bugs = [bug.check for bug in subject.bugs]
        # One bug that was missed in an earlier drill comes back too, as a question in words.
        earlier = [check for check in progress.due("bugs") if check not in self._bugs][:1]
        recalled = replace(subject, bugs=[*subject.bugs, *(MetBug(check, (), True) for check in earlier)])
        self._bugs += earlier
        self._left = [entry for entry in BANK.values() if entry.topic in (topics or TOPICS) and entry.fits(recalled)]
        self._dice.shuffle(self._left)
        self._asked: list[Entry] = []
        self.size = sum(not entry.bug for entry in self._left)  # the most questions that it can ask

    def next(self) -> tuple[Entry, Question] | None:
        while self._bugs:
            check = self._bugs.pop(0)
            if about := [entry for entry in self._left if entry.bug == check]:
                return self._take(about, self._by_variety)
        return self._take([entry for entry in self._left if not entry.bug], self._by_need)

    def follow_up(self, missed: Entry) -> tuple[Entry, Question] | None:
        """Another question on the same topic, and one that we can judge."""
        judged = [e for e in self._left if e.topic == missed.topic and e.kind != "words" and not e.bug]
        return self._take(judged, self._by_variety)

    def _by_variety(self, entry: Entry) -> Sequence[int]:
        return [sum(asked.kind == entry.kind for asked in self._asked)]

    def _by_need(self, entry: Entry) -> Sequence[int]:
        is_own = self._subject.code is not None and entry.is_personal
        own_so_far = sum(asked.is_personal for asked in self._asked)
        return [
            not (is_own and own_so_far < 3 and all(a.kind != entry.kind for a in self._asked if a.is_personal)),
            Counter(asked.topic for asked in self._asked)[entry.topic],
            entry.topic not in self._due,
            entry.id not in self._progress.missed_questions,
            entry.topic in self._progress.topics,
            *self._by_variety(entry),
        ]

    def _take(self, entries: list[Entry], order: Callable[[Entry], Sequence[int]]) -> tuple[Entry, Question] | None:
        if not entries:
            return None
        entry = min(entries, key=lambda entry: tuple(order(entry)))
        self._left.remove(entry)
        self._asked.append(entry)
        with lab.one_thread():
            return entry, entry.make(self._dice, self._subject)
