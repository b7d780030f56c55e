"""What the network was given for each token."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from grpo_debug.check.recording.schema import Array, Tokens


@dataclass(eq=False)
class Inputs:
    table: Array  # [rows, width], of ids or of features
    row: Array  # for each token
    place: Array  # which of its row's outputs it is: a position, or a head
    outputs: int  # for each row

    @property
    def are_ids(self) -> bool:
        return bool(self.table.dtype.kind != "f")

    @property
    def width(self) -> int:
        return int(self.table.shape[1])

    def states(self) -> list[bytes]:
        rows = [row.tobytes() for row in self.table.astype(np.float32)]
        return [rows[row] + bytes(str(place), "ascii") for row, place in zip(self.row, self.place, strict=True)]


def layouts(tokens: Tokens) -> list[Inputs]:
    """The ways in which the input's rows may go with the outputs, the likeliest first."""
    given = tokens.source.inputs if tokens.source else None
    if given is None:
        return []
    output, count = tokens.output_row, tokens.output_rows
    if output is None:  # the tokens are taken to lie in the order of the outputs
        output = np.arange(len(tokens.ids)) if tokens.row is None else tokens.row
        count = int(output.max()) + 1
    given, found = np.atleast_1d(given), []
    is_ids = given.dtype.kind != "f"
    if is_ids and given.ndim == 3 and given.shape[1] > 1 and np.array_equal(given[:, 1:, :-1], given[:, :-1, 1:]):
        given = given[..., -1]  # each position is given a window that ends with it
    if (not is_ids or given.ndim > 2) and math.prod(given.shape[:-1]) == count:
        return [Inputs(given.reshape(count, -1), output, output * 0, 1)]
    if count % len(given) == 0:
        found.append(
            Inputs(given.reshape(len(given), -1), *np.divmod(output, count // len(given)), count // len(given))
        )
    if (given.ndim == 1 and given.dtype.kind != "f") or not found:  # one sequence, or one state
        found.insert(0 if (output == count - 1).all() else 1, Inputs(given.reshape(1, -1), output * 0, output, count))
    if given.ndim == 2 and given.dtype.kind != "f" and given.shape[1] > 1 and count % given.shape[1] == 0:  # time first
        place, row = np.divmod(output, given.shape[1])
        is_last_step = (
            len(set(place.tolist())) == 1 and len(set(row.tolist())) == given.shape[1] and count != len(given)
        )
        found.insert(0 if is_last_step else len(found), Inputs(given.T, row, place, count // given.shape[1]))
    return found
