"""Lays a rollout's draws end to end, strings them into sequences, and tells which share a prompt."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

import numpy as np
from torch import Tensor

from grpo_debug.check.analysis.replay import as_array
from grpo_debug.check.capture.draws import RANKED
from grpo_debug.check.capture.tape import Array, Draw, Rows, Source

_SAME_DISTRIBUTION = 2e-5


class Sequences:
    """Every array has one entry for each drawn token."""

    def __init__(self, calls: list[Draw]) -> None:
        self.calls = calls
        sizes = [len(call.tokens) for call in calls]
        self.offsets = np.concatenate([[0], np.cumsum(sizes)])
        self.call = np.repeat(np.arange(len(calls)), np.array(sizes, dtype=int))
        self.token = _joined([call.tokens for call in calls]).astype(np.int64)
        self.logp = _joined([call.logp for call in calls])
        self.row = _joined([call.row for call in calls]).astype(np.int64)
        self._inputs = [_input_rows(call) for call in calls]
        self._prompt_ids: dict[bool, dict[int, bytes]] = {}
        links: list[Array | None] = []
        for index in range(1, len(calls)):
            links.append(self._continuation(index, after_start=not links or links[-1] is None))
        linked = sum(link is not None for link in links)
        narrow = all(rows is None or rows.shape[1] == 1 for rows in self._inputs)  # a state's id may equal an action
        self.autoregressive = linked > (0.5 if narrow else 0.2) * len(links)
        self.previous = np.full(len(self.token), -1)
        self.start, self.position = np.arange(len(self.token)), np.zeros(len(self.token), dtype=int)
        for index, link in enumerate(links, 1):
            if not self.autoregressive:  # the steps of an environment: only their order is known
                link = np.arange(sizes[index]) if sizes[index] == sizes[index - 1] else None
            if link is not None:
                here, before = slice(*self.offsets[index : index + 2]), self.offsets[index - 1] + link
                self.previous[here], self.start[here] = before, self.start[before]
                self.position[here] = self.position[before] + 1
        self.next = np.full(len(self.token), -1)
        self.next[self.previous[self.previous >= 0]] = np.flatnonzero(self.previous >= 0)

    def __len__(self) -> int:
        return len(self.token)

    def _continuation(self, index: int, after_start: bool) -> Array | None:
        """For each draw of a call, which draw of the call before it was fed back in; None for a fresh start."""
        call, before = self.calls[index], self.calls[index - 1]
        drawn = self.token[self.offsets[index - 1] : self.offsets[index]]
        fed, fed_before = self._inputs[index], self._inputs[index - 1]
        descends = call.weights.last_draw == before.time
        if fed is not None and fed_before is not None and not after_start and fed.shape[1] > fed_before.shape[1] == 1:
            fed_before = None  # one token at a time, through a cache: a longer input is the next prompt
        if len(call.tokens) == len(drawn):
            follows = descends or (fed is not None and fed_before is not None and _extends(fed, fed_before, drawn))
            return np.arange(len(drawn)) if follows else None
        if fed is None or len(fed) != len(call.tokens) or len(fed) > len(drawn) or fed.dtype.kind == "f":
            return None
        # Finished rows were dropped, and the others kept their order.
        remaining = iter(enumerate(drawn.tolist()))
        kept = [next((row for row, token in remaining if token == last), -1) for last in fed[:, -1].tolist()]
        grows = fed_before is not None and fed.shape[1] in (1, fed_before.shape[1] + 1)
        return np.array(kept) if -1 not in kept and (descends or grows) else None

    def context(self, draw: int) -> Array | None:
        """What the network was given for this draw."""
        rows = self._inputs[self.call[draw]]
        return None if rows is None else np.asarray(rows[self.row[draw]])

    def first_of(self, draw: int) -> int:
        return int(self.start[draw]) if self.autoregressive else draw

    def prompts(self, draws: list[int]) -> list[int]:
        """A number for each draw, equal where the network saw the same input or gave the same distribution."""
        by_input: dict[bytes, int] = {}
        seen: list[Array] = []
        labels = []
        for draw in draws:
            context, shape = self.context(draw), self._distribution(draw)
            label = by_input.get(context.tobytes()) if context is not None else None
            if label is None:
                alike = (
                    number
                    for number, other in enumerate(seen)
                    if len(shape) and other.shape == shape.shape and np.abs(other - shape).max() < _SAME_DISTRIBUTION
                )
                label = next(alike, len(seen))
                if label == len(seen):
                    seen.append(shape)
                if context is not None:
                    by_input[context.tobytes()] = label
            labels.append(label)
        return labels

    def prompt_ids(self, unpadded: bool) -> dict[int, bytes]:
        """Each sequence's prompt, by its first draw."""
        if unpadded not in self._prompt_ids:
            starts = np.flatnonzero(self.previous < 0).tolist()
            prompts = {start: ids for start in starts if (ids := self.context(start)) is not None}
            if unpadded:  # the token that begins a prompt twice over is padding, or else the commonest first one
                firsts = Counter(ids[0] for ids in prompts.values() if len(ids) > 1 and ids[0] == ids[1])
                firsts = firsts or Counter(ids[0] for ids in prompts.values())
                pad = max(firsts, key=lambda token: firsts[token], default=None)
                prompts = {start: ids[np.argmax(ids != pad) :] for start, ids in prompts.items()}
            self._prompt_ids[unpadded] = {start: ids.tobytes() for start, ids in prompts.items()}
        return self._prompt_ids[unpadded]

    def knows_prompt(self, draw: int) -> bool:
        call = self.calls[self.call[draw]]
        if call.method == RANKED and len(self.calls) > 1:  # beams trade places
            return False
        steady = call.rows is not None and call.source is not None and call.source.dropout is None
        return steady or self.context(draw) is not None

    def _distribution(self, draw: int) -> Array:
        call = self.calls[self.call[draw]]
        if call.rows is None:
            return np.zeros(0)
        table = call.logits if call.logits is not None else call.rows.logp
        return np.concatenate(
            [as_array(table[self.row[draw]]).clip(min=-1e4), as_array(call.rows.ids[self.row[draw], :1])]
        )

    @cached_property
    def overridden(self) -> Array:
        """Draws that the sampler threw away, feeding padding, prompt or tool text in their place."""
        found = np.zeros(len(self), dtype=bool)
        for index, fed in enumerate(self._inputs):
            span = np.arange(*self.offsets[index : index + 2])
            if self.autoregressive and fed is not None and fed.shape == (len(span), 1) and self.previous[span[0]] >= 0:
                found[self.previous[span]] = fed[:, 0] != self.token[self.previous[span]]
        return found

    @cached_property
    def favourites(self) -> Array:
        known = (
            np.full(len(c.tokens), -2) if c.rows is None else favourites(c.rows)[c.row.cpu().numpy()]
            for c in self.calls
        )
        return np.concatenate(list(known))

    @cached_property
    def by_token(self) -> dict[int, Array]:
        order = np.argsort(self.token, kind="stable")
        tokens, starts = np.unique(self.token[order], return_index=True)
        return dict(zip(tokens.tolist(), np.split(order, starts[1:]), strict=True))


