"""Matches each scored token with the draw that produced it.

Lineage is exact, and is tried first. Ids that passed through Python lists or text have none,
and are matched by what the network was given, or else by aligning runs of tokens and values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from grpo_debug.check.analysis import lineage, scored_rows
from grpo_debug.check.analysis.replay import UnknownError
from grpo_debug.check.analysis.sequences import Sequences, favourites, input_rows, inputs_of
from grpo_debug.check.analysis.turns import Stretch, Turns
from grpo_debug.check.capture.tape import Array, Value

# What speaks for lining a scored row up with a sequence, beside 1 for each equal token.
_SAME_VALUE, _SAME_FAVOURITES, _FROM_THE_START, _WHOLE_ROW, _SAME_CONTEXT = 3.0, 0.3, 1.5, 4.0, 8.0
_LONG_RUN = 12  # equal tokens in a row that are no accident
_MOST_PAIRS = 30_000_000


@dataclass(eq=False)
class Scored:
    """Arrays with one entry for each scored token."""

    scores: list[Value]
    token: Array
    logp: Array
    old_logp: Array  # the script's own record of the draw, or NaN
    wanted: Array  # the trained tokens
    slot: Array  # whose advantage it gets


@dataclass(eq=False)
class Matches:
    """Arrays with one entry for each scored token."""

    draw: Array  # -1: never drawn
    sure: Array  # no draw from another prompt would fit as well
    exact: Array  # followed by lineage


def match(scored: Scored, sequences: Sequences, tolerance: float) -> Matches:
    count = len(scored.token)
    matches = Matches(np.full(count, -1), np.zeros(count, dtype=bool), np.zeros(count, dtype=bool))
    if not len(sequences):
        return matches
    spans = np.split(np.arange(count), np.cumsum([score.size for score in scored.scores])[:-1])
    aligner = _Aligner(sequences, matches, scored, tolerance)
    traced = lineage.trace(scored.scores, sequences)
    left = []
    for score, span in zip(scored.scores, spans, strict=True):
        if score in traced:
            matches.draw[span], matches.sure[span], matches.exact[span] = traced[score], True, True
        elif not aligner.by_input(score, span):
            left.append((score, span))
    owners = scored.slot[scored.slot >= 0]
    per_sequence = sequences.autoregressive and len(np.unique(owners)) < 0.9 * len(owners)
    for row, text in scored_rows.of(left, scored.slot, sequences.autoregressive):
        for piece in scored_rows.unpack(row, scored.slot) if per_sequence else [row]:
            aligner.by_runs(piece, text)
    return matches


def _favourites(score: Value) -> Array:
    pick = score.pick
    if pick is None or pick.rows is None or pick.row is None:
        return np.full(score.size, -1)
    return np.asarray(favourites(pick.rows)[pick.row.flatten().cpu().numpy()])


def _adjacent(entries: Array, draws: Array, following: Array) -> int:
    """How many pairs are followed by a pair of the next entry and the following draw."""
    width = len(following) + 2
    return int(np.isin((entries + 1) * width + following[draws], entries * width + draws).sum())


class _Aligner:
    def __init__(self, sequences: Sequences, matches: Matches, scored: Scored, tolerance: float) -> None:
        self._sequences, self._matches, self._tolerance = sequences, matches, tolerance
        self._tokens, self._wanted, self._slots = scored.token, scored.wanted, scored.slot
        self._values = np.stack([scored.logp, scored.old_logp])
        self._favourites = np.concatenate([_favourites(score) for score in scored.scores])
        self._used = np.zeros(len(sequences), dtype=bool)
        self._trained = self._used.copy()  # inserted text may equal a draw by chance, and must not use it up
        self._states: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        self._last = -1

    def _take(self, entries: Array | int, draws: Array | int, sure: bool) -> None:
        self._matches.draw[entries], self._matches.sure[entries], self._used[draws] = draws, sure, True
        self._trained[draws] |= self._wanted[entries]

    def by_input(self, score: Value, span: Array) -> bool:
        """For a policy that sees one state at a time: the same state and the same action."""
        inputs, wanted = inputs_of(score.source), self._wanted[span]
        if score.pick is None or inputs is None or not wanted.any():
            return False
        if self._sequences.autoregressive and inputs.dtype.kind != "f":
            return False
        if score.pick.row is not None:
            row = score.pick.row.flatten().cpu().numpy()
        else:
            row = np.arange(score.size) * (len(inputs) if inputs.ndim > 1 else 1) // score.size
        states = input_rows(inputs, int(row.max()) + 1)
        if states is None:
            return False
        if not self._states:
            for draw, token in enumerate(self._sequences.token.tolist()):
                if (context := self._sequences.context(draw)) is not None:
                    self._states[context.astype(np.float32).tobytes(), token].append(draw)
        keys = zip(states[row[wanted]].astype(np.float32), self._tokens[span[wanted]].tolist(), strict=True)
        options = [self._states.get((state.tobytes(), token), []) for state, token in keys]
        if np.mean([bool(found) for found in options]) < 0.8:
            return False
        for entry, found in zip(span[wanted].tolist(), options, strict=True):
            if found:
                following = int(self._sequences.next[self._last])
                free = [draw for draw in found if not self._used[draw]] or found
                self._last = following if following in free else free[0]
                self._take(entry, self._last, True)
        return True

    def by_runs(self, row: Array, text: Array | None) -> None:
        """Align one row of scored tokens with the drawn sequences, the best runs first."""
        if not self._wanted[row].any():
            return
        sequences, matched = self._sequences, self._matches.draw
        prompted = self._prompted(text) if text is not None and sequences.autoregressive else {}
        home, slots = -1, self._slots[row[self._wanted[row]]]
        holds_several = slots.min() < 0 or slots.min() < slots.max()
        turns, put_off = Turns(row, self._wanted[row]), []
        for whole in self._runs(row, text, prompted):
            strays = turns.strays(whole)
            run = whole.only(~strays)
            agreeing = int(run.agrees.sum())
            free = matched[run.targets] < 0
            start = int(sequences.start[run.draws[0]])
            if 0 <= home != start and sequences.autoregressive:
                rest = run.only(free)
                if (rest.agrees.any() or turns.one_covered(rest)) and self._move_to_twin(row, rest, home):
                    home = start
            if start == home and agreeing and sequences.autoregressive:  # an insertion may end as the last turn did
                free &= run.agrees | ~self._trained[run.draws]
            needed = free & self._wanted[run.targets]
            trained = int(needed.sum())
            long = trained >= _LONG_RUN and trained > 0.7 * (np.ptp(run.targets[free]) + 1)
            if home >= 0 and sequences.autoregressive:  # a row may go on after an insertion, or hold more sequences
                resumes = start == home and (agreeing > 0 or turns.one_covered(run))
                opens = run.draws[needed][:1].tolist() == [start] and agreeing == trained and free.all()
                another = opens and (holds_several or turns.one_covered(run))
                if not (long or resumes or another) or self._trained[run.draws[needed]].any():
                    continue
            if not trained:
                continue
            alike = (
                not sequences.autoregressive
                and (self._favourites[run.targets] == sequences.favourites[run.draws]).all()
            )
            home = start if home < 0 else home
            exact = agreeing >= trained and self._tolerance < 0.01
            sure = run.in_context or exact if prompted else bool(agreeing or long or alike)
            self._take(run.targets[free], run.draws[free], sure)
            if (matched[row][self._wanted[row]] >= 0).all():
                return
            put_off.append(whole.only(strays))
        for run in put_off:
            free = (matched[run.targets] < 0) & ~self._trained[run.draws]
            self._take(run.targets[free], run.draws[free], False)

    def _move_to_twin(self, row: Array, run: Stretch, home: int) -> bool:
        """Samples of one prompt may begin alike, and only a later turn tells which of them a row is."""
        sequences, matched = self._sequences, self._matches.draw
        entries = row[(matched[row] >= 0) & self._wanted[row]]
        start, taken = int(sequences.start[run.draws[0]]), matched[entries]
        twin, places = np.flatnonzero(sequences.start == start), sequences.position[taken]
        if (sequences.start[taken] != home).any() or places.max() >= sequences.position[run.draws[0]]:
            return False
        begins_alike = np.array_equal(sequences.token[twin[places]], sequences.token[taken])
        if not begins_alike or len(set(sequences.prompts([home, start]))) > 1:
            return False
        self._used[taken] = self._trained[taken] = False
        self._take(entries, twin[places], bool(self._matches.sure[entries].all()))
        return True

    def _runs(self, row: Array, text: Array | None, prompted: dict[int, bytes]) -> Iterator[Stretch]:
        sequences = self._sequences
        entries, draws = self._pairs(row)
        if not len(entries):
            return
        lane, place = sequences.start, sequences.position
        if not sequences.autoregressive:
            entries, draws = self._plausible(row, entries, draws)
            flat = np.arange(len(sequences))  # single draws may be scored call by call, or row by row over calls
            by_call, by_row = (_adjacent(entries, draws, following) for following in (flat + 1, sequences.next))
            lane, place = (np.zeros_like(lane), flat) if by_call >= by_row else (lane, place)
        order = np.lexsort((entries, place[draws] - entries, lane[draws]))
        entries, draws = entries[order], draws[order]
        distance = np.nanmin(np.abs(self._values[:, row[entries]] - sequences.logp[draws]), axis=0)
        wanted = self._wanted[row[entries]]
        agrees = wanted & (distance < self._tolerance)
        merit = wanted * (1 - 0.05 * np.nan_to_num(distance, nan=3.0).clip(max=3) - 0.1 * self._used[draws])
        merit += _SAME_VALUE * agrees
        breaks = (np.diff(place[draws] - entries) != 0) | (np.diff(lane[draws]) != 0)
        if sequences.autoregressive:
            merit += _FROM_THE_START * (wanted & (place[draws] == 0))
            merit += _SAME_FAVOURITES * (wanted & (self._favourites[row[entries]] == sequences.favourites[draws]))
        else:  # with few actions, half of any diagonal matches by chance
            breaks |= np.diff(entries) != 1
        bounds = np.concatenate([[0], np.flatnonzero(breaks) + 1, [len(entries)]])
        merits = np.add.reduceat(merit, bounds[:-1]) - 1e-9 * draws[bounds[:-1]]
        in_context, firsts = np.zeros(len(merits), dtype=bool), draws[bounds[:-1]]
        # A mask that is off by one leaves out the first token.
        is_prompted = np.isin(sequences.start[firsts], list(prompted))
        for run in np.flatnonzero(is_prompted & (place[firsts] <= 1)):
            part = slice(bounds[run], bounds[run + 1])
            if text is not None and (keep := wanted[part]).any():
                in_context[run] = self._in_context(row, entries[part][keep], draws[part][keep], text, prompted)
        lengths = np.add.reduceat(wanted.astype(int), bounds[:-1])
        all_agree = np.add.reduceat(agrees.astype(int), bounds[:-1]) == self._wanted[row].sum()
        for run in np.flatnonzero(is_prompted & all_agree & ~in_context):  # a later turn, in a row of its own
            part = slice(bounds[run], bounds[run + 1])
            history, prompt = sequences.context(draws[part][wanted[part]][0]), prompted[sequences.start[firsts[run]]]
            if text is not None and history is not None and history.nbytes > len(prompt):
                in_context[run] = history.tobytes() in text.tobytes()
        merits += _SAME_CONTEXT * in_context
        merits += _WHOLE_ROW * (sequences.autoregressive & (lengths == max(self._wanted[row].sum(), 3)))
        for run in np.argsort(-merits):
            part = slice(bounds[run], bounds[run + 1])
            # A packed row shows many prompts, and a short completion may have followed several of them.
            rivals = firsts[in_context & (np.abs(merits - merits[run]) < 1)]
            alone = len({prompted[start] for start in sequences.start[rivals].tolist()}) == 1
            yield Stretch(row[entries[part]], draws[part], agrees[part], bool(in_context[run]) and alone)

    def _in_context(self, row: Array, entries: Array, draws: Array, text: Array, prompted: dict[int, bytes]) -> bool:
        """Whether the scorer was given the row's trained tokens just where these draws' prompt puts them."""
        sequences = self._sequences
        if sequences.position[draws[0]] > 1 or (np.diff(sequences.position[draws]) != 1).any():
            return False
        start, trained = sequences.start[draws[0]], np.flatnonzero(self._wanted[row])
        leading = prompted[start] + (sequences.token[[start]].tobytes() if draws[0] != start else b"")
        earlier = self._tokens[row[trained[0] : entries[0]]].tobytes()
        tokens, given = self._tokens[row[entries[0] : trained[-1] + 1]], text.tobytes()
        fed = leading + tokens[:-1].tobytes()  # the last token need not be fed
        shown = leading + tokens.tobytes() in given or given.endswith(fed) or (len(tokens) > 2 and fed in given)
        return shown and (leading.endswith(earlier) or earlier.endswith(leading))

    def _plausible(self, row: Array, entries: Array, draws: Array) -> tuple[Array, Array]:
        """Only pairs with the same log-prob, or else the same favourite tokens, if nearly every token has one."""
        close = (np.abs(self._values[:, row[entries]] - self._sequences.logp[draws]) < self._tolerance).any(0)
        for keep in (close, self._favourites[row[entries]] == self._sequences.favourites[draws]):
            if len(np.unique(entries[keep & self._wanted[row[entries]]])) >= 0.95 * self._wanted[row].sum():
                return entries[keep], draws[keep]
        return entries, draws

    def _pairs(self, row: Array) -> tuple[Array, Array]:
        """Every place in the row, with every draw of the same token; of the same log-prob, if the token is hidden."""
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

    def _prompted(self, text: Array) -> dict[int, bytes]:
        """The sequences whose prompt the scorer was given, by their first draw."""
        given = text.tobytes()
        for unpadded in (False, True):  # padding may differ between the two passes
            found = {start: prompt for start, prompt in self._sequences.prompt_ids(unpadded).items() if prompt in given}
            if found:
                return found
        return {}
