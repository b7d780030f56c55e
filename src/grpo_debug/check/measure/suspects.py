"""Finds the steps that no known loss takes. They only point: whether anything is wrong is decided from the gradient."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from grpo_debug.check.capture import kinds
from grpo_debug.check.capture.tape import Value, ancestors, descendants
from grpo_debug.check.measure import advantages
from grpo_debug.check.measure.advantages import data_parents
from grpo_debug.check.measure.places import first
from grpo_debug.check.measure.replay import as_array, at_start
from grpo_debug.check.measure.structure import Structure

_MOVES = frozenset("roll flip sort".split())
_PLAIN = (kinds.COPIES - _MOVES) | {"neg", "where", "masked_fill", "mul", "div", "nan_to_num", "gather"}
_SUMS = (kinds.AVERAGES - {"median", "nanmedian", "quantile"}) | {"add", "sub"}
_CHOICES = frozenset("min max minimum maximum".split())
_ASSIGNMENTS = frozenset("setitem copy to type_as".split())


def in_loss(found: Structure) -> dict[str, Value | None]:
    """The first such step on each stretch of the way to the loss."""
    compared = [comparison.result for comparison in found.comparisons]
    ratios = descendants(found.values, [ratio.result for ratio in found.ratios])
    penalised = descendants(found.values, compared) - ratios
    own = {*found.scores, *compared, *(advantage.value for advantage in found.advantages)}
    steps = [value for value in found.values if value.floating and value.op and value not in own]
    frozen = ancestors(
        [comparison.theirs for comparison in found.comparisons], lambda v: v.pick is not None or not v.picked
    )

    def odd(values: Iterable[Value], usual: frozenset[str], of: set[Value]) -> Value | None:
        return first(value for value in values if value.name not in usual or _is_bent(value, of))

    weighted, scored = found.weighted, found.scored
    return {
        "odd_advantage": odd((v for v in steps if v in weighted and v not in scored), _PLAIN, weighted),
        "odd_score": odd(
            (v for v in steps if v in scored and not (v in weighted or v in ratios or v in penalised)),
            _PLAIN | _SUMS - {"add"} | {"log"},
            scored,
        ),
        "odd_ratio": odd(
            (v for v in steps if v in ratios and v not in weighted),
            _PLAIN | _CHOICES | {"exp", "clamp", "sum", "mean"},
            ratios,
        ),
        "odd_loss": odd((v for v in steps if v in weighted and v in scored), _PLAIN | _SUMS | _CHOICES, weighted),
        "odd_kl": odd(
            (v for v in steps if v in penalised and v not in weighted),
            _PLAIN | _SUMS | {"exp", "expm1", "log", "clamp"},
            set(),
        ),
        "odd_frozen": odd(
            (v for v in frozen if v.picked and not v.pick and v not in scored),
            _PLAIN - {"mul", "div"} | {"sub", "log"},
            set(),
        ),
    }


def _is_bent(value: Value, path: set[Value]) -> bool:
    """It multiplies the path by itself, or takes some of a gradient's entries twice."""
    if value.name in ("mul", "div"):
        return sum(parent in path for parent in value.inputs) > 1
    index = value.inputs[-1] if value.name in ("getitem", "index_select") and value.requires_grad else value
    is_list = (
        not index.floating
        and len(index.shape) == 1
        and len(value.inputs) == 2
        and "bool" not in str(getattr(index.data, "dtype", "bool"))
    )
    return is_list and len(np.unique(as_array(index.data))) < index.size


def truncation(losses: list[Value]) -> tuple[Value, float] | None:
    """A cast to whole numbers that cuts off rewards, advantages or log-probs; and the share that it takes."""
    seen, pending = set(losses), list(losses)
    while pending:
        value = pending.pop()
        parents = data_parents(value) if value.name in kinds.COPIES else value.inputs
        if at_start(value) or value.pick or value.wide or "bool" in str(getattr(value.data, "dtype", "")):
            continue
        floats = [parent for parent in parents if parent.floating and parent.data is not None]
        if not value.floating and value.name in kinds.COPIES and floats:
            given = np.concatenate([as_array(parent.data).ravel() for parent in floats])
            lost = float(np.linalg.norm(given - np.trunc(given)) / (np.linalg.norm(given) or 1.0))
            is_known = any(parent.picked or parent.graded or advantages.find([parent]) for parent in floats)
            if lost > 0 and (is_known or value.name in _ASSIGNMENTS):
                return value, lost
        is_lookup = value.name in ("gather", "take_along_dim", "index_add", "scatter_add", "one_hot", "bincount")
        parents = [parent for parent in parents if parent not in seen and (parent.floating or not is_lookup)]
        seen.update(parents)
        pending += parents
    return None