def _joined(parts: list[Tensor]) -> Array:
    return np.concatenate([as_array(part) for part in parts] or [np.zeros(0)])


def favourites(rows: Rows) -> Array:
    """A number for each row's likeliest tokens in order, which no temperature changes."""
    ids = rows.ids[:, :4].cpu().numpy()
    return np.asarray(ids @ (8191 ** np.arange(ids.shape[1])))


def input_rows(inputs: Array, count: int) -> Array | None:
    """A network's input as one row for each of `count` distributions, if it can be cut that way."""
    if (
        count == 1
        or int(np.prod(inputs.shape[:1])) == count
        or (inputs.ndim > 2 and np.prod(inputs.shape[:-1]) == count)
    ):
        return inputs.reshape(count, -1)
    return inputs.T if inputs.ndim == 2 and inputs.shape[1] == count and inputs.dtype.kind != "f" else None


def inputs_of(source: Source | None) -> Array | None:
    inputs = source.inputs if source else None
    if inputs is None or inputs.numel() == 0:
        return None
    return as_array(inputs) if inputs.is_floating_point() else inputs.cpu().numpy().astype(np.int64)


def _input_rows(call: Draw) -> Array | None:
    inputs = inputs_of(call.source)
    return None if inputs is None else input_rows(inputs, int(call.row[-1]) + 1)


def _extends(fed: Array, before: Array, drawn: Array) -> bool:
    """Whether `fed` is the last input with the drawn tokens added, or those tokens alone."""
    if fed.dtype.kind == "f" or len(fed) != len(drawn) or len(before) != len(drawn):
        return False
    width, had = fed.shape[1], before.shape[1]
    if width > had and np.array_equal(fed[:, :had], before):
        added = fed[:, had]
    elif width == 1 or (width - 1 <= had and np.array_equal(fed[:, :-1], before[:, 1 - width :])):
        added = fed[:, -1]
    elif len(fed) > 1 and width >= had and ((fed[:, :had] != before).sum(1) <= 1).all():  # padded on the right
        changed = np.pad(fed[:, :had] != before, ((0, 0), (0, 1)), constant_values=True).argmax(1)
        return bool(np.mean(fed[np.arange(len(fed)), changed.clip(max=width - 1)] == drawn) > 0.5)
    else:
        return False
    # Finished rows are all fed the same padding.
    return bool((added == drawn).any()) and len(np.unique(added[added != drawn])) <= 1
