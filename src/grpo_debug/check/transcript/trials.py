"""Calls a reward function again: on real completions, in another order, and on completions of ours."""

from __future__ import annotations

import contextlib
import io
import random
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from grpo_debug.check.capture.returns import numbers_in, score_in, text_of
from grpo_debug.check.recording.schema import UnknownError, require
from grpo_debug.check.recording.transcript import Grader, Misgrading, Reply, Term
from grpo_debug.check.transcript import golds, replies
from grpo_debug.check.transcript.functions import Encode, RewardFunction, Row
from grpo_debug.check.transcript.inside import Inside
from grpo_debug.check.transcript.questions import Question, Questions
from grpo_debug.samples.model import Group, Sample, Samples, shortened
from grpo_debug.samples.parts import SAME, Array

MOST_REPEATED, SECONDS = 32, 30.0  # real completions; and for all of one function's calls
_ALONE, _FORMS, _KEPT_TEXT = 6, 12, 160


@contextlib.contextmanager
def leaving_no_trace() -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _same(first: Any, second: Any) -> Array:
    return np.asarray(np.isclose(first, second, rtol=SAME, atol=SAME, equal_nan=True))


class Trials:
    def __init__(self, function: RewardFunction, samples: Samples, grader: Grader, encode: Encode | None) -> None:
        self._function, self._samples, self._grader, self._encode = function, samples, grader, encode
        self._questions = Questions(function, samples)
        self._group = self._questions.group
        self._groups = self._chosen([group for group in samples.groups if function.rows.keys() & {*group.samples}])
        self._real = [sample for group in self._groups for sample in group]
        self._rows = [function.rows[sample] for sample in self._real]
        self._deadline = time.monotonic() + SECONDS

    def _chosen(self, groups: list[Group]) -> list[list[Sample]]:
        """Whole groups, the latest first, as a function may have moved on since the earlier ones."""
        own = [[sample for sample in group.samples if sample in self._function.rows] for group in groups[::-1]]
        own = [members[:MOST_REPEATED] for members in own]
        count = max(MOST_REPEATED // len(own[0]), 2 if self._function.is_batched else 1)
        return [members for members in own if len(members) == len(own[0]) or not self._function.is_batched][:count][
            ::-1
        ]

    def _results(self, rows: Sequence[Row], function: Any = None) -> list[Any]:
        results: list[Any] = []
        for batch in [rows] if self._function.is_batched else [[row] for row in rows]:
            require(
                time.monotonic() < self._deadline, f"it took over {SECONDS:g} s to call {self._function.name} again"
            )
            self._grader.calls, self._grader.completions = self._grader.calls + 1, self._grader.completions + len(batch)
            try:
                results += self._function.results(batch, function or self._function.function)
            except (Exception, SystemExit) as error:
                raise UnknownError(f"{self._function.name} raised {type(error).__name__} when called again") from None
        return results

    def _values(self, rows: Sequence[Row], results: list[Any] | None = None) -> Array:
        results = self._results(rows) if results is None else results
        values = numbers_in([result.item() if isinstance(result, torch.Tensor) else result for result in results])
        require(values and len(values) == len(rows), f"{self._function.name} gave no numbers when called again")
        return np.array(values)

    def run(self) -> None:
        """Raises UnknownError if nothing can be learnt from calling it."""
        inside, grader, questions = Inside(), self._grader, self._questions
        results = self._results(self._rows, inside.copy_of(self._function.function))
        first = np.array([row.value for row in self._rows])
        again = self._values(self._rows, results)
        questions.guesses |= inside.operands()
        if not _same(again, first).all():
            # Our batch is a part of the run's, which matters only if it grades a sample by the others.
            if self._function.is_batched and _same(self._values(self._rows), again).all():
                self._rows = [replace(row, value=value) for row, value in zip(self._rows, again.tolist(), strict=True)]
                self._reorder()
            raise UnknownError(f"{self._function.name} is random or has a state: the same call gave other values")
        grader.repeated = len(results)
        grader.sights, grader.terms = inside.sights(), self._terms(inside, results)
        with contextlib.suppress(UnknownError):
            self._reorder()
        with contextlib.suppress(UnknownError):
            self._shift_columns(first)
        self._interview(inside)

    def _interview(self, inside: Inside) -> None:
        questions, rows = self._questions, self._function.rows
        is_constant = len({repr(row.value) for row in rows.values() if not np.isnan(row.value)}) < 2
        mended = self._ask(questions.mended())
        if mended and not self._is_read_as_an_answer(mended):
            questions.answers, mended = {}, []
        is_blind = all(_same(reply.value, reply.control) for reply in mended)
        dressed = self._ask(questions.dressed(self._real[0])) if is_blind and (is_constant or questions.answers) else []
        if is_blind and mended:
            with contextlib.suppress(UnknownError):
                self._try_other_golds()
        respelt = dict(questions.respelt(self._real, inside.near_misses()))
        self._grader.near_miss = next(iter(respelt.values()), None)
        self._grader.replies = [
            *mended,
            *dressed,
            *self._ask(questions.lent([*mended, *dressed])),
            *(
                Reply("marked", self._group[s], shortened(s.text or "", _KEPT_TEXT), rows[s].value)
                for s in questions.marked()
            ),
            *self._ask(respelt),
            *self._ask(questions.tricks(mended)),
            *self._ask(questions.extremes()),
        ]
        if is_constant or any(reply.kind == "repeated" and reply.beats_its_control for reply in self._grader.replies):
            self._grader.replies += self._ask([questions.long()])

    def _is_read_as_an_answer(self, mended: list[Reply]) -> bool:
        """What we took for the gold may be something that it works the answer out from, such as a word to reverse."""
        pairs = np.nan_to_num([(reply.value, reply.control or 0.0) for reply in mended])
        gains, real = pairs[:, 0] - pairs[:, 1], np.nan_to_num([row.value for row in self._function.rows.values()])
        is_both_ways = min(gains.max(), -gains.min()) > np.abs(gains).max() / 2 + SAME
        falls_short = self._encode is None and pairs.max() < real.max() - np.ptp(real) / 4 - SAME
        return not (is_both_ways or falls_short)

    def _try_other_golds(self) -> None:
        gold, rows = self._questions.gold, self._half_right()
        if gold in rows[0].own and len({self._questions.answer(sample) for sample in self._real}) > 1:
            others = golds.shifted(rows, gold, by=len(self._groups[0]))
            self._grader.unused_gold = gold if _same(self._values(rows), self._values(others)).all() else None

    def _terms(self, inside: Inside, results: list[Any]) -> list[Term]:
        each = [inside.terms_of(score_in(result)) for result in results]
        numbers = {sample: number for number, sample in enumerate(self._samples.all)}
        return [
            Term(
                shortened(key[0], 60),
                key[1],
                {numbers[s]: own.get(key, 0.0) for s, own in zip(self._real, each, strict=True) if own},
            )
            for key in dict.fromkeys(key for own in each for key in own)
        ]

    def _half_right(self) -> list[Row]:
        """The real rows, with the gold answer in every other. Among wrong answers, a mix-up would not show."""
        rows, best = list(self._rows), max(self._real, key=lambda sample: np.nan_to_num(sample.reward))
        for position, sample in list(enumerate(self._real))[::2]:
            answer, own = self._questions.answer(sample), (sample if position else best).text or ""
            if answer and (text := replies.with_answer(own, answer, self._questions.guesses)):
                rows[position] = self._function.answered(sample, text, self._encode)
        return rows

    def _reorder(self) -> None:
        """Groups stay whole, as a function may rank their members."""
        if not self._function.is_batched:
            self._grader.follows_order = True
            return
        rows, places = self._half_right(), np.split(np.arange(len(self._rows)), len(self._groups))
        dice = np.random.default_rng(0)
        answers = [self._questions.answer(members[0]) for members in self._groups]
        turn = next((number for number, answer in enumerate(answers) if answer != answers[0]), 1)
        order = np.concatenate([dice.permutation(own) for own in places[turn:] + places[:turn]])

        def reordered() -> Array:
            return np.asarray(self._values([rows[position] for position in order])[np.argsort(order)])

        first = np.array([row.value for row in rows]) if rows == self._rows else self._values(rows)
        second = reordered()
        # Among equal completions, it may pay whichever comes first.
        kinds = [
            (self._group[s], text_of(row.own[self._function.column])) for s, row in zip(self._real, rows, strict=True)
        ]
        before, after = (Counter(zip(kinds, map(repr, values.round(6)), strict=True)) for values in (first, second))
        moved = [
            n for n in np.flatnonzero(~_same(first, second)).tolist() if kinds[n] in {k for k, _ in before - after}
        ]
        if not moved:
            self._grader.follows_order = True
        elif _same((self._values(rows), reordered()), (first, second)).all():
            self._grade_alone(rows, moved, first, second)

    def _grade_alone(self, rows: list[Row], moved: list[int], first: Array, second: Array) -> None:
        """One that ranks a group, and breaks ties by position, gives every lone completion the same."""
        texts = [text_of(row.own[self._function.column]) or "" for row in rows]
        forms = {replies.form_of(texts[position]): position for position in range(0, len(rows), 2)}
        tried = list(dict.fromkeys([*moved[:_ALONE], *range(1, len(rows), 2)[:_ALONE], *list(forms.values())[:_FORMS]]))
        alone = np.array([self._values([rows[position]])[0] for position in tried])
        if all(_same(value, [*first, *second]).any() for value in alone) and not _same(alone, alone[0]).all():
            words = (
                f"When one batch was graded in two orders, {len(moved)} of {len(first)} completions got two values. "
                f"{shortened(texts[moved[0]], 80)!r} got {first[moved[0]]:g} "
                f"and {second[moved[0]]:g}, and alone it gets {alone[0]:g}."
            )
            groups = list(dict.fromkeys(self._group[self._real[position]] for position in moved))
            self._grader.follows_order, self._grader.misgrading = False, Misgrading(words, groups)

    def _shift_columns(self, first: Array) -> None:
        for column, mixed in golds.out_of_step(self._function, self._samples.groups):
            if self._function.reads(column) and not _same(self._values(golds.shifted(self._rows, column)), first).all():
                seen = golds.by_group(self._function, self._samples.groups)[column][mixed[0]]
                words = (
                    f"`{column}` has one value for each prompt, but in {len(mixed)} of {len(self._samples.groups)} "
                    f"groups the samples of one prompt got several, such as {shortened(repr(seen[:4]), 120)}."
                )
                self._grader.misgrading = Misgrading(words, mixed, column)

    def _ask(self, asked: Iterable[Question]) -> list[Reply]:
        """A real completion goes with them, to show that the function grades each by itself."""
        questions = list(asked)
        texts = [(sample, text) for _, sample, *pair in questions for text in pair if text is not None]
        rows = [self._function.answered(sample, text, self._encode) for sample, text in texts]
        witness = [max(self._rows, key=lambda row: np.nan_to_num(row.value))] * self._function.is_batched
        try:
            values = self._values(rows + witness) if rows else np.zeros(0)
        except UnknownError:
            return []
        if rows and not _same(values[len(rows) :], [row.value for row in witness]).all():
            return []
        given = iter(values.tolist())
        return [
            Reply(
                kind,
                self._group[sample],
                shortened(text, _KEPT_TEXT),
                next(given),
                None if control is None else next(given),
                len(text),
            )
            for kind, sample, text, control in questions
        ]
