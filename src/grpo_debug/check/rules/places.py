"""Finds the lines worth pointing at."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from grpo_debug.check.analysis.advantages import Advantage, data_parents
from grpo_debug.check.analysis.replay import as_array
from grpo_debug.check.analysis.run import Update
from grpo_debug.check.capture import distributions, kinds
from grpo_debug.check.capture.sites import Site
from grpo_debug.check.capture.tape import Value, ancestors, descendants


def _line(site: Site | None) -> tuple[str, int] | None:
    return next(((place.file, place.line) for place in site.locations()), None) if site else None


def before(value: Value, site: Site | None) -> Value | None:
    """The last step towards `value` that is on another line than `site`."""
    return next((step for step in distributions.chain(value) if _line(step.site) != _line(site)), None)


def on_the_way(value: Value, names: Collection[str]) -> Value | None:
    """The first operation of one of these kinds between the network and `value`."""
    return next((step for step in reversed(distributions.chain(value)) if step.name in names), None)


def network(value: Value) -> Site | None:
    return value.source.site if value.source else None


def caller(update: Update, other: Value) -> Site | None:
    """The line that asks for another policy's scores, rather than the helper that computes all scores."""
    return other.site.apart_from(update.score.site) if other.site else None


def in_loss(update: Update, names: Collection[str], roots: list[Value] | None = None) -> list[Value]:
    """The operations of these kinds between the scores, or `roots`, and the loss."""
    values = update.structure.values
    following = descendants(values, roots or update.structure.scores)
    return [value for value in values if value in following and value.name in names]


def product(update: Update) -> Value | None:
    return next(iter(update.structure.products), None)


def reduction(update: Update) -> Value | None:
    return next(iter(in_loss(update, ("mean", "sum", "nanmean", "einsum"), update.structure.products)), None)


def made(value: Value) -> Value:
    """Where `value` was computed, before it was copied, stacked or reshaped."""
    while value.name in kinds.COPIES and (parents := [parent for parent in data_parents(value) if parent.op]):
        if not parents[-1].shape and value.shape and value.name != "stack":
            break
        value = parents[-1]
    return value


def mask(update: Update) -> tuple[Value | None, Value | None]:
    """Where the loss mask is made, and where it is applied."""
    values = update.structure.values
    scored = descendants(values, update.structure.scores)
    weighted = descendants(values, [advantage.value for advantage in update.structure.advantages], False)
    for value in reversed(
        in_loss(update, ("mul", "where", "masked_fill", "getitem", "masked_select", "einsum", "dot"))
    ):
        for parent in value.inputs:
            usable = (
                parent not in scored
                and parent not in weighted
                and value.pick is None
                and parent.size > 1
                and parent.data is not None
            )
            if usable and np.isin(as_array(parent.data), (0, 1)).all():
                return made(parent), value
    return None, None


def spread(advantage: Advantage) -> Value | None:
    if advantage.divisor is None:
        return None
    behind = ancestors([advantage.divisor], lambda value: value in advantage.shared or value.name in kinds.SPREADS)
    return next((value for value in reversed(behind) if value.name in kinds.SPREADS | {"sqrt", "pow"}), None)
