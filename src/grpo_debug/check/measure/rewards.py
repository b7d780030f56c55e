"""Follows rewards back from the advantages: to the Python that graded the samples, or through tensors to the draws."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import torch

from grpo_debug.check.capture import kinds
from grpo_debug.check.capture.distributions import ENTRIES_KEPT
from grpo_debug.check.capture.grades import Clue, Grade, GradeBook, Line
from grpo_debug.check.capture.tape import Value, ancestors
from grpo_debug.check.measure.advantages import FROM_LISTS, Advantage, operands
from grpo_debug.check.measure.notes import Notes, plain
from grpo_debug.check.measure.replay import FailedError, Replay, as_array, at_start, like
from grpo_debug.check.measure.slots import spread_over
from grpo_debug.check.model import Location
from grpo_debug.check.recording.numbers import Rewards
from grpo_debug.check.recording.schema import SAME_NUMBER, Array, Dependence, Grading, Place, Slot, UnknownError

_MOST_TERMS, _MOST_COLUMNS = 8, 4
_ROUNDS = 12  # of redrawing half of the samples: each pair is then apart in some round, but once in 4,096
_MANY = 256  # samples: a wrong order then parts many pairs in every round
_MOST_DECODINGS = 3  # from ids to text, to stripped text, to an extracted answer


def _enters(value: Value) -> bool:
    """It came from Python into a tensor or an array."""
    return value.name in FROM_LISTS and all(not parent.shape for parent in value.inputs)


def _is_scored(value: Value) -> bool:
    return value.pick is not None or value.wide


def behind(advantages: list[Advantage]) -> list[Value]:
    """The tensors and arrays that the rewards were made from, back to the single numbers that went into them."""

    def is_start(value: Value) -> bool:
        is_table = value.floating and (value.shape or value.name in kinds.COPIES)
        return at_start(value) or _is_scored(value) or not is_table

    return ancestors([advantage.rewards for advantage in advantages], is_start)


def _columns(table: Value, samples: int) -> list[Array]:
    """A table with several numbers for each sample has a column, or a row, for each reward function."""
    count = table.size // samples
    if len(table.shape) != 2 or table.size % samples or count not in table.shape or not 1 < count <= _MOST_TERMS:
        return [np.ones(table.shape)]
    return [np.broadcast_to(one if table.shape[1] == count else one[:, None], table.shape) for one in np.eye(count)]


def _unshifted(rewards: Value) -> Value:
    """Before one of each group's own was taken off them all, as is done to make ties exact."""
    value = rewards
    while value.name in kinds.COPIES | {"where", "masked_fill", "nan_to_num"} and (
        parents := [parent for parent in value.inputs if parent.floating and parent.shape == value.shape]
    ):
        value = parents[0]
    pair = operands(value) if value.name == "sub" else None
    is_shift = (
        pair
        and pair[0].shape == value.shape
        and pair[1].size < value.size
        and pair[0] in ancestors([pair[1]], at_start)
    )
    return pair[0] if pair and is_shift else rewards


def note_shifts(advantages: list[Advantage], slots: list[Slot]) -> None:
    whole = {advantage: _unshifted(advantage.rewards) for advantage in advantages}
    if all(own is not advantage.rewards and not advantage.earlier for advantage, own in whole.items()):
        given = np.concatenate([spread_over(advantage, own.data) for advantage, own in whole.items()])
        for slot, reward in zip(slots, given.tolist(), strict=True):
            slot.unshifted = reward


def note_terms(advantages: list[Advantage], slots: list[Slot]) -> Value | None:
    """Splits rewards that are weighted sums. Returns the write of a reward that never arrives, if there is one."""
    whole = [_unshifted(advantage.rewards) for advantage in advantages]
    values = ancestors(whole, lambda v: _enters(v) or not v.shape or _is_scored(v))
    is_plain = all(value.name in kinds.COPIES or not value.shape or not value.floating for value in values)
    if is_plain and whole == [advantage.rewards for advantage in advantages]:
        return None
    # A smaller table holds the terms' weights.
    least = min(advantage.rewards.size for advantage in advantages)
    tables = [value for value in values if _enters(value) and value.floating and value.shape and value.size >= least]
    terms: dict[object, dict[Value, Array]] = defaultdict(dict)  # with the entries of each value that belong to it
    for table in tables:
        for number, entries in enumerate(_columns(table, len(slots))):
            terms[table.time if len(tables) <= _MOST_TERMS else table.site, number][table] = entries
    writes = [value for value in values if value.name == "setitem" and value.op and value.floating]
    written = {v: part for v in writes if v.op and isinstance(part := v.op.args[-1], Value) and part.graded}
    written = {write: part for write, part in written.items() if not np.isnan(as_array(part.data)).any()}
    terms["written"] = dict.fromkeys(written.values(), np.ones(()))
    replay = Replay(whole, lambda value: _enters(value) or bool(value.graded))
    silent = {value: like(value, 0.0) for term in terms.values() for value in term}

    def read(overrides: Mapping[Value, object]) -> Array:
        trial = replay.run({**silent, **overrides})
        return np.concatenate([spread_over(a, trial[own]) for a, own in zip(advantages, whole, strict=True)])

    erased = None
    for name, term in list(terms.items())[: _MOST_TERMS + 1] if silent else ():
        rest = read({})
        weight = read({value: like(value, own) for value, own in term.items()}) - rest
        given = (read({value: like(value, own * as_array(value.data)) for value, own in term.items()}) - rest) / weight
        for position in np.flatnonzero(np.isfinite(given)):
            slots[position].terms[str(list(terms).index(name))] = float(given[position])
        if name == "written" and term and not len(slots) % len(term) and 0 < np.count_nonzero(weight) < len(slots):
            erased = next(iter(written))
    return erased


