"""Matches each scored token with the draw that produced it.

Lineage is exact, and is tried first. Ids that passed through Python lists or text have none,
and are matched by what the network was given, or else by aligning runs of tokens and values.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from grpo_debug.check.analysis import structure
from grpo_debug.check.analysis.replay import Replay, UnknownError, as_array, at_start
from grpo_debug.check.analysis.sequences import Sequences, input_rows
from grpo_debug.check.capture.tape import Array, Value

_TAG = 1 << 23  # above any token id, and still exact in float32
_SAME_VALUE = 3.0  # what an equal log-prob counts for, beside 1 for an equal token
_LONG_RUN = 12
_CONTENDERS = 32
_MOST_PAIRS = 30_000_000


@dataclass(eq=False)
class Matches:
    """One entry for each scored token."""

    draw: Array  # -1: never drawn
    sure: Array  # no draw from another prompt would fit as well
    exact: Array  # followed by lineage


def match(scores: list[Value], wanted: Array, old_logp: Array, sequences: Sequences, tolerance: float) -> Matches:
    """`wanted` marks the tokens that are trained; `old_logp` is the script's own record of their draw, or NaN."""
    count = len(wanted)
    matches = Matches(np.full(count, -1), np.zeros(count, dtype=bool), np.zeros(count, dtype=bool))
    offsets = np.concatenate([[0], np.cumsum([score.size for score in scores])])
    spans = [np.arange(start, stop) for start, stop in zip(offsets, offsets[1:], strict=False)]
    tokens = np.concatenate([structure.tokens_of(score).numpy() for score in scores])
    logp = np.concatenate([as_array(score.pick.logp).ravel() for score in scores if score.pick])
    aligner = _Aligner(sequences, matches, tokens, np.stack([logp, old_logp]), wanted, tolerance)
    traced = _trace(scores, sequences)
    loose: list[int] = []  # scores of a single token, to be aligned together
    for score, span in zip(scores, spans, strict=True):
        if score in traced:
            matches.draw[span], matches.sure[span], matches.exact[span] = traced[score], True, True
        elif aligner.by_input(score, span):
            continue
        elif score.size == 1 and not sequences.autoregressive or not score.shape:
            loose += span.tolist()
        else:
            rows = _as_rows(score, span)
            inputs = score.source.inputs if score.source else None
            texts = (
                input_rows(inputs.cpu().numpy(), len(rows))
                if inputs is not None and not inputs.is_floating_point()
                else None
            )
            for number, row in enumerate(rows):
                aligner.by_runs(row, None if texts is None else texts[number].astype(np.int64))
    if loose:
        aligner.by_runs(np.array(loose), None)
    return matches


def _as_rows(score: Value, span: Array) -> Array:
    """One row for each sequence, even if the scores were flattened for a cross-entropy."""
    shape = score.shape[:-1] if len(score.shape) > 1 and score.shape[-1] == 1 and len(score.shape) > 2 else score.shape
    inputs = score.source.inputs if score.source else None
    if inputs is not None and not inputs.is_floating_point() and inputs.ndim == 2 and len(span) % len(inputs) == 0:
        if len(shape) == 1 or shape[0] == len(inputs):
            return span.reshape(len(inputs), -1)
    return span.reshape(-1, shape[-1] if shape[-1] > 1 else len(span))


