"""The parts of the reward that do not tell good completions from bad, and why."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from grpo_debug.check.facts.graded import amount, marks_answers, places, quoted, table, transcript, why_unpaid
from grpo_debug.check.facts.memory import remembered
from grpo_debug.check.facts.run import Run
from grpo_debug.check.recording.schema import Where
from grpo_debug.check.recording.transcript import Grader, Transcript
from grpo_debug.samples.parts import FEWEST, SAME, Table

_BROKEN = ("unequal types", "nearly equal")
_FEWEST_GOLDS = 3  # distinct ones, for a column to be taken for the answers


@dataclass(frozen=True)
class Stillness:
    column: int
    message: str
    detail: str
    is_fault: bool
    where: Where
    needs_form: bool = False  # it works, on completions that the model does not write
    groups: list[int] | None = None  # that show it, if not all
    settings: str = ""


@remembered
def still_parts(run: Run) -> list[Stillness]:
    """The faults come first."""
    found, written = table(run), transcript(run)
    parts = sorted(_of_each(found, written), key=lambda part: not part.is_fault)
    return parts if parts and parts[0].is_fault else [*_unread(found, written), *parts]


def _of_each(found: Table, written: Transcript) -> Iterator[Stillness]:
    for column, (name, grader) in enumerate(zip(found.names, written.graders, strict=True)):
        value, count = found.constant(column), int(found.asked[:, column].sum())
        yield from _never_checking(column, found, written)
        if value is None:
            yield from _of_the_batch_alone(column, found, written)
            yield from _ignoring_the_answer(
                column, name, grader, np.nanmax(found.values[:, column]), written.is_made_up
            )
            yield from _unearnable(column, name, written)
            yield from _of_the_prompt_alone(column, found, grader)
            yield from _weightless(column, found, written.graders)
        elif not math.isnan(value):
            yield _constant(column, name, grader, value, count, written.is_made_up)


def _unread(found: Table, written: Transcript) -> Iterator[Stillness]:
    """No function takes the gold answers. One may work them out from the prompt, and would then rank by them."""
    key = written.key
    if not key or key.is_read or written.is_made_up or not found.is_sum or any(g.untried for g in written.graders):
        return
    is_given = np.array([given is not None for given in key.given])
    is_right = is_given & [key.golds.get(n) == given for n, given in zip(found.group.tolist(), key.given, strict=True)]
    mixed = sorted({*found.in_groups(is_right)} & {*found.in_groups(is_given & ~is_right)})
    values = np.nan_to_num(np.column_stack([found.values, found.total]))
    leads = [
        values[(found.group == n) & is_right].max(0) - values[(found.group == n) & is_given & ~is_right].max(0)
        for n in mixed
    ]
    if len({key.golds[n] for n in mixed}) < _FEWEST_GOLDS or (np.array(leads) > SAME).mean(0).max() > 1 / 2:
        return
    words = (
        f"{is_right.sum()} of {len(is_right)} completions give their prompt's `{key.column}` as their answer. No "
        f"function reads that column, and in {len(mixed)} groups with right and wrong answers, none favours the right."
    )
    where = [place for grader in written.graders for place in places(grader, f"does not read `{key.column}`")]
    yield Stillness(0, "no reward checks the answer", words, True, where, groups=mixed, settings="reward_funcs")


def _unearnable(column: int, name: str, written: Transcript) -> Iterator[Stillness]:
    """It works on some prompts. On others, no function pays for their gold answer in any form that was tried."""
    grader, paid = written.graders[column], {r.group for each in written.graders for r in each.replies if r.pays}
    refused = {
        r.group: r for r in grader.replies[::-1] if r.kind == "lent" and r.group not in paid and not math.isnan(r.value)
    }
    is_only_marker = sum(map(marks_answers, written.graders)) == 1 and not any(g.untried for g in written.graders)
    if len(refused) > 1 and is_only_marker:
        first = refused[min(refused)]
        gold = ", ".join(f"{key} = {value}" for key, value in written.samples.groups[first.group].gold.items())
        words = (
            f"On {len(refused)} prompts, a form that it pays for elsewhere earns no more with their gold answer than "
            f"with a wrong one: {quoted(first)} gets {amount(first.value)}, with {gold}."
        )
        where = places(grader, "never pays on these")
        yield Stillness(column, f"{name} cannot be earned on some prompts", words, True, where, groups=sorted(refused))


def _never_checking(column: int, found: Table, written: Transcript) -> Iterator[Stillness]:
    """Only for a chat model: a toy's reward may well be handed a prompt that it has no use for."""
    grader, best = written.graders[column], np.nan_to_num(found.values[:, column]).max()
    paid = [r for r in grader.replies if r.kind == "mended" and (r.control or 0) >= best - SAME and best > 0]
    is_judged = any(other.untried or any(r.pays for r in other.replies) for other in written.graders)
    is_chat = written.marks is not None and written.marks.template is not None
    if grader.unused_gold and paid and is_chat and not is_judged and not grader.sights:  # a sight would say more
        words = (
            f"It gives {amount(paid[0].value)} to {quoted(paid[0])}, with the gold answer or a wrong one, and the same "
            f"with another prompt's `{grader.unused_gold}`. No other function tells them apart."
        )
        where = places(grader, "never uses it")
        yield Stillness(column, f"{found.names[column]} does not check the answer", words, True, where)