def note_missing(advantages: list[Advantage], slots: list[Slot]) -> Value | None:
    """Finds the rewards in which a NaN was taken for a number. Returns the operation that did so."""
    fillers = [
        v for v in behind(advantages) if v.name in ("nansum", "nanmean", "nan_to_num") and v.inputs[0].data is not None
    ]
    holed = {filler.inputs[0]: filler for filler in fillers if np.isnan(as_array(filler.inputs[0].data)).any()}
    if not holed:
        return None
    replay = Replay([a.rewards for a in advantages], lambda value: at_start(value) or value in holed or _enters(value))

    def read(filling: float) -> Array:
        trial = replay.run({table: like(table, np.nan_to_num(as_array(table.data), nan=filling)) for table in holed})
        return np.concatenate([spread_over(advantage, trial[advantage.rewards]) for advantage in advantages])

    for slot, weight in zip(slots, np.nan_to_num(read(1.0) - read(0.0)).tolist(), strict=True):
        slot.filled_in = weight
    return next(iter(holed.values()))


def _is_order(value: Value) -> bool:
    return value.name in ("argsort", "nonzero", "flatnonzero") or (value.name in ("sort", "topk") and value.index == 1)


def _selectors(values: list[Value]) -> Iterator[Value]:
    """The masks that pick out entries, and so decide a shape."""
    for value in values:
        if value.name in ("getitem", "setitem", "masked_select", "index_put"):
            yield from (p for p in value.inputs[1:] if str(getattr(p.data, "dtype", "")) == "torch.bool")


