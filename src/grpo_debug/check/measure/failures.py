"""Traces a crash, or a NaN, back to the operation where it began."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from grpo_debug.check.capture import distributions
from grpo_debug.check.capture.sites import Site
from grpo_debug.check.capture.tape import Op, Value, ancestors
from grpo_debug.check.measure import advantages
from grpo_debug.check.measure.advantages import Advantage
from grpo_debug.check.measure.notes import Notes
from grpo_debug.check.measure.replay import as_array
from grpo_debug.check.recording.schema import Failure, Formula

_RECENT_GUARDS = 3


def non_finite(value: Value) -> str:
    if value.data is None or not value.floating:
        return ""
    data = as_array(value.data)
    return "NaN" if np.isnan(data).any() else "inf" if np.isinf(data).any() else ""


def trace(value: Value) -> list[Value]:
    """The chain of non-finite values that ends at `value`, from where it began."""
    path = [value]
    while True:
        # An infinite logit is a mask, and harmless unless a token is picked there.
        parents = [parent for parent in path[-1].inputs if non_finite(parent) == "NaN"]
        parents = parents or [parent for parent in path[-1].inputs if non_finite(parent) and not parent.wide]
        if not parents:
            return [step for step in reversed(path) if step.op is not None] or path
        path.append(min(parents, key=lambda parent: parent.time))


def divides_by_zero(value: Value) -> Advantage | None:
    """The advantage that `value` is, if its divisor holds a 0."""
    found = next((advantage for advantage in advantages.find([value]) if advantage.value is value), None)
    return found if found and found.divisor and (as_array(found.divisor.data) == 0).any() else None


def examine(
    error: BaseException,
    site: Site,
    op: Op | None,
    guards: list[Value],
    notes: Notes,
    formula_of: Callable[[Advantage], Formula],
) -> Failure:
    """`op` is the operation that raised, if one did; otherwise the script may have raised on a test."""
    failure, division = Failure(notes.places(raised=site)), None
    if op is not None and isinstance(error, ArithmeticError):
        division = divides_by_zero(Value(float("nan"), (), True, op=op))
    tested = [
        guard for guard in guards[-_RECENT_GUARDS:] if guard.site and guard.site.user and _same_code(guard.site, site)
    ]
    suspects = op.inputs if op else ancestors(tested, lambda value: value.floating)
    for suspect in reversed([value for value in suspects if value.floating and value.data is not None]):
        if non_finite(suspect) == "NaN":
            origin = trace(suspect)[0]
            failure.operation, failure.inside_network = origin.name, origin.wide
            failure.places |= notes.places(origin=origin)
            division = division or divides_by_zero(origin)
            break
        if op and op.name == "multinomial" and suspect.wide and not suspect.exponentiated:
            weights = next((v for v in distributions.chain(suspect) if v.site != suspect.site), suspect)
            failure.lowest_weight = float(as_array(suspect.data if weights.data is None else weights.data).min())
            failure.places |= notes.places(weights=weights)
            break
    failure.division = formula_of(division) if division else None
    return failure


def _same_code(first: Site, second: Site) -> bool:
    return bool(second.user) and first.user[0][0] is second.user[0][0]
