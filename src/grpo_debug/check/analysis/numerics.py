"""Finds the losses and gradients that were not finite, and the operation to blame."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from grpo_debug.check.analysis.failures import non_finite, trace
from grpo_debug.check.analysis.memory import remembered
from grpo_debug.check.analysis.replay import Replay, UnknownError
from grpo_debug.check.analysis.run import Run, Update
from grpo_debug.check.capture.tape import Backward, Value


@dataclass(frozen=True)
class Blowup:
    update: Update
    backward: Backward
    origin: Value | None  # None: inside the network
    path: list[Value]  # from the origin towards the loss
    in_loss: bool  # False: the loss is finite, and its gradient is not
    kind: str


@remembered
def blowups(run: Run) -> list[Blowup]:
    """The first of each origin. Later ones may only be the ruins of the first, so they end the search."""
    found: dict[object, Blowup] = {}
    for update in run.updates:
        for backward in update.backwards:
            if blowup := _examine(update, backward):
                if found and (blowup.origin is None or blowup.origin.name == "network"):
                    return list(found.values())
                found.setdefault(blowup.origin.site if blowup.origin else None, blowup)
                break
    return list(found.values())


def _examine(update: Update, backward: Backward) -> Blowup | None:
    if non_finite(backward.loss):
        path = trace(backward.loss)
        return Blowup(update, backward, path[0], path, True, non_finite(path[0]))
    if backward.finite_gradients or update.is_float16:
        return None
    try:
        culprit = _first_bad_gradient(update, backward)
    except UnknownError:
        culprit = None
    if culprit is None:
        culprit = next(
            (v for v in update.structure.values if v.requires_grad and v.op and non_finite(v) == "NaN"), None
        )
    if culprit is None:
        return Blowup(update, backward, None, [], False, "NaN")
    start = culprit if non_finite(culprit) else next((parent for parent in culprit.inputs if non_finite(parent)), None)
    path = trace(start) if start else [culprit]
    return Blowup(update, backward, path[0], path, False, non_finite(path[0]) or "an infinite derivative")


def _first_bad_gradient(update: Update, backward: Backward) -> Value | None:
    """The last operation before the loss whose backward pass turns a finite gradient into NaN or inf."""
    replay = Replay([backward.loss], precise=False)
    roots = [value for value in replay.values if value.requires_grad and value.data is not None and not value.inputs]
    roots += [
        score
        for score in update.structure.scores
        if score in set(replay.values) and score.inputs[:1] and score.inputs[0].data is None
    ]
    trial = replay.run({root: root.data.to("cpu", copy=True).requires_grad_() for root in roots})
    live = [value for value, data in trial.items() if isinstance(data, Tensor) and data.requires_grad]
    if backward.loss not in live:
        return None
    gradients = torch.autograd.grad(trial[backward.loss].sum(), [trial[value] for value in live], allow_unused=True)
    broken = {
        value for value, found in zip(live, gradients, strict=True) if found is not None and not found.isfinite().all()
    }
    culprits = [value for value in live if value not in broken and not broken.isdisjoint(value.inputs)]
    spoiled = [value for value in culprits if non_finite(value) or any(map(non_finite, value.inputs))]
    return max(spoiled or culprits, key=lambda value: value.time, default=None)