def note_dependence(advantages: list[Advantage], slots: list[Slot], slot: Array, draw: Array) -> None:
    """Redraws some samples' tokens, and sees whose rewards change. The arrays have an entry for each token."""
    replay = Replay([a.rewards for a in advantages], lambda value: at_start(value) or not value.last_draw)
    drawn = [
        (v, v.draw.first, v.draw.rows) for v in replay.values if v.draw and v.draw.first is not None and v.draw.rows
    ]
    known = np.unique(slot)
    if not drawn or len(known) < 2:
        return
    generator, end = np.random.default_rng(0), max(first + value.size for value, first, _ in drawn) + 1
    # Rows that are sorted by their lengths, or filtered, must stay where they were.
    orders = {v: like(v, as_array(v.data)) for v in replay.values if _is_order(v) and v.data is not None}
    orders |= {mask: torch.as_tensor(mask.data).cpu() for mask in _selectors(replay.values)}

    def changed(redrawn: Collection[int]) -> Array:
        try:
            return changed_by(redrawn, 0)
        except FailedError:  # only some sequences are valid, so borrow other samples'
            return changed_by(redrawn, int(generator.integers(1, len(known))))

    def changed_by(redrawn: Collection[int], shift: int) -> Array:
        overrides, is_redrawn = dict(orders), np.zeros(end, dtype=bool)
        is_redrawn[draw[np.isin(slot, list(redrawn))].clip(max=end - 1)] = True
        for value, first, rows in drawn:
            chosen = torch.from_numpy(is_redrawn[first : first + value.size]).view(value.shape)
            tokens = torch.as_tensor(value.data).cpu()
            random = torch.from_numpy(generator.integers(min(rows.vocabulary, ENTRIES_KEPT), size=value.shape))
            overrides[value] = torch.where(chosen, tokens.roll(shift) if shift else random, tokens)
        trial = replay.run(overrides)
        rewards = np.concatenate([spread_over(advantage, trial[advantage.rewards]) for advantage in advantages])
        return np.asarray(np.abs(rewards - recorded) > SAME_NUMBER * (1 + np.abs(recorded)))

    recorded = np.concatenate([spread_over(advantage, advantage.rewards.data) for advantage in advantages])
    own = foreign = 0
    for _ in range(_ROUNDS if len(known) < _MANY else _ROUNDS // 3):
        half = generator.permutation(known)[: len(known) // 2]
        moved = changed(half.tolist())
        own, foreign = own + moved[half].sum(), foreign + moved.sum() - moved[half].sum()
    verdict: Dependence | None = "own" if own else None
    if foreign:  # it may compare a group's members, and then still follows its own tokens first
        alone = [(one, changed([one])) for one in generator.choice(known, 4 * _ROUNDS).tolist()]
        pools = np.array([id(each.pool) for each in slots])
        # One that the others are measured against stays, while all of them change.
        follows = [
            moved[one] or 1 < moved.sum() == moved[pools == pools[one]].sum() == (pools == pools[one]).sum() - 1
            for one, moved in alone
            if moved.any()
        ]
        is_sorted = any(value.name == "sort" and value.floating for value in replay.values)
        verdict = None if len(follows) < 4 else "group" if np.mean(follows) > 0.9 else "others"
        verdict = verdict if verdict != "others" or is_sorted or np.mean(follows) < 0.5 else None
    for position in known.tolist():
        slots[position].moved_by = slots[position].moved_by or verdict


def graded_by_row(advantages: list[Advantage], notes: Notes) -> Iterator[Grading]:
    """For rewards that tensors compute from tables of ids: those rows, if shuffling them shuffles the rewards alike."""
    tried: dict[Value, bool] = {}  # groups may share the column that they are taken from
    for advantage in advantages:
        columns = [v for v in reversed(behind([advantage])) if len(v.shape) == 1 and v.size > 1 and v.floating]
        for rewards in [column for column in columns if column.size >= advantage.rewards.size][:_MOST_COLUMNS]:
            if rewards not in tried:
                grading = grading_of(rewards, notes)
                tried[rewards] = grading is not None
                yield from filter(None, [grading])
            if tried[rewards]:
                break


def grading_of(rewards: Value, notes: Notes) -> Grading | None:
    if not (tables := _rows_behind(rewards)):
        return None
    clues = [{str(n): [table[row]] for n, table in enumerate(tables)} for row in range(rewards.size)]
    place, values = notes.place(rewards) or Place([]), as_array(rewards.data).tolist()
    return Grading(place, values, [rewards.time] * rewards.size, clues)


def joined(parts: list[Grading]) -> list[Grading]:
    """As one, since each holds only one rollout."""
    whole = [Grading(part.place) for part in parts[:1]]
    for part in parts:
        whole[0].values += part.values
        whole[0].times += part.times
        whole[0].clues += part.clues
    return whole


def _rows_behind(rewards: Value) -> list[Array]:
    def has_rows(value: Value) -> bool:
        return value.shape[:1] == rewards.shape

    def is_first(value: Value) -> bool:
        return at_start(value) or _is_scored(value) or not any(map(has_rows, value.inputs))

    replay = Replay([rewards], is_first)
    firsts = [value for value in replay.values if has_rows(value) and is_first(value)]
    if any(value.floating and (_enters(value) or value.name == "stack") for value in firsts):
        return []  # a grade from Python is among them, and may be another row's
    order = np.random.default_rng(0).permutation(rewards.size)
    try:
        shuffled = replay.run({value: like(value, as_array(value.data)[order]) for value in firsts})[rewards]
    except UnknownError:
        return []
    tables = [
        v for v in replay.values if has_rows(v) and "int" in str(getattr(v.data, "dtype", "")) and len(v.shape) < 3
    ]
    tables.sort(key=lambda value: (-value.size, -value.time))
    follows = np.allclose(as_array(shuffled), as_array(rewards.data)[order], atol=SAME_NUMBER)
    return [plain(table.data).reshape(rewards.size, -1) for table in tables[:_MOST_COLUMNS]] if follows else []


def gradings(book: GradeBook, slots: Collection[Slot] | None, feeding: Collection[Line]) -> list[Grading]:
    """The lines whose numbers turn up among the rewards. With no slots to tell by, all that had ids in hand."""
    used, found = Rewards(slots or ()), []
    for line, kept in list(book.lines.items()):
        grades = list(kept)
        values = np.array([grade.value for grade in grades])
        if line[0] and (_had_ids(grades[-1], book) if slots is None else used.come_from(values)):
            clues = [{name: _as_ids(clue, book) for name, clue in grade.clues.items()} for grade in grades]
            times = [grade.time for grade in grades]
            found.append(Grading(Place([Location(*line[:2])]), values.tolist(), times, clues, line in feeding))
    return found


def _had_ids(grade: Grade, book: GradeBook) -> bool:
    return any(len(ids) > 1 for clue in grade.clues.values() for ids in _as_ids(clue, book))


def _as_ids(clue: Clue, book: GradeBook) -> list[Array]:
    clues = {clue}
    for _ in range(_MOST_DECODINGS):
        clues |= {source for text in clues if isinstance(text, str) for source in book.texts.get(text, ())}
    return [np.array(ids, dtype=np.int64) for ids in clues if isinstance(ids, tuple) and all(map(_is_id, ids[:1]))]


def _is_id(number: int) -> bool:
    return abs(number) < 1 << 62