def _trace(scores: list[Value], sequences: Sequences) -> dict[Value, Array]:
    """Replay the ids' path with a serial number in place of each draw, and the masks held as they were."""
    indices = {
        score: score.pick.index for score in scores if score.pick and score.pick.index and score.pick.index.last_draw
    }
    replay = Replay(indices.values(), lambda v: at_start(v) or _is_mask(v), precise=False)
    offsets = {call: int(offset) for call, offset in zip(sequences.calls, sequences.offsets, strict=False)}
    overrides = {}
    for value in replay.values:
        if value.draw in offsets and value.draw is not None:
            overrides[value] = torch.arange(value.size).view(value.shape) + offsets[value.draw] + _TAG
        elif _is_mask(value) and value.data is not None:
            overrides[value] = value.data.cpu() if isinstance(value.data, torch.Tensor) else value.data
        elif ranks := _looked_up_ranks(value, overrides):
            overrides[value] = overrides[ranks].reshape(value.shape)
    try:
        trial = replay.run(overrides)
    except UnknownError:
        return {}
    traced = {}
    for score, index in indices.items():
        tags, ids = (np.rint(as_array(data)).astype(np.int64) for data in (trial[index], index.data))
        if tags.size != score.size:
            continue
        draws = np.where((tags >= _TAG) & (tags < _TAG + len(sequences)), tags - _TAG, -1).ravel()
        # Arithmetic on ids, such as an offset, would move a serial number onto another draw.
        if (draws >= 0).any() and np.mean(sequences.token[draws[draws >= 0]] == ids.ravel()[draws >= 0]) > 0.9:
            traced[score] = draws
    return traced


def _is_mask(value: Value) -> bool:
    return str(getattr(value.data, "dtype", "")).endswith("bool") or (value.wide and value.draw is None)


def _looked_up_ranks(value: Value, overrides: dict[Value, object]) -> Value | None:
    """`sorted_ids.gather(-1, rank)`: the draw that turns into a token here."""
    if value.name not in ("gather", "take_along_dim", "getitem") or len(value.inputs) < 2:
        return None
    table, index = value.inputs[0], value.inputs[-1]
    while index not in overrides and len(index.inputs) == 1:
        index = index.inputs[0]
    while table.name not in ("sort", "topk", "argsort") and len(table.inputs) == 1 and table.draw is None:
        table = table.inputs[0]
    ranked = table.name in ("sort", "topk", "argsort") and index.draw is not None and index in overrides
    return index if ranked and index.size == value.size else None


