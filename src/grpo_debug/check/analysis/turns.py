"""Tells which of a row's turns an alignment really fits."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from grpo_debug.check.capture.tape import Array


@dataclass(eq=False)
class Stretch:
    """A part of a scored row that lines up with a part of one drawn sequence."""

    targets: Array
    draws: Array
    agrees: Array  # a trained token whose log-prob is the draw's
    in_context: bool = False  # the scorer was given the sequence's own prompt and tokens

    def only(self, keep: Array) -> Stretch:
        return Stretch(self.targets[keep], self.draws[keep], self.agrees[keep], self.in_context)


class Turns:
    """The unbroken spans of trained tokens in one row."""

    def __init__(self, row: Array, wanted: Array) -> None:
        starts = np.diff(wanted.astype(int), prepend=0) > 0
        self._row, self._turn = row, np.cumsum(starts) * wanted  # 0 outside every turn
        self._sizes = np.bincount(self._turn)

    def _shares(self, targets: Array) -> Array:
        shares = np.bincount(self._of(targets), minlength=len(self._sizes)) / self._sizes.clip(min=1)
        return np.concatenate([[0], shares[1:]])

    def _of(self, targets: Array) -> Array:
        return np.asarray(self._turn[np.searchsorted(self._row, targets)])

    def one_covered(self, run: Stretch) -> bool:
        return len(self._sizes) > 2 and bool((self._shares(run.targets) == 1).any())

    def strays(self, run: Stretch) -> Array:
        """Inserted text shifts the next turn, where the run then meets equal tokens only by chance."""
        fits, turns = self._shares(run.targets) + self._shares(run.targets[run.agrees]), self._of(run.targets)
        piece = np.cumsum(np.diff(np.searchsorted(self._row, run.targets), prepend=0) > 1)
        vouched = (np.bincount(piece, run.agrees) / np.bincount(piece).clip(min=1))[piece]
        is_tail = np.cumsum(run.agrees[::-1])[::-1] == 0
        unvouched = run.agrees.any() & ((vouched == 0) | (is_tail & (vouched > 0.5)))
        strays = (turns > 0) & (unvouched | (fits[turns] < 0.75 * fits.max()))
        return np.asarray(strays & ((turns > 0) & ~strays).any())
