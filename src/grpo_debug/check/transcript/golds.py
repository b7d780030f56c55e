"""Finds the gold answer, and the question, among what a reward function is given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from grpo_debug.check.capture.returns import text_of
from grpo_debug.check.recording.transcript import Key
from grpo_debug.check.transcript.functions import RewardFunction, Row
from grpo_debug.check.transcript.replies import answer_in, final_answer
from grpo_debug.check.transcript.wording import squeezed
from grpo_debug.samples.model import Group, Samples

_SHORTEST_QUESTION = 8  # characters

Column = tuple[bool, str, dict[int, Any]]  # whether it is read, its name, and its value by group


def cells(own: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, item in own.items():
        if type(item) is dict and prefix.count(".") < 2:
            yield from cells(item, f"{prefix}{name}.")
        elif item is None or type(item) in (str, int, float, bool, list):
            yield f"{prefix}{name}", item


def by_group(function: RewardFunction, groups: list[Group]) -> dict[str, dict[int, list[Any]]]:
    """Each plain argument but the completion and its ids, with its values in each group."""
    found: dict[str, dict[int, list[Any]]] = {}
    for number, group in enumerate(groups):
        for sample in filter(function.rows.__contains__, group.samples):
            for name, item in cells(function.rows[sample].own):
                if item != sample.ids:
                    found.setdefault(name, {}).setdefault(number, []).append(item)
    found.pop(function.column, None)
    return found


def _is_question(values: dict[int, Any], samples: Samples) -> bool:
    """An answer may be in its prompt by chance, but is not most of it."""

    def is_asked(text: str, group: Group) -> bool:
        prompt = squeezed(group.prompt or "".join(samples.pieces.get(token, "") for token in group.prompt_ids))
        return bool(text) and len(text) >= min(_SHORTEST_QUESTION, len(prompt) / 2) and text in prompt

    return all(type(value) is list and text_of(value) is not None for value in values.values()) or all(
        is_asked(squeezed(text_of(value) or ""), samples.groups[number]) for number, value in values.items()
    )


def find(function: RewardFunction, samples: Samples) -> tuple[dict[str, dict[int, Any]], dict[int, str]]:
    """The columns that go with the prompt, the likeliest gold first; and each group's question."""
    groups = samples.groups
    commonest = {
        name: {number: max(own, key=own.count) for number, own in values.items()}
        for name, values in by_group(function, groups).items()
        if sum(2 * max(map(own.count, own)) > len(own) for own in values.values()) > len(values) / 2
    }
    asking = [name for name, values in commonest.items() if _is_question(values, samples)]
    questions = {number: text_of(value) or "" for name in asking[:1] for number, value in commonest[name].items()}

    written = " ".join(sample.text or "" for group in groups for sample in group.samples)

    def rank(name: str) -> tuple[bool, bool, bool, int, int]:
        """An answer turns up in some completion, as the name of a data source does not."""
        distinct = set(map(answer_in, commonest[name].values()))
        is_read, turn_up = function.reads(name.partition(".")[0]), sum(answer in written for answer in distinct)
        return len(distinct) < 2, not is_read, "." in name, -turn_up, -len(distinct)

    return {
        name: commonest[name] for name in sorted(commonest.keys() - {*asking}, key=lambda n: (rank(n), n))
    }, questions


def columns_of(functions: list[RewardFunction], samples: Samples) -> list[Column]:
    """Those that a function reads come before those that none does."""
    found = [
        (f.reads(name.partition(".")[0]), name, own) for f in functions for name, own in find(f, samples)[0].items()
    ]
    return sorted(found, key=lambda column: not column[0])


def key(column: Column, samples: Samples) -> Key:
    is_read, name, values = column
    given = [None if sample.ending == "limit" else final_answer(sample.text or "") for sample in samples.all]
    return Key(name, is_read, {n: answer_in(gold) for n, gold in values.items() if gold not in (None, "")}, given)


def out_of_step(function: RewardFunction, groups: list[Group]) -> Iterator[tuple[str, list[int]]]:
    """The arguments that have a value for each group, and deal them out across the groups; and those groups."""
    sizes = {len(group.samples) for group in groups}
    # Equal samples of one prompt cannot be told apart, so two groups of it may seem to have traded them.
    asked = Counter((group.step, *group.prompt_ids) for group in groups)
    alone = {number for number, group in enumerate(groups) if asked[group.step, *group.prompt_ids] == 1}
    for name, values in by_group(function, groups).items() if function.is_in_order and min(sizes) > 2 else ():
        mixed = [number for number, own in values.items() if number in alone and own.count(own[0]) < len(own)]
        counts = Counter((groups[number].step, repr(item)) for number, own in values.items() for item in own)
        if (
            len(mixed) > len(values) / 2
            and "." not in name
            and all(count % min(sizes) == 0 for count in counts.values())
        ):
            yield name, mixed


def shifted(rows: list[Row], column: str, by: int = 1) -> list[Row]:
    return [
        Row({**row.own, column: other.own[column]}, row.shared, row.value)
        for row, other in zip(rows, rows[by:] + rows[:by], strict=True)
    ]
