"""Finds the losses and gradients that were not finite, and the operation to blame."""

from __future__ import annotations

import torch
from torch import Tensor

from grpo_debug.check.capture.tape import Backward, Value
from grpo_debug.check.measure import places
from grpo_debug.check.measure.failures import divides_by_zero, non_finite, trace
from grpo_debug.check.measure.notes import Notes
from grpo_debug.check.measure.replay import Replay
from grpo_debug.check.measure.structure import Structure
from grpo_debug.check.recording.schema import Blowup, UnknownError


def blowup(found: Structure, backwards: list[Backward], notes: Notes) -> Blowup | None:
    source = found.scores[0].source
    is_scaled = source is not None and source.rounding == torch.finfo(torch.float16).eps  # it overflows on purpose
    backward = next((b for b in backwards if non_finite(b.loss) or not (b.finite_gradients or is_scaled)), None)
    if backward is None:
        return None
    in_loss = bool(non_finite(backward.loss))
    path = trace(backward.loss) if in_loss else _path_of_gradient(found, backward)
    origin = path[0] if path and path[0].name != "network" else None
    onward = (
        v for v in path if origin and v.site and places.line(v.site) != places.line(origin.site) and v.name != "item"
    )
    where = notes.places(
        origin=origin or places.network(found.scores[0]), onward=places.first(onward), backward=backward.site
    )
    kind = (non_finite(path[0]) or "an infinite derivative") if path else "NaN"
    return Blowup(origin.name if origin else None, kind, in_loss, bool(origin and divides_by_zero(origin)), where)


def _path_of_gradient(found: Structure, backward: Backward) -> list[Value]:
    """From the origin towards the loss; empty if it begins inside the network."""
    try:
        culprit = _first_bad_gradient(found, backward)
    except UnknownError:
        culprit = None
    culprit = culprit or places.first(v for v in found.values if v.requires_grad and v.op and non_finite(v) == "NaN")
    if culprit is None:
        return []
    start = culprit if non_finite(culprit) else places.first(parent for parent in culprit.inputs if non_finite(parent))
    return trace(start) if start else [culprit]


def _first_bad_gradient(found: Structure, backward: Backward) -> Value | None:
    """The last operation before the loss whose backward pass turns a finite gradient into NaN or inf."""
    replay = Replay([backward.loss], precise=False)
    roots = [value for value in replay.values if value.requires_grad and value.data is not None and not value.inputs]
    roots += [
        score
        for score in found.scores
        if score in set(replay.values) and score.inputs[:1] and score.inputs[0].data is None
    ]
    trial = replay.run({root: root.data.to("cpu", copy=True).requires_grad_() for root in roots})
    live = [value for value, data in trial.items() if isinstance(data, Tensor) and data.requires_grad]
    if backward.loss not in live:
        return None
    gradients = torch.autograd.grad(trial[backward.loss].sum(), [trial[value] for value in live], allow_unused=True)
    broken = {
        value for value, slope in zip(live, gradients, strict=True) if slope is not None and not slope.isfinite().all()
    }
    culprits = [value for value in live if value not in broken and not broken.isdisjoint(value.inputs)]
    spoiled = [value for value in culprits if non_finite(value) or any(map(non_finite, value.inputs))]
    return max(spoiled or culprits, key=lambda value: value.time, default=None)