def _of_the_batch_alone(column: int, found: Table, written: Transcript) -> Iterator[Stillness]:
    steps = np.array([group.step for group in written.samples.groups])[found.group]
    batches = [found.values[steps == step, column] for step in np.unique(steps)]
    is_one_each = all(len(own) >= 2 * FEWEST and np.ptp(own) <= SAME for own in batches)
    grader = written.graders[column]
    # One that grades ours one by one may be maxed out, under a weight that changes with the step.
    is_blind = grader.is_function and len({reply.value for reply in grader.replies if reply.kind != "marked"}) < 2
    if is_one_each and is_blind and len(found.in_groups(steps == steps[0])) > 1:
        words = f"In {len(batches)} steps, they all got {', '.join(amount(own[0]) for own in batches[:4])}, in turn."
        where = places(grader, "one value for the batch")
        yield Stillness(column, f"{found.names[column]} gives a whole batch the same value", words, True, where)


def _of_the_prompt_alone(column: int, found: Table, grader: Grader) -> Iterator[Stillness]:
    """It differs from prompt to prompt, and on each it gives any completion the same."""
    values = found.values[:, column]
    by_group = {number: values[found.group == number] for number in found.in_groups(~np.isnan(values))}
    tried = [reply for reply in grader.replies if reply.group in by_group and reply.kind != "marked"]
    if (
        len({reply.value for reply in tried if reply.kind == "empty"}) > 1
        and all(np.ptp(own) <= SAME for own in by_group.values())
        and all(abs(reply.value - by_group[reply.group][0]) <= SAME for reply in tried)
        and found.weights[column] != 0
    ):
        words = (
            f"It differs between prompts, but not within any of {len(by_group)} groups. It gives the same to "
            f"{len(tried)} completions of ours, an empty one among them."
        )
        where = places(grader, "the same within each group")
        yield Stillness(column, f"{found.names[column]} does not depend on the completion", words, True, where)


def _weightless(column: int, found: Table, graders: list[Grader]) -> Iterator[Stillness]:
    """Beside a random reward, it is a control run's measure."""
    others = [grader for grader, weight in zip(graders, found.weights, strict=True) if weight != 0]
    if (
        found.weights[column] == 0
        and marks_answers(graders[column])
        and not any(marks_answers(g) or g.untried for g in others)
    ):
        words = "No other function tells a right answer from a wrong one. Are the weights in the functions' order?"
        yield Stillness(
            column,
            f"{found.names[column]} has a weight of 0",
            words,
            True,
            places(graders[column], "counts for nothing"),
        )


def _constant(column: int, name: str, grader: Grader, value: float, count: int, is_made_up: bool) -> Stillness:
    inside, sight = why_unpaid(grader)
    seen = f"All {count} completions got {amount(value)}."
    tried = [reply for reply in grader.replies if reply.kind != "repeated"]
    higher = sorted((reply for reply in tried if reply.value > value + SAME), key=lambda reply: -reply.value)
    lower = [reply for reply in tried if not reply.value >= value - SAME]

    def fine(message: str, words: str) -> Stillness:
        return Stillness(column, f"{name} {message}", f"{seen} {words}", False, places(grader, "the same for all"))

    def dead(words: str, needs_form: bool = False) -> Stillness:
        where = places(grader, f"always gives {amount(value)}", sight)
        return Stillness(column, f"{name} gives every completion the same value", seen + words, True, where, needs_form)

    if mended := [reply for reply in higher if reply.kind == "mended"]:
        words = f"With the gold answer put in, {quoted(mended[0])} gets {amount(mended[0].value)}: the function works."
        return fine("was never earned, as the task is hard", words)
    if lower and not higher and value >= 0 and not (sight and sight.kind in _BROKEN and value <= 0):
        return fine("is maxed out", f"It gives less to worse ones: {amount(lower[0].value)} to {quoted(lower[0])}.")
    if sight and sight.kind in _BROKEN:
        return dead(inside)
    if higher:
        words = f" It gives {amount(higher[0].value)} to {quoted(higher[0])}, but no completion has that form."
        return dead(inside + words, needs_form=True)
    if grader.only_penalises and not value:
        return fine("is a penalty that nothing incurred", "")
    if grader.untried and (value > 0 or not grader.is_function):
        return fine("is the same for all", f"It may be maxed out, hard to earn or broken: {grader.untried}.")
    if is_made_up and (sight is None or sight.kind == "no match" or sight.kind == "nothing compared"):
        return fine("pays for none of our forms", "Give it your model's own, with --completions or --model.")
    if sight and sight.kind == "unequal" and all(reply.control is None for reply in tried):
        return fine("was never earned", f"The task may be hard.{inside}")
    return dead(inside or f" So did {len(grader.replies)} of ours, in other forms." * bool(grader.replies))


def _ignoring_the_answer(column: int, name: str, grader: Grader, best: float, is_made_up: bool) -> Iterator[Stillness]:
    """It varies, by a format or a length, and the term that is for a right answer is dead."""
    mended = [reply for reply in grader.replies if reply.kind == "mended"]
    paid = [reply for reply in grader.replies if reply.kind == "dressed" and reply.pays and reply.value > best + SAME]
    inside, sight = why_unpaid(grader)
    is_blind = bool(mended) and not any(reply.pays for reply in mended)
    if is_blind and (
        paid or (sight and sight.kind in (*_BROKEN, "swallowed", *["nothing compared"] * (not is_made_up)))
    ):
        words = f"In {len(mended)} real completions, the gold answer earns no more than a wrong one.{inside}"
        words += f" It pays for {quoted(paid[0])}, but no completion has that form." if paid else ""
        where = places(grader, "pays nothing for a right answer", sight)
        yield Stillness(
            column, f"{name} pays no more for a right answer than for a wrong one", words, True, where, bool(paid)
        )