class _Aligner:
    def __init__(
        self, sequences: Sequences, matches: Matches, tokens: Array, values: Array, wanted: Array, tolerance: float
    ) -> None:
        self._sequences, self._matches = sequences, matches
        self._tokens, self._values, self._wanted, self._tolerance = tokens, values, wanted, tolerance
        self._used = np.zeros(len(sequences), dtype=bool)
        self._states: dict[tuple[bytes, int], list[int]] | None = None
        self._last = -1

    def _take(self, entries: Array | int, draws: Array | int, sure: Array | bool) -> None:
        self._matches.draw[entries], self._matches.sure[entries], self._used[draws] = draws, sure, True

    def by_input(self, score: Value, span: Array) -> bool:
        """For a policy that sees one state at a time: the same state and the same action."""
        pick, inputs = score.pick, score.source.inputs if score.source else None
        if pick is None or inputs is None or inputs.numel() == 0:
            return False
        row = (
            pick.row.flatten().cpu().numpy()
            if pick.row is not None
            else np.arange(score.size) // max(score.size // max(len(inputs), 1), 1)
            if inputs.ndim > 1
            else np.zeros(score.size, dtype=int)
        )
        array = as_array(inputs) if inputs.is_floating_point() else inputs.cpu().numpy().astype(np.int64)
        states = input_rows(array, int(row.max()) + 1)
        if states is None or (self._sequences.autoregressive and array.dtype.kind != "f" and score.size > len(states)):
            return False
        if self._states is None:
            self._states = defaultdict(list)
            for draw, token in enumerate(self._sequences.token.tolist()):
                if (context := self._sequences.context(draw)) is not None:
                    self._states[context.astype(np.float32).tobytes(), token].append(draw)
        options = [
            self._states.get((states[r].astype(np.float32).tobytes(), t), [])
            for r, t in zip(row, self._tokens[span].tolist(), strict=True)
        ]
        wanted = self._wanted[span]
        if not wanted.any() or np.mean([bool(found) for found in options], where=wanted) < 0.8:
            return False
        for entry, found in zip(
            span[wanted].tolist(), (o for o, w in zip(options, wanted, strict=True) if w), strict=True
        ):
            if found:
                following = self._sequences.next[self._last]
                free = [draw for draw in found if not self._used[draw]] or found
                self._last = following if following in free else free[0]
                self._take(entry, self._last, True)
        return True

    def by_runs(self, row: Array, text: Array | None) -> None:
        """Align one row of scored tokens with the drawn sequences, the best runs first."""
        sequences = self._sequences
        entries, draws = self._pairs(row)
        if not len(entries) or not self._wanted[row].any():
            return
        distance = np.nanmin(np.abs(self._values[:, row[entries]] - sequences.logp[draws]), axis=0)
        agrees, wanted = distance < self._tolerance, self._wanted[row[entries]]
        merit = wanted * (1 - 0.1 * np.nan_to_num(distance, nan=3.0).clip(max=3) - 0.5 * self._used[draws])
        merit += agrees * _SAME_VALUE * np.where(wanted, 1.0, 0.1)
        if sequences.autoregressive:
            merit += 1.5 * (wanted & (sequences.position[draws] == 0))
        # A run is a stretch of one sequence that lines up with a stretch of the row.
        lane, place = (
            (sequences.start, sequences.position)
            if sequences.previous.max() >= 0
            else (0 * sequences.start, sequences.start)
        )
        order = np.lexsort((entries, place[draws] - entries, lane[draws]))
        entries, draws, merit, agrees = entries[order], draws[order], merit[order], agrees[order]
        breaks = (np.diff(entries) != 1) | (np.diff(place[draws]) != 1) | (np.diff(lane[draws]) != 0)
        starts = np.concatenate([[0], np.flatnonzero(breaks) + 1])
        stops = np.append(starts[1:], len(entries))
        merits = np.add.reduceat(merit, starts) - 1e-9 * draws[starts]
        confirmed = np.add.reduceat(agrees & self._wanted[row[entries]], starts) > 0
        ranking = np.argsort(-merits)
        if text is not None and sequences.autoregressive:
            for run in ranking[:_CONTENDERS]:
                if self._shows_prompt(text, int(draws[starts[run]])):
                    merits[run] += 2.0
                    confirmed[run] |= sequences.position[draws[starts[run]]] == 0
            ranking = np.argsort(-merits)
        home = -1
        for run in ranking:
            part = slice(starts[run], stops[run])
            targets, found = row[entries[part]], draws[part]
            free = self._matches.draw[targets] < 0
            if not (free & self._wanted[targets]).any():
                continue
            long = free.sum() >= _LONG_RUN
            if home >= 0 and sequences.autoregressive:
                fresh = not self._used[found[free]].any()
                resumes = lane[found[0]] == home and agrees[part].any()
                another = sequences.position[found[0]] == 0 and agrees[part].all() and free.all()
                if not (fresh and (long or resumes or another)):
                    continue
            home = lane[found[0]] if home < 0 else home
            self._take(targets[free], found[free], bool(confirmed[run] or long))
            if (self._matches.draw[row][self._wanted[row]] >= 0).all():
                break

    def _pairs(self, row: Array) -> tuple[Array, Array]:
        """Every place in the row, with every draw of the same token."""
        sequences, none = self._sequences, np.zeros(0, dtype=int)
        options = [
            sequences.by_token.get(token, none)
            if token >= 0
            else np.flatnonzero((np.abs(self._values[:, [entry]] - sequences.logp) < self._tolerance).any(0))
            for entry, token in zip(row.tolist(), self._tokens[row].tolist(), strict=True)
        ]
        sizes = [len(found) for found in options]
        if sum(sizes) > _MOST_PAIRS:
            raise UnknownError("the rollout is too large to match token by token")
        return np.repeat(np.arange(len(row)), sizes), np.concatenate(options)

    def _shows_prompt(self, text: Array, draw: int) -> bool:
        prompt = self._sequences.context(int(self._sequences.start[draw]))
        if prompt is None or prompt.dtype.kind == "f":
            return False
        while len(prompt) > 1 and prompt[0] == prompt[1]:  # padding may differ between the two passes
            prompt = prompt[1:]
        return prompt.tobytes() in text.tobytes() or (len(prompt) > 2 and prompt[1:].tobytes() in text.tobytes())
