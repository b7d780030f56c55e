"""The text that the scorer was given, row by row, with each scored token in its place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from grpo_debug.check.facts.draws import extends
from grpo_debug.check.facts.inputs import Inputs, layouts
from grpo_debug.check.recording.schema import NONE, Array, Score

MOSTLY = 0.8  # of a score's trained tokens fit a layout: the rest may be padding that is trained by mistake

Part = tuple[Score, Array]  # with the numbers of its tokens in the update


@dataclass(eq=False)
class Row:
    text: Array
    token: Array  # the scored token at each place


def rows(parts: list[Part], wanted: Array) -> list[Row]:
    found: list[Row] = []
    by_pass: dict[tuple[object, int], Row] = {}
    for steps in _runs(parts):
        if len(steps) > 1:
            found += _stitched(steps)
            continue
        for number, row in _of_one_score(*steps[0], wanted[steps[0][1]]):
            # A loop may pick one token at a time from one output.
            known, own = by_pass.get((steps[0][0].source, number)), row.token != NONE
            if known and len(known.token) == len(own) and (known.token[own] == NONE).all():
                known.token[own], known.text[own] = row.token[own], row.text[own]
            else:
                found.append(row)
                by_pass[steps[0][0].source, number] = row
    return found


def _step_inputs(score: Score) -> Array | None:
    """The ids behind each token, if the score has one token for each row of them."""
    inputs = next(iter(layouts(score)), None)
    if inputs is None or not inputs.are_ids or not np.array_equal(inputs.row, np.arange(len(inputs.table))):
        return None
    if len(score.ids) > 1 and np.array_equal(inputs.table[1:].ravel(), score.ids[:-1]):
        return None  # the rows are the positions of one sequence
    return inputs.table if (inputs.place == inputs.outputs - 1).all() else None


def _runs(parts: list[Part]) -> Iterator[list[Part]]:
    """Scores that follow each other as the steps of a decoding loop do."""
    run: list[Part] = []
    before = None
    for score, span in parts:
        fed = _step_inputs(score)
        is_next = fed is not None and before is not None and len(fed) == len(before)
        if fed is not None and before is not None and is_next:
            # A module that loops inside its `forward` shows only its first input.
            is_same_call = len(fed) > 1 and np.array_equal(fed, before) and score.source is not run[-1][0].source
            is_next = is_same_call or extends(fed, before, run[-1][0].ids)
        if run and not is_next:
            yield run
            run = []
        run, before = [*run, (score, span)], fed
    yield from filter(None, [run])


def _stitched(steps: list[Part]) -> list[Row]:
    prompts = _step_inputs(steps[0][0])
    assert prompts is not None
    text = np.column_stack([prompts, *(score.ids for score, _ in steps)])
    token = np.column_stack([np.full(prompts.shape, NONE), *(span for _, span in steps)])
    return list(map(Row, text, token))


def _of_one_score(score: Score, span: Array, wanted: Array) -> Iterator[tuple[int, Row]]:
    options = [
        (*found, inputs) for inputs in layouts(score) if inputs.are_ids for found in _places(inputs, score.ids, wanted)
    ]
    if not options:
        return
    _, place, inputs = max(options, key=lambda option: option[0])
    shown, inside = _padded(inputs), (place >= 0) & (place <= inputs.width)
    token = np.full(shown.shape, NONE)
    token[inputs.row[inside], place[inside]] = span[inside]
    written = inside & (wanted | (place == inputs.width))
    shown[inputs.row[written], place[written]] = score.ids[written]
    yield from ((number, Row(shown[number], token[number])) for number in np.unique(inputs.row[inside]).tolist())


def _padded(inputs: Inputs) -> Array:
    """The last token need not be fed."""
    return np.pad(inputs.table, ((0, 0), (0, 1)), constant_values=NONE)


def _places(inputs: Inputs, ids: Array, wanted: Array) -> Iterator[tuple[int, Array]]:
    """How many of the scored ids the input has, and where. A faulty script has them a place early or late."""
    shown, natural = _padded(inputs), inputs.width - inputs.outputs + 1
    is_last = np.append(np.diff(inputs.row) != 0, True) | np.append(~wanted[1:], True)
    for offset in dict.fromkeys((natural, natural - 1, natural + 1, 1, 0)):
        place = inputs.place + offset
        inside = (place >= 0) & (place <= inputs.width)
        fits = inside & (shown[inputs.row, place.clip(0, inputs.width)] == ids)
        if np.mean((fits | (inside & is_last))[wanted if wanted.any() else inside]) >= MOSTLY:
            yield int((fits | (inside & wanted & (place == inputs.width) & (inputs.outputs > 1))).sum()), place
